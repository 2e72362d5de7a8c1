"""A file in a Hub repo, read by HTTP ranges."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import httpx2
from huggingface_hub import hf_hub_url
from urllib3 import BaseHTTPResponse

from hubconv.hub import ranges
from hubconv.hub.client import Hub
from hubconv.hub.failures import is_passing_status
from hubconv.hub.patience import Outage
from hubconv_core.blob import Blob
from hubconv_core.errors import OutsideFailure

# From a server that ignores Range, a file this small can still be read from its start each time.
_MAX_BYTES_WITHOUT_RANGES = 16 << 20
_MAX_REDIRECTS = 10
# What a read has received is lost if its connection then stalls.
_BYTES_AT_ONCE = 2 << 20
# A connection that breaks after fewer bytes has got nowhere.
_HEADWAY_BYTES = 1 << 16
# A link that is refused this often in a row, though it is new each time, has not just expired.
_MOST_REFUSALS = 5


class LinkRefused(httpx2.ReadError):
    """The storage behind the Hub did not accept a signed link."""


@dataclass
class _Transfer:
    offset: int
    buffer: memoryview


class RemoteBlob(Blob):
    remote = True

    def __init__(
        self,
        name: str,
        size: int,
        hub: Hub,
        repo: str,
        commit: str,
        *,
        is_large: bool,
        repo_type: str = "model",
    ) -> None:
        """Describes a file of that commit, and fetches nothing yet.

        `is_large` is for a file in LFS or Xet storage, which the Hub serves through a signed link.
        """
        super().__init__(name, size)
        self.bytes_read = 0
        self._hub = hub
        self._repo = repo
        self._commit = commit
        self._repo_type = repo_type
        self._may_have_link = is_large
        self._link: httpx2.URL | None = None
        self._resolving = threading.Lock()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        transfer = _Transfer(offset, buffer)
        doing = f"reading {self.name}"
        outage = Outage(self._hub.patience, doing)
        refusals = 0
        with self._hub.explaining(self._repo, doing):
            while transfer.buffer:
                position = transfer.offset
                try:
                    self._receive(transfer)
                except httpx2.HTTPError as error:
                    refusals = refusals + 1 if isinstance(error, LinkRefused) else 0
                    if refusals >= _MOST_REFUSALS:
                        raise
                    if transfer.offset - position >= _HEADWAY_BYTES:
                        outage.end()
                    outage.wait_after(error)
        outage.end()
        self.bytes_read += len(buffer)

    @cached_property
    def _origin(self) -> httpx2.URL:
        return httpx2.URL(hf_hub_url(self._repo, self.name, repo_type=self._repo_type, revision=self._commit))

    def _is_on_the_hub(self, url: httpx2.URL) -> bool:
        origin = self._origin
        return (url.scheme, url.netloc) == (origin.scheme, origin.netloc)

    def _signed_link(self) -> httpx2.URL | None:
        """Gives the file's download link, or None if the Hub serves the file itself.

        It is resolved once for all connections, since the Hub limits how often that may happen.
        """
        with self._resolving:
            if self._may_have_link and self._link is None:
                self._link = self._resolve()
                self._may_have_link = self._link is not None
            return self._link

    def _resolve(self) -> httpx2.URL | None:
        """Follows the Hub's redirect.

        It sends no Range, since the CDN would bind the link to that one range.
        """
        url = self._origin
        # A mirror may first redirect within itself.
        for _ in range(_MAX_REDIRECTS):
            with ranges.get(url, self._hub.headers) as response:
                following = _redirect(url, response)
                if following is None:
                    if response.status >= 400:
                        ranges.raise_for_status(url, response)
                    return None
            url = following
            if not self._is_on_the_hub(url):
                return url
        return None

    @contextmanager
    def _get(self, link: httpx2.URL | None, headers: Mapping[str, str]) -> Iterator[BaseHTTPResponse]:
        url = link or self._origin
        for _ in range(_MAX_REDIRECTS):
            is_on_the_hub = self._is_on_the_hub(url)
            credentials = self._hub.headers if is_on_the_hub else {}
            with ranges.get(url, {**credentials, **headers}) as response:
                if following := _redirect(url, response):
                    url = following
                    continue
                if response.status >= 400:
                    if not is_on_the_hub and not is_passing_status(response.status):
                        self._forget(link)
                        raise LinkRefused(f"HTTP {response.status}")
                    ranges.raise_for_status(url, response)
                yield response
                return
        raise httpx2.TooManyRedirects(self.name)

    def _receive(self, transfer: _Transfer) -> None:
        wanted = f"{transfer.offset}-{transfer.offset + len(transfer.buffer) - 1}"
        with self._get(self._signed_link(), {"Range": f"bytes={wanted}"}) as response:
            skip = self._bytes_to_skip(response, transfer, wanted)
            if skip and len(response.read(skip)) < skip:
                raise httpx2.ReadError("The response ended early.")
            while transfer.buffer:
                count = ranges.read_into(response, transfer.buffer[:_BYTES_AT_ONCE])
                if not count:
                    raise httpx2.ReadError("The response ended early.")
                transfer.offset += count
                transfer.buffer = transfer.buffer[count:]

    def _forget(self, expired: httpx2.URL | None) -> None:
        with self._resolving:
            # Another connection may have renewed it already.
            if self._link is expired:
                self._link = None

    def _bytes_to_skip(self, response: BaseHTTPResponse, transfer: _Transfer, wanted: str) -> int:
        if response.status == 206 and response.headers.get("Content-Range") == f"bytes {wanted}/{self.size}":
            return 0
        length = None if "Content-Encoding" in response.headers else response.headers.get("Content-Length")
        whole_file = response.status == 200 and length in (None, str(self.size))
        if whole_file and self.size <= _MAX_BYTES_WITHOUT_RANGES:
            return transfer.offset
        raise OutsideFailure(
            f"The server did not send the range of {self.name} that was asked for.",
            f"A proxy or mirror that ignores Range does this: run `hf download {self._repo}` first, and "
            "hubconv reads the cache.",
        )


def _redirect(url: httpx2.URL, response: BaseHTTPResponse) -> httpx2.URL | None:
    location = response.get_redirect_location()
    if not location:
        return None
    response.drain_conn()
    return url.join(location)
