"""Takes one file's chunks from many workers, and hashes and writes them in order."""

import hashlib
import io
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, Generic, TypeVar

from hubconv_core.dtypes import Bytes
from hubconv_core.encoder import Deviation, Encoded
from hubconv_core.engine.planned_order import InPlannedOrder
from hubconv_core.engine.store import Beginning, Piece, Store, Written
from hubconv_core.errors import Cancelled
from hubconv_core.plan import Item, PlannedFile

# A piece ends with the first tensor that takes it past this many bytes of the source.
PIECE_BYTES = 4 << 20
# How far encoding may run ahead of writing. Without slack, a bias would wait for the weight before it.
WINDOW_CHUNKS = 8
Returned = TypeVar("Returned")


class _InOrder(Generic[Returned]):
    """Runs work by ticket, one piece at a time. Work that comes early is left for whoever reaches it."""

    def __init__(self) -> None:
        self.next = 0
        self._lock = threading.Lock()
        self._waiting: dict[int, Callable[[], Returned]] = {}

    def submit(self, ticket: int, work: Callable[[], Returned]) -> list[tuple[int, Returned]]:
        """Hands in work, and gives the ticket and result of each piece that this caller then ran."""
        results = []
        with self._lock:
            self._waiting[ticket] = work
            due = self._waiting.pop(self.next, None)
        while due:
            results.append((self.next, due()))
            with self._lock:
                self.next += 1
                due = self._waiting.pop(self.next, None)
        return results


@dataclass(frozen=True, kw_only=True)
class _Hashed:
    content: list[Bytes]
    ends_piece: Piece | None
    ends_file: bool


class Sink:
    """One file being written. Hashing and writing are ordered apart, so that they overlap."""

    def __init__(self, file: PlannedFile, store: Store, beginning: Beginning | None = None) -> None:
        self.file = file
        self.written: Written | None = None
        self._store = store
        self._hashing: _InOrder[_Hashed] = _InOrder()
        self._writing: _InOrder[None] = _InOrder()
        self._window = threading.Condition()
        self._aborted = False
        self._handle: BinaryIO = io.BytesIO()
        self._assembler = file.assembler() if file.assembler else InPlannedOrder(file.specs, beginning)
        self._hash = beginning.hash.copy() if beginning else hashlib.sha256()
        self._size = beginning.last.size if beginning else 0
        self._items_done = beginning.last.items if beginning else 0
        self._deviations: dict[str, Deviation] = {}
        for piece in beginning.pieces if beginning else ():
            self._deviations |= piece.deviations
        # The finished items that are in no piece yet, and their bytes in the source.
        self._latest: list[Item] = []
        self._latest_size = 0

    def put(self, ticket: int, item: Item, encoded: Encoded, *, ends_item: bool) -> None:
        """Takes a chunk. Tickets number this run's chunks from 0, and one too far ahead must wait."""
        with self._window:
            self._window.wait_for(lambda: self._aborted or ticket < self._writing.next + WINDOW_CHUNKS)
            if self._aborted:
                raise Cancelled
        take = partial(self._take, item, encoded, ends_item=ends_item)
        for number, hashed in self._hashing.submit(ticket, take):
            self._writing.submit(number, partial(self._write, hashed))
            with self._window:
                self._window.notify_all()

    def _take(self, item: Item, encoded: Encoded, *, ends_item: bool) -> _Hashed:
        parts, deviation = encoded
        if deviation:
            name = item.tensor.name
            self._deviations[name] = self._deviations.get(name, Deviation()) + deviation
        due = self._assembler.due(item, parts)
        for content in due:
            self._hash.update(content.data)
            self._size += content.nbytes
        if not ends_item:
            return _Hashed(content=due, ends_piece=None, ends_file=False)
        self._items_done += 1
        if self._items_done == len(self.file.items):
            return _Hashed(content=due, ends_piece=None, ends_file=True)
        return _Hashed(content=due, ends_piece=self._piece_ending_with(item), ends_file=False)

    def _piece_ending_with(self, item: Item) -> Piece | None:
        if not isinstance(self._assembler, InPlannedOrder):
            return None
        self._latest.append(item)
        self._latest_size += item.tensor.size
        if self._latest_size < PIECE_BYTES:
            return None
        names = [each.tensor.name for each in self._latest]
        piece = Piece(
            after=self._items_done - len(self._latest),
            items=self._items_done,
            specs=self._assembler.placed,
            size=self._size,
            sha256=self._hash.hexdigest(),
            deviations={name: self._deviations[name] for name in names if name in self._deviations},
            waiting=self._assembler.waiting(self._latest),
        )
        self._latest = []
        self._latest_size = 0
        return piece

    def _write(self, hashed: _Hashed) -> None:
        for content in hashed.content:
            self._handle.write(content.data)
        if hashed.ends_piece:
            self._handle.flush()
            self._store.grew(self.file, hashed.ends_piece)
        if hashed.ends_file:
            self.finish()

    def open(self) -> None:
        self._handle = self._store.open(self.file)
        if not self._items_done and not self.file.by_product:
            self._append(bytes(self.file.head))

    def finish(self, content: bytes = b"") -> None:
        self._append(content + self._assembler.ending())
        self.close()
        written = Written(
            self.file, self._size, self._hash.hexdigest(), self._deviations, self._assembler.by_products()
        )
        self._store.finished(written)
        self.written = written

    def _append(self, data: bytes) -> None:
        self._hash.update(data)
        self._size += len(data)
        self._handle.write(data)

    def abort(self) -> None:
        with self._window:
            self._aborted = True
            self._window.notify_all()

    def close(self) -> None:
        self._handle.close()
