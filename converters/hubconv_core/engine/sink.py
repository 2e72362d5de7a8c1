"""Takes one file's chunks from many workers, and hashes and writes them in order."""

import hashlib
import io
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, Generic, Protocol, TypeVar

import numpy as np

from hubconv_core.dtypes import Bytes
from hubconv_core.encoder import Deviation, Encoded
from hubconv_core.errors import Cancelled
from hubconv_core.plan import Assembler, Item, PlannedFile
from hubconv_core.tensor import Rearranged, Spec

# How far encoding may run ahead of writing. Without slack, a bias would wait for the weight before it.
WINDOW_CHUNKS = 8
Returned = TypeVar("Returned")


@dataclass(frozen=True)
class Written:
    file: PlannedFile
    size: int
    sha256: str
    deviations: dict[str, Deviation]
    by_products: Mapping[str, bytes]


class Store(Protocol):
    """Where files go. Blocking in `place` holds the whole engine back, until `abort`."""

    @property
    def scratch(self) -> Path: ...

    def place(self, file: PlannedFile) -> Path: ...

    def finished(self, written: Written) -> None: ...

    def abort(self) -> None: ...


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


class _InPlannedOrder(Assembler):
    """Puts each spec's bytes in their planned place. Scales that arrive before their turn wait here."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self._specs = specs
        self._early: dict[Spec, list[Bytes]] = defaultdict(list)
        self._unarranged: dict[Spec, bytearray] = defaultdict(bytearray)
        self._cursor = 0
        self._filled = 0

    def due(self, item: Item, pieces: Sequence[Bytes]) -> list[Bytes]:
        for spec, piece in zip(item.specs, pieces, strict=True):
            if isinstance(spec, Rearranged):
                self._unarranged[spec] += piece.data
                if len(self._unarranged[spec]) == spec.encoded_size:
                    whole = np.frombuffer(self._unarranged.pop(spec), np.uint8)
                    self._early[spec].append(spec.arrange(whole))
            elif piece.size:
                self._early[spec].append(piece)
        due: list[Bytes] = []
        while self._cursor < len(self._specs):
            spec = self._specs[self._cursor]
            arrived = self._early.pop(spec, [])
            due += arrived
            self._filled += sum(piece.size for piece in arrived)
            if self._filled != spec.size:
                break
            self._cursor += 1
            self._filled = 0
        return due

    def ending(self) -> bytes:
        if self._cursor != len(self._specs) or self._early:
            raise RuntimeError("An encoder's bytes differ from the plan.")
        return b""


@dataclass(frozen=True, kw_only=True)
class _Hashed:
    pieces: list[Bytes]
    ends_file: bool


class Sink:
    """One file being written. Hashing and writing are ordered apart, so that they overlap."""

    def __init__(self, file: PlannedFile, store: Store) -> None:
        self.file = file
        self.written: Written | None = None
        self._store = store
        self._hashing: _InOrder[_Hashed] = _InOrder()
        self._writing: _InOrder[None] = _InOrder()
        self._window = threading.Condition()
        self._aborted = False
        self._hash = hashlib.sha256()
        self._handle: BinaryIO = io.BytesIO()
        self._size = 0
        self._deviations: dict[str, Deviation] = {}
        self._items_left = len(file.items)
        self._assembler = file.assembler() if file.assembler else _InPlannedOrder(file.specs)

    def put(self, ticket: int, item: Item, encoded: Encoded, *, ends_item: bool) -> None:
        """Takes a chunk. Tickets number the file's chunks from 0, and one too far ahead must wait."""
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
        pieces, deviation = encoded
        if deviation:
            name = item.tensor.name
            self._deviations[name] = self._deviations.get(name, Deviation()) + deviation
        due = self._assembler.due(item, pieces)
        for piece in due:
            self._hash.update(piece.data)
        if ends_item:
            self._items_left -= 1
        return _Hashed(pieces=due, ends_file=self._items_left == 0)

    def _write(self, hashed: _Hashed) -> None:
        for piece in hashed.pieces:
            self._size += self._handle.write(piece.data)
        if hashed.ends_file:
            self.finish()

    def open(self) -> None:
        self._handle = self._store.place(self.file).open("wb")
        self._append(b"" if self.file.by_product else bytes(self.file.head))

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
        self._size += self._handle.write(data)

    def abort(self) -> None:
        with self._window:
            self._aborted = True
            self._window.notify_all()

    def close(self) -> None:
        self._handle.close()
