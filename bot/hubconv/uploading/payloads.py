"""The bytes of an upload: a file on disk, or one that is converted while it is sent."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hubconv_core.engine.piping import Pipe
from hubconv_core.engine.store import Written
from hubconv_core.engine.workers import check_cancel
from hubconv_core.errors import HubconvError
from hubconv_core.plan import PlannedFile
from hubconv_core.tensor import Reader

# The Hub looks at this many bytes to tell text from binary.
_SAMPLE_BYTES = 512
_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True)
class Branch:
    """Where uploads go. `revision` is None for a pull request that is yet to be opened."""

    repo: str
    revision: str | None


class Payload(ABC):
    def __init__(self, size: int, sha256: str | None) -> None:
        self.size = size
        # None until it has been read once.
        self.sha256 = sha256
        # How far it has been read, which is the only view of an upload's progress.
        self.position = 0

    @abstractmethod
    def sample(self) -> bytes: ...

    def blocks(self, start: int, end: int, stop: threading.Event) -> Iterator[bytes]:
        self.position = start
        while self.position < end:
            check_cancel(stop)
            block = self._read(min(_BLOCK_BYTES, end - self.position), stop)
            self.position += len(block)
            yield block

    @abstractmethod
    def _read(self, most: int, stop: threading.Event) -> bytes:
        """Gives at least one byte from `position` on."""

    def close(self) -> None:  # noqa: B027
        """Stops any work on bytes that were not read."""


class FileOnDisk(Payload):
    def __init__(self, path: Path, sha256: str) -> None:
        super().__init__(path.stat().st_size, sha256)
        self.path = path

    def sample(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(_SAMPLE_BYTES)

    def _read(self, most: int, stop: threading.Event) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.position)
            block = file.read(most)
        if not block:
            raise HubconvError(f"{self.path} changed while it was being uploaded.", "Run again.")
        return block


class PipedFile(Payload):
    """A file that is never on disk. Reading any of it a second time converts it again from its start."""

    def __init__(self, file: PlannedFile, sha256: str | None, scratch: Path, threads: int | None) -> None:
        super().__init__(file.size, sha256)
        # None until it has been read to its end.
        self.written: Written | None = None
        self._file = file
        self._scratch = scratch
        self._threads = threads
        self._pipe: Pipe | None = None

    def sample(self) -> bytes:
        if self._file.head:
            return bytes(self._file.head)[:_SAMPLE_BYTES]
        return self._file.items[0].tensor.read(Reader(), range(_SAMPLE_BYTES)).tobytes()

    def _read(self, most: int, stop: threading.Event) -> bytes:
        if self._pipe is None or self._pipe.position > self.position:
            self.close()
            self._pipe = Pipe(self._file, self._scratch, self._threads, stop)
        pipe = self._pipe
        while pipe.position < self.position:
            pipe.read(self.position - pipe.position)
        block = pipe.read(most)
        if pipe.position == self.size:
            self._accept(pipe.written)
        return block

    def _accept(self, written: Written | None) -> None:
        """Holds the last bytes back if the hash is wrong, since the Hub would store them under it."""
        assert written
        if self.sha256 not in (None, written.sha256):
            raise HubconvError(
                f"{self._file.path} came out differently when it was converted a second time.",
                "Check that nothing is changing the source, and run again.",
            )
        self.sha256 = written.sha256
        self.written = written

    def close(self) -> None:
        if self._pipe:
            self._pipe.close()
        self._pipe = None


def can_be_piped(file: PlannedFile) -> bool:
    """Tells whether the engine can write the file alone, and its size is known beforehand."""
    return bool(file.items) and not file.assembler and not file.estimate
