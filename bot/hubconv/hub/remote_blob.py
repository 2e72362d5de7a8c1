"""A file in a Hub repo, read by HTTP ranges."""

import threading
from dataclasses import dataclass

import httpx2
from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

from hubconv.hub.client import ATTEMPTS, Hub, is_passing, range_client
from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError

# From a server that ignores Range, a file this small can still be read from its start each time.
_MAX_BYTES_WITHOUT_RANGES = 16 << 20
_MAX_REDIRECTS = 5


@dataclass
class _Transfer:
    offset: int
    buffer: memoryview


class RemoteBlob(Blob):
    remote = True

    def __init__(self, name: str, size: int, hub: Hub, repo: str, commit: str, *, is_large: bool) -> None:
        """Describes a file of that commit, and fetches nothing yet.

        `is_large` is for a file in LFS or Xet storage, which the Hub serves through a signed link.
        """
        super().__init__(name, size)
        self.bytes_read = 0
        self._hub = hub
        self._repo = repo
        self._commit = commit
        self._may_have_link = is_large
        self._link: httpx2.URL | None = None
        self._resolving = threading.Lock()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        transfer = _Transfer(offset, buffer)
        failures = 0
        with self._hub.explaining(self._repo, f"reading {self.name}"):
            while transfer.buffer:
                position = transfer.offset
                try:
                    self._receive(transfer)
                except httpx2.HTTPError as error:
                    failures = 1 if transfer.offset - position >= 1 << 16 else failures + 1
                    if failures >= ATTEMPTS or not is_passing(error):
                        raise
                    self._hub.wait_after(error, failures)
        self.bytes_read += len(buffer)

    @property
    def _origin(self) -> httpx2.URL:
        return httpx2.URL(hf_hub_url(self._repo, self.name, revision=self._commit))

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
        url = origin = self._origin
        # A mirror may first redirect within itself.
        for _ in range(_MAX_REDIRECTS):
            with range_client().stream(
                "GET", url, headers=self._hub.headers, timeout=_timeout(), follow_redirects=False
            ) as response:
                if response.is_success:
                    return None
                response.read()
                if not response.next_request:
                    hf_raise_for_status(response)
                    return None
            url = response.next_request.url
            if (url.scheme, url.netloc) != (origin.scheme, origin.netloc):
                return url
        return None

    def _receive(self, transfer: _Transfer) -> None:
        link = self._signed_link()
        wanted = f"{transfer.offset}-{transfer.offset + len(transfer.buffer) - 1}"
        headers = {**({} if link else self._hub.headers), "Range": f"bytes={wanted}"}
        with range_client().stream(
            "GET", link or self._origin, headers=headers, timeout=_timeout()
        ) as response:
            if response.is_error:
                response.read()
                is_signed = link or response.url.netloc != self._origin.netloc
                if is_signed and response.is_client_error and response.status_code != 429:
                    self._forget(link)
                    raise httpx2.ReadError("The signed link has expired.")
                hf_raise_for_status(response)
            skip = self._bytes_to_skip(response, transfer, wanted)
            for piece in response.iter_bytes():
                useful = memoryview(piece)[skip : skip + len(transfer.buffer)]
                skip = max(0, skip - len(piece))
                transfer.buffer[: len(useful)] = useful
                transfer.offset += len(useful)
                transfer.buffer = transfer.buffer[len(useful) :]
                if not transfer.buffer and response.status_code == 200:
                    return
        if transfer.buffer:
            raise httpx2.ReadError("The response ended early.")

    def _forget(self, expired: httpx2.URL | None) -> None:
        with self._resolving:
            # Another connection may have renewed it already.
            if self._link is expired:
                self._link = None

    def _bytes_to_skip(self, response: httpx2.Response, transfer: _Transfer, wanted: str) -> int:
        if (
            response.status_code == 206
            and response.headers.get("Content-Range") == f"bytes {wanted}/{self.size}"
        ):
            return 0
        length = None if "Content-Encoding" in response.headers else response.headers.get("Content-Length")
        whole_file = response.status_code == 200 and length in (None, str(self.size))
        if whole_file and self.size <= _MAX_BYTES_WITHOUT_RANGES:
            return transfer.offset
        raise HubconvError(
            f"The server did not send the range of {self.name} that was asked for.",
            f"A proxy or mirror that ignores Range does this: run `hf download {self._repo}` first, and "
            "hubconv reads the cache.",
        )


def _timeout() -> httpx2.Timeout:
    return httpx2.Timeout(constants.HF_HUB_DOWNLOAD_TIMEOUT, pool=None)
