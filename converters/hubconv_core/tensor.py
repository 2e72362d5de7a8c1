"""Tensors and checkpoints: descriptions that hold no data."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import ClassVar

from hubconv_core.blob import Blob, Extent, read_directly
from hubconv_core.dtypes import Bytes, Floats, size_of, to_float32

# Smaller chunks spend their time handing over the GIL; larger ones fall out of the cache.
CHUNK_ELEMENTS = 1 << 20
# Longer rows are cut anywhere, so they cannot have a scale of their own.
MAX_ROW_ELEMENTS = 1 << 22
# Each expert of a fused tensor may be planned as a tensor of its own.
MAX_EXPERTS = 4096


@dataclass(frozen=True, slots=True, eq=False)
class Spec:
    """A tensor as a header lists it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    count: int = field(init=False)
    size: int = field(init=False)

    def __post_init__(self) -> None:
        count = math.prod(self.shape)
        object.__setattr__(self, "count", count)
        object.__setattr__(self, "size", size_of(self.dtype, count))


@dataclass(frozen=True, slots=True, eq=False)
class Rearranged(Spec):
    """Scales that are encoded row by row and stored in another order, once all are there."""

    encoded_size: int
    arrange: Callable[[Bytes], Bytes]


class Procedure(ABC):
    """Code that decides an output's bytes. It describes itself, so that a rerun can tell what changed."""

    # Raise it in a subclass whenever the same settings come to give other bytes. Older outputs are then
    # converted again.
    revision: ClassVar[int] = 1

    @abstractmethod
    def settings(self) -> Sequence[object]:
        """Gives a fixed label, and then each tensor, procedure and literal that decides the bytes."""


class Computed(Procedure):
    """Values made from other tensors as they are read. It must read exactly what it declares."""

    # The type of the bytes that `read` returns.
    dtype: str
    # Small inputs, such as scales, that it takes through `Reader.whole`.
    wholes: Sequence["Tensor"] = ()
    # The GGUF block type that holds its values exactly, if it decodes that format from other tensors.
    decodes: ClassVar[str | None] = None

    @abstractmethod
    def inputs(self, elements: range) -> Iterable[tuple["Tensor", range]]:
        """Gives the runs of other tensors that it streams to make these elements."""

    @abstractmethod
    def read(self, reader: "Reader", elements: range) -> Bytes: ...


@dataclass(frozen=True, slots=True, eq=False)
class Tensor(Spec):
    """A spec, and where its bytes come from.

    `dtype` is what it is stored as when kept. It may be read in a wider type, so that it is rounded only
    once.
    """

    # Its bytes; for a computed tensor, those of its first input.
    extent: Extent
    computed: Computed | None = None

    @classmethod
    def of_file(cls, blob: Blob, name: str | None = None) -> "Tensor":
        """Treats a whole file as one run of bytes, so that copying it is like any other step."""
        return cls(name or blob.name, "U8", (blob.size,), Extent(blob, 0, blob.size))

    @property
    def read_dtype(self) -> str:
        return self.computed.dtype if self.computed else self.dtype

    @property
    def position(self) -> tuple[str, int, str]:
        """Gives a key that sorts tensors so that each source file is read from front to back."""
        return self.extent.blob.name, self.extent.offset, self.name

    def chunks(self, rows_together: int = 1) -> Iterator[range]:
        """Cuts the tensor into runs of whole rows. They depend on the shape alone, so sums repeat exactly."""
        count = self.count
        step = CHUNK_ELEMENTS
        # A row of elements narrower than a byte may end inside one.
        has_whole_bytes = self.size >= count
        if len(self.shape) > 1 and 0 < self.shape[-1] <= MAX_ROW_ELEMENTS and has_whole_bytes:
            strip = rows_together * self.shape[-1]
            step = max(1, step // strip) * strip
        for start in range(0, max(count, 1), step):
            yield range(start, min(start + step, count))

    def read(self, reader: "Reader", elements: range) -> Bytes:
        return (
            self.computed.read(reader, elements) if self.computed else reader.fetch(self.extent_of(elements))
        )

    def values(self, reader: "Reader", elements: range) -> Floats:
        return to_float32(self.read(reader, elements), self.read_dtype)

    def extent_of(self, elements: range) -> Extent:
        offset = self.extent.offset + size_of(self.dtype, elements.start)
        return Extent(self.extent.blob, offset, size_of(self.dtype, len(elements)))

    def is_decoded_from(self, dtype: str) -> bool:
        """Tells whether all that it is made from was stored in that GGUF block type, or in its equal."""
        if not self.computed:
            return self.dtype == dtype
        if self.computed.decodes:
            return self.computed.decodes == dtype
        streamed = (tensor for tensor, _ in self.computed.inputs(range(self.count)))
        verdicts = (tensor.is_decoded_from(dtype) for tensor in chain(self.computed.wholes, streamed))
        # What is made from nothing was never stored.
        return next(verdicts, False) and all(verdicts)

    def planned_reads(self) -> list[Extent]:
        """Lists every extent that one `Reader` asks for as it goes through the tensor."""
        if not self.computed:
            return [self.extent]
        wholes: dict[Tensor, None] = {}
        streamed = list(self._trace(range(self.count), wholes))
        # A reader's wholes stream their own inputs once each, and may need further wholes.
        once = []
        traced = set()
        while pending := [tensor for tensor in wholes if tensor not in traced]:
            traced.update(pending)
            once += [extent for tensor in pending for extent in tensor._trace(range(tensor.count), wholes)]
        return once + streamed

    def _trace(self, elements: range, wholes: dict["Tensor", None]) -> Iterator[Extent]:
        if not self.computed:
            yield self.extent_of(elements)
            return
        wholes.update(dict.fromkeys(self.computed.wholes))
        for tensor, run in self.computed.inputs(elements):
            yield from tensor._trace(run, wholes)


class Reader:
    """Serves one tensor's chunks, and holds the small inputs that they share for as long as it lives."""

    __slots__ = ("_lock", "_used", "_wholes", "fetch")

    def __init__(self, fetch: Callable[[Extent], Bytes] = read_directly) -> None:
        self.fetch = fetch
        self._wholes: dict[Tensor, Bytes] = {}
        self._used: dict[Tensor, int] = {}
        self._lock = threading.RLock()

    def whole(self, tensor: Tensor) -> Bytes:
        with self._lock:
            if tensor not in self._wholes:
                self._wholes[tensor] = tensor.read(self, range(tensor.count))
            return self._wholes[tensor]

    def used(self, whole: Tensor, count: int) -> None:
        """Counts elements of a large input that are not needed again. It is let go after the last."""
        with self._lock:
            self._used[whole] = self._used.get(whole, 0) + count
            if self._used[whole] == whole.count:
                del self._wholes[whole]

    def whole_values(self, tensor: Tensor) -> Floats:
        return to_float32(self.whole(tensor), tensor.read_dtype)


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, str]
    # A GGUF's key-value fields, as their bytes.
    fields: Mapping[str, bytes] = field(default_factory=dict)
