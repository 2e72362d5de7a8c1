"""Where the engine's files go, and what it tells about them as they grow."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from hubconv_core.encoder import Deviation
from hubconv_core.plan import PlannedFile

if TYPE_CHECKING:
    from hashlib import _Hash


@dataclass(frozen=True)
class Written:
    file: PlannedFile
    size: int
    sha256: str
    deviations: dict[str, Deviation]
    by_products: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Piece:
    """Whole tensors that were just added to a file. With the pieces before it, it is enough to go on from."""

    # The number of items in the pieces before it.
    after: int
    # These four describe the file from its start: the items that are encoded, and what is written of them.
    items: int
    specs: int
    size: int
    sha256: str
    # These two are of its own tensors alone. Scales wait for a later place, by their position in the specs.
    deviations: Mapping[str, Deviation]
    waiting: Mapping[int, bytes]


@dataclass(frozen=True)
class Beginning:
    """The start of a file, which an earlier run wrote."""

    pieces: Sequence[Piece]
    # It has taken in all their bytes.
    hash: "_Hash"

    @property
    def last(self) -> Piece:
        return self.pieces[-1]


class Store(ABC):
    """Takes the engine's files. Its methods are called from any thread."""

    # Whether it takes bytes more slowly than they are made, so that working far ahead only holds memory.
    is_slow = False

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch

    @abstractmethod
    def open(self, file: PlannedFile) -> BinaryIO:
        """Gives a handle at the end of any beginning. Blocking holds the whole engine back, until `abort`."""

    def grew(self, file: PlannedFile, piece: Piece) -> None:  # noqa: B027
        """Is told of each piece but a file's last, once the handle has been flushed."""

    def finished(self, written: Written) -> None:  # noqa: B027
        """Is told of each file, once its handle is closed."""

    def abort(self) -> None:  # noqa: B027
        """Wakes any call that waits."""


class DiscardingStore(Store):
    """Serves a run that is wanted only for its hashes."""

    def open(self, file: PlannedFile) -> BinaryIO:
        return open(os.devnull, "wb")


class PathStore(Store):
    """Writes each file to a path that was chosen for it."""

    def __init__(self, scratch: Path, paths: Mapping[PlannedFile, Path]) -> None:
        super().__init__(scratch)
        self.paths = paths

    def open(self, file: PlannedFile) -> BinaryIO:
        return self.paths[file].open("wb")
