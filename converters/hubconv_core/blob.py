"""Files that can be read at any offset, from any thread."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from hubconv_core.dtypes import Bytes
from hubconv_core.errors import HubconvError


class Blob(ABC):
    remote = False
    # What reading it costs, if it is decoded from another blob.
    unplanned_fetch = 0
    unplanned_scratch = 0
    # A hash of its content, if one is known without reading the file.
    digest: str | None = None

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size

    @property
    def stamp(self) -> str | None:
        """Gives a text that changes whenever the content does, or None if there is no telling."""
        return self.digest

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the whole buffer, or raises."""

    def read(self, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def check_after_reading(self) -> None:  # noqa: B027
        """Raises if what was read turns out not to be trustworthy."""


class MemoryBlob(Blob):
    def __init__(self, name: str, content: memoryview) -> None:
        super().__init__(name, len(content))
        self._content = content

    def __reduce__(self) -> tuple[Callable[[str, bytes], "MemoryBlob"], tuple[str, bytes]]:
        return _memory_blob_of, (self.name, bytes(self._content))

    @cached_property
    def digest(self) -> str:  # type: ignore[override]
        return hashlib.sha256(self._content).hexdigest()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._content[offset : offset + len(buffer)]


def _memory_blob_of(name: str, content: bytes) -> MemoryBlob:
    """Unpickles one. A memoryview cannot be pickled."""
    return MemoryBlob(name, memoryview(content))


class LocalBlob(Blob):
    def __init__(self, name: str, path: Path) -> None:
        status = path.stat()
        super().__init__(name, status.st_size)
        self.path = path
        self._modified = status.st_mtime_ns
        # Unlike the time of modification, no program can set this one back.
        self._changed_at = status.st_ctime_ns

    @property
    def stamp(self) -> str:
        return self.digest or f"{self.name} {self.size} {self._modified} {self._changed_at}"

    def read_into(self, offset: int, buffer: memoryview) -> None:
        # A handle per read works on every platform, and a model in 1,000 shards holds none open.
        with self.path.open("rb", buffering=0) as file:
            file.seek(offset)
            while buffer:
                count = file.readinto(buffer)
                if not count:
                    raise self._changed()
                buffer = buffer[count:]

    def check_after_reading(self) -> None:
        status = self.path.stat()
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise self._changed()

    def _changed(self) -> HubconvError:
        return HubconvError(
            f"{self.name} changed while it was being read.", "Wait for whatever writes it, then run again."
        )


@dataclass(frozen=True, slots=True)
class Extent:
    blob: Blob
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


def read_directly(extent: Extent) -> Bytes:
    buffer = np.empty(extent.size, np.uint8)
    if extent.size:
        extent.blob.read_into(extent.offset, buffer.data)
    return buffer


def sha256_of(blob: Blob, on_read: Callable[[int], None] = lambda _size: None) -> str:
    digest = hashlib.sha256()
    step = 4 << 20
    for offset in range(0, blob.size, step):
        block = read_directly(Extent(blob, offset, min(step, blob.size - offset)))
        digest.update(block.data)
        on_read(block.size)
    return digest.hexdigest()
