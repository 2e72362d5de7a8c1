"""Fetches remote bytes once, in plan order, and holds them until their last planned read."""

import tempfile
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np

from hubconv_core.blob import Blob, Extent, read_directly
from hubconv_core.dtypes import Bytes
from hubconv_core.engine.workers import start_in_background
from hubconv_core.errors import Cancelled

BLOCK_BYTES = 8 << 20
CONNECTIONS = 8
# Fetched, or being fetched, and not yet asked for.
AHEAD_BYTES = 96 << 20
# Blocks beyond this go to a scratch file. It holds a DiT's largest weights for both of fp8's reads.
MEMORY_BYTES = 256 << 20
_WORTH_A_REQUEST = 1 << 20


@dataclass(eq=False, slots=True)
class _Block:
    extent: Extent
    # Bytes that planned reads will still take from it, and those of them that no read has begun to take.
    unread: int = 0
    unclaimed: int = 0
    started: bool = False
    asked_for: bool = False
    # In memory, or the offset of its slot in the scratch file.
    data: Bytes | int | None = None


class UnplannedRead(RuntimeError):
    """A computed tensor read something that it did not declare. Nobody would ever fetch those bytes."""

    def __init__(self, extent: Extent) -> None:
        super().__init__(f"Bytes {extent.offset} to {extent.end} of {extent.blob.name} are not in the plan.")


class FetchPlan:
    """Cuts the remote part of `reads` into blocks. A read that will happen twice is listed twice."""

    def __init__(self, reads: Sequence[Extent]) -> None:
        reads = [extent for extent in reads if extent.blob.remote and extent.size]
        self._blocks: dict[Blob, list[_Block]] = defaultdict(list)
        for run in _merged(reads):
            for start in range(run.offset, run.end, BLOCK_BYTES):
                self._blocks[run.blob].append(
                    _Block(Extent(run.blob, start, min(BLOCK_BYTES, run.end - start)))
                )
        uses = [(block, size) for extent in reads for block, _, size in self.overlaps(extent)]
        for block, size in uses:
            block.unread += size
            block.unclaimed += size
        self.order = list(dict.fromkeys(block for block, _ in uses))
        self.size = sum(block.extent.size for block in self.order)
        self.scratch_size = max(0, min(self.size, _most_held(uses) + AHEAD_BYTES) - MEMORY_BYTES)

    def overlaps(self, extent: Extent) -> Iterator[tuple[_Block, int, int]]:
        """Yields each block under the extent, with the offset in it and the number of bytes."""
        blocks = self._blocks.get(extent.blob, [])
        index = bisect_right(blocks, extent.offset, key=lambda block: block.extent.offset) - 1
        position = extent.offset
        while position < extent.end:
            if not 0 <= index < len(blocks):
                raise UnplannedRead(extent)
            block = blocks[index]
            if not block.extent.offset <= position < block.extent.end:
                raise UnplannedRead(extent)
            size = min(extent.end, block.extent.end) - position
            yield block, position - block.extent.offset, size
            position += size
            index += 1


def _merged(extents: Sequence[Extent]) -> Iterator[Extent]:
    """Joins reads that overlap or touch into runs, which take fewer requests.

    Large neighbours that are read far apart in time stay separate, or one would wait in memory.
    Time is counted in bytes read.
    """
    run: Extent | None = None
    previous_end_time = 0
    timed = zip(extents, accumulate(extent.size for extent in extents), strict=True)
    for extent, end_time in sorted(timed, key=lambda pair: (id(pair[0].blob), pair[0].offset)):
        pause = abs(end_time - extent.size - previous_end_time)
        is_apart = extent.size >= _WORTH_A_REQUEST and pause > AHEAD_BYTES
        previous_end_time = end_time
        if run and run.blob is extent.blob:
            overlaps = extent.offset < run.end
            touches = extent.offset == run.end
            if overlaps or (touches and not is_apart):
                run = Extent(run.blob, run.offset, max(run.end, extent.end) - run.offset)
                continue
        if run:
            yield run
        run = extent
    if run:
        yield run


def _most_held(uses: Sequence[tuple[_Block, int]]) -> int:
    unread: dict[_Block, int] = {}
    held = 0
    most = 0
    for block, size in uses:
        if block not in unread:
            unread[block] = block.unread
            held += block.extent.size
            most = max(most, held)
        unread[block] -= size
        if not unread[block]:
            held -= block.extent.size
    return most


