"""Tensors and checkpoints: descriptions that hold no data."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from hubconv_core.blob import Blob, Extent, Reader
from hubconv_core.dtypes import BITS, Bytes

# Smaller chunks spend their time handing over the GIL; larger ones fall out of the cache.
CHUNK_ELEMENTS = 1 << 20
# Longer rows are cut anywhere, so they cannot have a scale of their own.
MAX_ROW_ELEMENTS = 1 << 22


@dataclass(frozen=True, slots=True, eq=False)
class Spec:
    """A tensor as a header lists it."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.count * BITS[self.dtype] // 8


@dataclass(frozen=True, slots=True, eq=False)
class Tensor(Spec):
    extent: Extent

    @classmethod
    def of_file(cls, blob: Blob) -> "Tensor":
        """A whole file as one run of bytes, so that copying it is like any other step."""
        return cls(blob.name, "U8", (blob.size,), Extent(blob, 0, blob.size))

    @property
    def position(self) -> tuple[str, int, str]:
        """Sorting by this reads each source file from front to back."""
        return self.extent.blob.name, self.extent.offset, self.name

    def chunks(self) -> Iterator[range]:
        """Runs of elements, in whole rows. They depend on the shape alone, so sums repeat exactly."""
        count, step = self.count, CHUNK_ELEMENTS
        if len(self.shape) > 1 and 0 < self.shape[-1] <= MAX_ROW_ELEMENTS and BITS[self.dtype] >= 8:
            step = max(1, step // self.shape[-1]) * self.shape[-1]
        for start in range(0, max(count, 1), step):
            yield range(start, min(start + step, count))

    def read(self, reader: Reader, elements: range) -> Bytes:
        return reader(self.extent_of(elements))

    def extent_of(self, elements: range) -> Extent:
        bits = BITS[self.dtype]
        offset = self.extent.offset + elements.start * bits // 8
        return Extent(self.extent.blob, offset, len(elements) * bits // 8)


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, str]

    @property
    def size(self) -> int:
        return sum(tensor.extent.size for tensor in self.tensors.values())
