"""A planned file that can be read before it is written, and without room for all of it on disk."""

import shutil
import tempfile
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from hubconv_core.blob import Blob, Extent, LocalBlob
from hubconv_core.engine.run import Schedule, run
from hubconv_core.engine.store import PathStore
from hubconv_core.plan import Item, PlannedFile
from hubconv_core.tensor import Spec

# Small neighbours are encoded together, since each run of the engine waits for the Hub at least once.
_PIECE_BYTES = 64_000_000
_PIECES_KEPT = 4


class UnwrittenFile(Blob):
    """Has the engine encode the tensors that are read, and keeps the last few in `scratch`."""

    def __init__(self, file: PlannedFile, scratch: Path) -> None:
        super().__init__(file.path, file.size)
        self._head = bytes(file.head)
        self._specs = [spec for spec in file.specs if spec.size]
        self._starts = list(accumulate((spec.size for spec in self._specs), initial=len(self._head)))
        self._pieces = {spec: piece for piece in _pieces_of(file) for spec in piece.specs}
        self._encoded: OrderedDict[PlannedFile, _Encoded] = OrderedDict()
        self._scratch = scratch
        self._lock = threading.Lock()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        from_head = self._head[offset : offset + len(buffer)]
        buffer[: len(from_head)] = from_head
        filled = len(from_head)
        with self._lock:
            while filled < len(buffer):
                index = bisect_right(self._starts, offset + filled) - 1
                extent = self._extent_of(self._specs[index])
                within = offset + filled - self._starts[index]
                size = min(extent.size - within, len(buffer) - filled)
                extent.blob.read_into(extent.offset + within, buffer[filled : filled + size])
                filled += size

    def _extent_of(self, spec: Spec) -> Extent:
        piece = self._pieces[spec]
        if piece not in self._encoded:
            if len(self._encoded) == _PIECES_KEPT:
                _, oldest = self._encoded.popitem(last=False)
                shutil.rmtree(oldest.scratch)
            self._encoded[piece] = _Encoded.of(piece, Path(tempfile.mkdtemp(dir=self._scratch)))
        self._encoded.move_to_end(piece)
        return self._encoded[piece].extents[spec]


def scratch_to_read(file: PlannedFile) -> int:
    """Gives the most disk space that reading the file takes."""
    return sum(sorted(piece.size for piece in _pieces_of(file))[-_PIECES_KEPT:])


def _pieces_of(file: PlannedFile) -> Iterator[PlannedFile]:
    groups: list[list[Item]] = [[]]
    size = 0
    for item in file.items:
        if size and size + item.size > _PIECE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(item)
        size += item.size
    for items in groups:
        yield PlannedFile("piece", b"", items, [spec for item in items for spec in item.specs])


@dataclass
class _Encoded:
    """One piece on disk."""

    scratch: Path
    extents: dict[Spec, Extent]

    @classmethod
    def of(cls, piece: PlannedFile, folder: Path) -> "_Encoded":
        path = folder / piece.path
        run(Schedule([piece]), PathStore(folder, {piece: path}), watch=lambda _done: None)
        blob = LocalBlob(piece.path, path)
        starts = accumulate((spec.size for spec in piece.specs), initial=0)
        placed = zip(piece.specs, starts, strict=False)
        return cls(folder, {spec: Extent(blob, start, spec.size) for spec, start in placed})
