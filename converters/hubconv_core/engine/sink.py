"""Takes one file's chunks from many workers, and hashes and writes them in order."""

import hashlib
import io
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from hubconv_core.dtypes import Bytes
from hubconv_core.encoders import Deviation, Encoded
from hubconv_core.errors import Cancelled
from hubconv_core.plan import Assembler, Item, PlannedFile
from hubconv_core.tensor import Spec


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


class Turns:
    """Lets the holders of tickets 0, 1, 2, ... through one at a time, in that order."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._next = 0
        self._aborted = False

    @contextmanager
    def take(self, ticket: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._next == ticket or self._aborted)
            if self._aborted:
                raise Cancelled
        yield
        with self._changed:
            self._next += 1
            self._changed.notify_all()

    def abort(self) -> None:
        with self._changed:
            self._aborted = True
            self._changed.notify_all()


class _InLayoutOrder(Assembler):
    """Scales that arrive before their place in the file wait here."""

    def __init__(self, layout: Sequence[Spec]) -> None:
        self._layout = layout
        self._early: dict[Spec, list[Bytes]] = defaultdict(list)
        self._cursor = self._filled = 0

    def due(self, item: Item, pieces: Sequence[Bytes]) -> list[Bytes]:
        for spec, piece in zip(item.specs, pieces, strict=True):
            if piece.size:
                self._early[spec].append(piece)
        due: list[Bytes] = []
        while self._cursor < len(self._layout):
            spec = self._layout[self._cursor]
            arrived = self._early.pop(spec, [])
            due += arrived
            self._filled += sum(piece.size for piece in arrived)
            if self._filled != spec.size:
                break
            self._cursor, self._filled = self._cursor + 1, 0
        return due

    def ending(self) -> bytes:
        if self._cursor != len(self._layout) or self._early:
            raise RuntimeError("An encoder's bytes differ from the plan.")
        return b""


class Sink:
    """Hashing and writing have separate turns, so one chunk is written while the next is hashed."""

    def __init__(self, file: PlannedFile, store: Store) -> None:
        self.file = file
        self.written: Written | None = None
        self._store = store
        self._hashing, self._writing = Turns(), Turns()
        self._hash = hashlib.sha256()
        self._handle: BinaryIO = io.BytesIO()
        self._deviations: dict[str, Deviation] = {}
        self._items_left = len(file.items)
        self._assembler = file.assembler() if file.assembler else _InLayoutOrder(file.layout)

    def put(self, ticket: int, item: Item, encoded: Encoded, ends_item: bool) -> None:
        pieces, deviation = encoded
        with self._hashing.take(ticket):
            if deviation:
                name = item.tensor.name
                self._deviations[name] = self._deviations.get(name, Deviation()) + deviation
            due = self._assembler.due(item, pieces)
            for piece in due:
                self._hash.update(piece.data)
            self._items_left -= ends_item
            ends_file = not self._items_left
        with self._writing.take(ticket):
            for piece in due:
                self._handle.write(piece.data)
            if ends_file:
                self.finish()

    def open(self) -> None:
        self._handle = self._store.place(self.file).open("wb")
        self._append(b"" if self.file.by_product else self.file.head)

    def finish(self, content: bytes = b"") -> None:
        self._append(content + self._assembler.ending())
        size = self._handle.tell()
        self.close()
        written = Written(
            self.file, size, self._hash.hexdigest(), self._deviations, self._assembler.by_products()
        )
        self._store.finished(written)
        self.written = written

    def _append(self, data: bytes) -> None:
        self._hash.update(data)
        self._handle.write(data)

    def abort(self) -> None:
        self._hashing.abort()
        self._writing.abort()

    def close(self) -> None:
        self._handle.close()