class Prefetcher:
    """Carries a `FetchPlan` out, once. `read` serves the planned reads, and raises for any other."""

    def __init__(self, plan: FetchPlan, scratch: Path | None, *, is_in_a_hurry: bool = True) -> None:
        self._plan = plan
        self._most_ahead = AHEAD_BYTES if is_in_a_hurry else AHEAD_BYTES // 3
        self._queue = iter(plan.order)
        self._changed = threading.Condition()
        # The bytes that were fetched before anyone asked for them, and all the bytes that are in memory.
        self._ahead = 0
        self._in_memory = 0
        # The number of blocks that were asked for and not yet started.
        self._waiting = 0
        self._failure: BaseException | None = None
        self._spill = _Spill(scratch)
        # Each connection's allocator would otherwise keep blocks of its own.
        self._free_buffers: list[Bytes] = []
        self._stop = threading.Event()
        for _ in range(min(CONNECTIONS, len(plan.order))):
            start_in_background(self._fetch_blocks, self._stop)

    def close(self) -> None:
        self._fail(Cancelled())
        self._spill.close()
        self._free_buffers.clear()

    def read(self, extent: Extent) -> Bytes:
        if not extent.blob.remote:
            return read_directly(extent)
        result = np.empty(extent.size, np.uint8)
        filled = 0
        for block, offset, size in self._claim(extent):
            data = self._wait_for(block)
            if isinstance(data, int):
                self._spill.read_into(data + offset, result[filled : filled + size])
            else:
                result[filled : filled + size] = data[offset : offset + size]
            filled += size
            self._release(block, size)
        return result

    def _claim(self, extent: Extent) -> list[tuple[_Block, int, int]]:
        """Counts a read against the plan. A block is dropped after its last read, so one more would hang."""
        pieces = list(self._plan.overlaps(extent))
        with self._changed:
            if any(size > block.unclaimed for block, _, size in pieces):
                raise UnplannedRead(extent)
            for block, _, size in pieces:
                block.unclaimed -= size
        return pieces

    def _wait_for(self, block: _Block) -> Bytes | int:
        with self._changed:
            if not block.asked_for:
                block.asked_for = True
                if block.started:
                    self._ahead -= block.extent.size
                else:
                    self._waiting += 1
                self._changed.notify_all()
            while True:
                if self._failure:
                    raise self._failure
                if block.data is not None:
                    return block.data
                self._changed.wait()

    def _release(self, block: _Block, size: int) -> None:
        with self._changed:
            block.unread -= size
            if block.unread:
                return
            if isinstance(block.data, int):
                self._spill.free(block.data)
            else:
                self._in_memory -= block.extent.size
                if block.data is not None and block.data.size == BLOCK_BYTES:
                    self._free_buffers.append(block.data)
            block.data = None

    def _buffer_for(self, size: int) -> Bytes:
        with self._changed:
            # A block of another size takes the place of a free buffer, so that memory stays bounded.
            buffer = self._free_buffers.pop() if self._free_buffers else None
        return buffer if buffer is not None and buffer.size == size else np.empty(size, np.uint8)

    def _fetch_blocks(self) -> None:
        try:
            while started := self._start_next():
                block, in_memory = started
                data = self._buffer_for(block.extent.size)
                block.extent.blob.read_into(block.extent.offset, data.data)
                stored = data if in_memory else self._spill.store(data)
                with self._changed:
                    block.data = stored
                    self._changed.notify_all()
                del data, stored
        except Exception as error:
            self._fail(error)

    def _start_next(self) -> tuple[_Block, bool] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or self._waiting or self._ahead < self._most_ahead)
            block = None if self._failure else next(self._queue, None)
            if block is None:
                return None
            block.started = True
            if block.asked_for:
                self._waiting -= 1
            else:
                self._ahead += block.extent.size
            in_memory = self._in_memory + block.extent.size <= MEMORY_BYTES
            if in_memory:
                self._in_memory += block.extent.size
            return block, in_memory

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._stop.set()
            self._changed.notify_all()


class _Spill:
    """Block-sized slots in a file with no name, which even a kill cannot leave behind."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._closed = False
        self._lock = threading.Lock()
        self._free: list[int] = []
        self._end = 0

    def store(self, data: Bytes) -> int:
        with self._lock:
            if not self._free:
                self._free.append(self._end)
                self._end += BLOCK_BYTES
            offset = self._free.pop()
            self._at(offset).write(data.data)
            return offset

    def read_into(self, offset: int, buffer: Bytes) -> None:
        with self._lock:
            buffer[:] = np.frombuffer(self._at(offset).read(buffer.size), np.uint8)

    def free(self, offset: int) -> None:
        self._free.append(offset)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._file:
                self._file.close()

    def _at(self, offset: int) -> IO[bytes]:
        if self._closed:
            raise Cancelled
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._file.seek(offset)
        return self._file
