"""A planned file that is read from front to back while the engine writes it, so that it needs no disk."""

import io
import queue
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from hubconv_core.engine.run import Schedule, run
from hubconv_core.engine.store import Store, Written
from hubconv_core.engine.workers import SECONDS_BETWEEN_LOOKS, check_cancel, start_in_background
from hubconv_core.plan import PlannedFile

_BLOCKS_AHEAD = 16


class Pipe(Store):
    """Runs the engine on one file, in the background, until that is read, `close` or `stop`."""

    is_slow = True

    def __init__(self, file: PlannedFile, scratch: Path, threads: int | None, stop: threading.Event) -> None:
        super().__init__(scratch)
        self.position = 0
        # It is known before the last bytes are read.
        self.written: Written | None = None
        self._file = file
        self._threads = threads
        self._stop = stop
        self._closed = threading.Event()
        self._blocks: queue.Queue[bytes] = queue.Queue(_BLOCKS_AHEAD)
        self._unread = b""
        self._failure: BaseException | None = None
        self._engine = start_in_background(self._write, stop)

    def read(self, most: int) -> bytes:
        """Gives the next bytes, and raises what the engine raised. The last come only once it has ended."""
        while not self._unread:
            self._raise_any_failure()
            with suppress(queue.Empty):
                self._unread = self._blocks.get(timeout=SECONDS_BETWEEN_LOOKS)
        block = self._unread[:most]
        self._unread = self._unread[most:]
        self.position += len(block)
        if self.position == self._file.size:
            self._engine.join()
            self._raise_any_failure()
        return block

    def close(self) -> None:
        self._closed.set()

    def open(self, file: PlannedFile) -> BinaryIO:
        return cast(BinaryIO, _Inlet(self))

    def abort(self) -> None:
        self.close()

    def put(self, block: bytes) -> None:
        if not block:
            return
        while True:
            self._check_wanted()
            with suppress(queue.Full):
                self._blocks.put(block, timeout=SECONDS_BETWEEN_LOOKS)
                return

    def _write(self) -> None:
        try:
            schedule = Schedule([self._file])
            written = run(schedule, self, watch=lambda _done: self._check_wanted(), threads=self._threads)
            self.written = written[self._file]
        except Exception as error:
            self._failure = error

    def _check_wanted(self) -> None:
        check_cancel(self._stop)
        check_cancel(self._closed)

    def _raise_any_failure(self) -> None:
        if self._failure:
            raise self._failure


class _Inlet(io.RawIOBase):
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe

    def write(self, content: Any) -> int:
        block = bytes(content)
        self._pipe.put(block)
        return len(block)
