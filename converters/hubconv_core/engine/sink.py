"""Takes one file's chunks from many workers, and hashes and writes them in order."""

import hashlib
import io
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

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
# Files that are written side by side share this many, if it gives each more. The hash then has work in
# hand while the next tensor is scanned for its scale.
_SHARED_WINDOW_CHUNKS = 24


def window_for(files_at_once: int) -> int:
    return max(WINDOW_CHUNKS, _SHARED_WINDOW_CHUNKS // files_at_once)


class _InOrder:
    """Runs work by ticket, one at a time, on whichever thread comes by when it is due."""

    def __init__(self, changed: threading.Condition) -> None:
        self.next = 0
        self._changed = changed
        self._waiting: dict[int, Callable[[], None]] = {}

    @property
    def has_due_work(self) -> bool:
        return self.next in self._waiting

    def leave(self, ticket: int, work: Callable[[], None]) -> None:
        with self._changed:
            self._waiting[ticket] = work
            self._changed.notify_all()

    def run_due_work(self) -> None:
        with self._changed:
            work = self._waiting.pop(self.next, None)
        while work:
            work()
            with self._changed:
                self.next += 1
                work = self._waiting.pop(self.next, None)
                self._changed.notify_all()


@dataclass(frozen=True, kw_only=True)
class _Hashed:
    content: list[Bytes]
    ends_piece: Piece | None
    ends_file: bool


class Sink:
    """One file being written. Hashing and writing are ordered apart, so that they overlap."""

    def __init__(
        self, file: PlannedFile, store: Store, beginning: Beginning | None = None, window: int = WINDOW_CHUNKS
    ) -> None:
        self.file = file
        self.written: Written | None = None
        self._store = store
        self._window = window
        self._changed = threading.Condition()
        self._hashing = _InOrder(self._changed)
        self._writing = _InOrder(self._changed)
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
        while not self._wait_for_turn_or_work(ticket):
            self._writing.run_due_work()

        def hash_chunk() -> None:
            hashed = self._take(item, encoded, ends_item=ends_item)
            self._writing.leave(ticket, partial(self._write, hashed))

        self._hashing.leave(ticket, hash_chunk)
        # Hashing is the slowest step that cannot be shared, so one thread stays with it and others write.
        self._hashing.run_due_work()
        self._writing.run_due_work()

    def _wait_for_turn_or_work(self, ticket: int) -> bool:
        """Returns True once the ticket is in the window, and False if there is something to write first."""
        with self._changed:
            while not self._aborted:
                if ticket < self._writing.next + self._window:
                    return True
                if self._writing.has_due_work:
                    return False
                self._changed.wait()
        raise Cancelled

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
        with self._changed:
            self._aborted = True
            self._changed.notify_all()

    def close(self) -> None:
        self._handle.close()
