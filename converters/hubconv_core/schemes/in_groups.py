"""Packed codes with a scale for each group of a row, decoded with NumPy alone: W4A16 and MLX's forms.

The scales of a stack of experts can take hundreds of megabytes, so they are streamed like the codes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.schemes.scaled import Packing, Scaled
from hubconv_core.tensor import CHUNK_ELEMENTS, Reader, Tensor
from hubconv_core.tensor_views import Run, covering_rows

WORD_BITS = 32
# Reads are declared for this many elements at a time, so that remote scales arrive with their codes.
_SLAB_ELEMENTS = 64 * CHUNK_ELEMENTS


def bit_stream(bits: int, *, lowest: int = 0) -> Packing:
    """Describes 32-bit words that hold integers without gaps. A stored zero stands for `lowest`."""

    def unpack(raw: Bytes) -> Floats:
        return _numbers_in(raw, bits).astype(np.float32) + np.float32(lowest)

    return Packing(f"{bits} bits from {lowest}", Fraction(WORD_BITS, bits), unpack)


def _numbers_in(raw: Bytes, bits: int) -> Bytes:
    """Reads unsigned numbers, the lowest bits first. Any eight of them fill `bits` bytes."""
    octets = raw.reshape(-1, bits)
    numbers = np.empty((len(octets), 8), np.uint8)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        number = octets[:, byte] >> shift
        if shift + bits > 8:
            number |= octets[:, byte + 1] << (8 - shift)
        numbers[:, place] = number & (2**bits - 1)
    return numbers.ravel()


@dataclass(frozen=True)
class Groups:
    """Some of a weight's groups, one to a row. The scales and the biases have a single column."""

    codes: Floats
    scales: Floats
    biases: Floats | None

    def values_of(self, codes: Floats | float) -> Floats:
        """Gives what these codes stand for in each group."""
        with np.errstate(all="ignore"):
            products = np.asarray(codes * self.scales, np.float32)
            return products if self.biases is None else products + self.biases


@dataclass(frozen=True, eq=False)
class InGroups(Scaled):
    """A weight, or a stack of them, that is decoded as codes * scales + biases. It is read in whole rows."""

    biases: Tensor | None = None

    @property
    def group_size(self) -> int:
        return self.scales.block[1]

    @property
    def wholes(self) -> list[Tensor]:  # type: ignore[override]
        return []

    def settings(self) -> Sequence[object]:
        return *super().settings(), self.biases

    def inputs(self, elements: range) -> Iterator[Run]:
        rows, _ = covering_rows(elements, self._columns)
        step = max(1, _SLAB_ELEMENTS // self._columns)
        for start in range(0, len(rows), step):
            slab = rows[start : start + step]
            for grid in filter(None, (self.scales.grid, self.biases)):
                yield grid, self._groups_in(slab)
            yield self.codes.stored, self.codes.stored_run(self._elements_in(slab))

    def read(self, reader: Reader, elements: range) -> Bytes:
        rows, within = covering_rows(elements, self._columns)
        groups = self.groups(reader, rows)
        return groups.values_of(groups.codes).ravel()[within].view(np.uint8)

    def groups(self, reader: Reader, rows: range) -> Groups:
        """Reads the groups of these rows. The rows of a stack are counted through all its matrices."""
        run = self._groups_in(rows)
        scales = self.scales.decoded(self.scales.grid.read(reader, run))
        biases = self.biases.values(reader, run).reshape(-1, 1) if self.biases else None
        codes = self.codes.values(reader, self._elements_in(rows))
        return Groups(codes.reshape(-1, self.group_size), scales.reshape(-1, 1), biases)

    @property
    def _columns(self) -> int:
        return self.codes.shape[-1]

    def _elements_in(self, rows: range) -> range:
        return range(rows.start * self._columns, rows.stop * self._columns)

    def _groups_in(self, rows: range) -> range:
        per_row = self._columns // self.group_size
        return range(rows.start * per_row, rows.stop * per_row)
