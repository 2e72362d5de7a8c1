"""A file in a Hub repo, read by HTTP ranges."""

from dataclasses import dataclass

import httpx2
from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

from hubconv.hub.client import ATTEMPTS, Hub, is_passing, range_client
from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError

# From a server that ignores Range, a file this small can still be read from its start each time.
_MAX_BYTES_WITHOUT_RANGES = 16 << 20


@dataclass
class _Transfer:
    offset: int
    buffer: memoryview


class RemoteBlob(Blob):
    remote = True

    def __init__(self, name: str, size: int, hub: Hub, repo: str, commit: str) -> None:
        super().__init__(name, size)
        self.bytes_read = 0
        self._hub, self._repo, self._commit = hub, repo, commit
        # The signed link that the Hub redirected to. Reusing it spares the rate limit and a round trip.
        self._link: str | None = None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        transfer, failures = _Transfer(offset, buffer), 0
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

    def _receive(self, transfer: _Transfer) -> None:
        link = self._link
        origin = httpx2.URL(hf_hub_url(self._repo, self.name, revision=self._commit))
        wanted = f"{transfer.offset}-{transfer.offset + len(transfer.buffer) - 1}"
        headers = {**({} if link else self._hub.headers), "Range": f"bytes={wanted}"}
        timeout = httpx2.Timeout(constants.HF_HUB_DOWNLOAD_TIMEOUT, pool=None)
        with range_client().stream("GET", link or origin, headers=headers, timeout=timeout) as response:
            if link and response.is_client_error and response.status_code != 429:
                self._link = None  # Expired.
                return
            redirected = response.url.netloc != origin.netloc
            if response.is_error:
                response.read()
                if redirected and response.status_code in (401, 403, 410):
                    raise httpx2.ReadError("The Hub redirected to an expired link.")
                hf_raise_for_status(response)
            if redirected:
                self._link = str(response.url)
            skip = self._bytes_to_skip(response, transfer, wanted)
            for piece in response.iter_bytes():
                useful = memoryview(piece)[skip : skip + len(transfer.buffer)]
                skip = max(0, skip - len(piece))
                transfer.buffer[: len(useful)] = useful
                transfer.offset, transfer.buffer = (
                    transfer.offset + len(useful),
                    transfer.buffer[len(useful) :],
                )
                if not transfer.buffer and response.status_code == 200:
                    return
        if transfer.buffer:
            raise httpx2.ReadError("The response ended early.")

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
            f"The server did not send the range of {self.name} that was asked for. A proxy or mirror that "
            f"ignores Range does this: run `hf download {self._repo}` first, and hubconv reads the cache."
        )
