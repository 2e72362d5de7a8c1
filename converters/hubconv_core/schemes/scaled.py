"""A quantized Linear weight, decoded with NumPy alone, so that `verify` shares no code with the kernels."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, reduce
from typing import Any

import numpy as np

from hubconv_core.dtypes import BITS, FULL_PRECISION, Bytes, Floats, to_float32
from hubconv_core.schemes.marker import Marker
from hubconv_core.tables.schemes import Scheme
from hubconv_core.tensor import Computed, Reader, Tensor
from hubconv_core.tensor_views import Run, covering_rows


@dataclass(frozen=True)
class StoredLayer:
    """A weight that has scales beside it. Each scheme's `codes_of` looks at it, and may recognise it."""

    weight: Tensor
    scales: Tensor
    overall_scale: Tensor | None
    marker: Marker | None
    # What a compressed-tensors config says about the weights of each of its groups.
    stated_groups: Sequence[Mapping[str, Any]]
    # All the layer's tensors that a quantizer added, by the last part of their names.
    beside: Mapping[str, Tensor]

    @property
    def marked_format(self) -> str | None:
        return self.marker.format if self.marker else None

    @property
    def has_float_scales(self) -> bool:
        return self.scales.dtype in FULL_PRECISION and not self.overall_scale


@dataclass(frozen=True)
class Packing:
    """How several codes share one stored element."""

    # It identifies the packing in a plan's fingerprint.
    label: str
    codes_per_element: int | Fraction
    unpack: Callable[[Bytes], Floats]


@dataclass(frozen=True, eq=False)
class Codes:
    """A layer's quantized numbers, before their scales are applied."""

    stored: Tensor
    scheme: Scheme
    packing: Packing | None = None
    # The format that a marker must name, for a relative of the scheme that hubconv only reads.
    variant: str | None = None
    # Whether the format is rotated even if its marker does not say `convrot`.
    is_always_rotated: bool = False

    @property
    def format(self) -> str | None:
        return self.variant or self.scheme.marker

    @property
    def wholes(self) -> list[Tensor]:
        """Gives the small tensors that `values` needs beside the stored codes."""
        return []

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, columns = self.stored.shape
        return *outer, int(columns * self._per_element)

    def stored_run(self, elements: range) -> range:
        return range(elements.start // self._per_element, elements.stop // self._per_element)

    def values(self, reader: Reader, elements: range) -> Floats:
        raw = self.stored.read(reader, self.stored_run(elements))
        return self.packing.unpack(raw) if self.packing else to_float32(raw, self.stored.dtype)

    @property
    def _per_element(self) -> int | Fraction:
        return self.packing.codes_per_element if self.packing else 1


@dataclass(frozen=True, eq=False)
class Scales:
    grid: Tensor
    # The rows and columns that share a scale.
    block: tuple[int, int]
    swizzled: bool = False
    overall: Tensor | None = None

    def values(self, reader: Reader, elements: range, columns: int) -> Floats:
        """Gives the scale of each element, or a single scale if all share it."""
        if self.grid.count == 1:
            scales = self.decoded(reader.whole(self.grid))
        else:
            height, width = self.block
            rows, within = covering_rows(elements, columns)
            row, column = np.ogrid[rows.start : rows.stop, : math.ceil(columns / width)]
            if self.swizzled:
                tile = row // 128 * math.ceil(column.size / 4) + column // 4
                places = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
            else:
                places = row // height * column.size + column
            stored = reader.whole(self.grid).view(f"u{BITS[self.grid.dtype] // 8}").take(places)
            grid = self.decoded(stored.view(np.uint8))
            scales = np.repeat(grid, width, axis=1)[:, :columns].reshape(-1)[within]
        return self._with_overall(reader, scales)

    def overall_factor(self, reader: Reader) -> float:
        """Gives the factor by which every block's own scale is multiplied."""
        return float(self._with_overall(reader, np.ones(1, np.float32))[0])

    def _with_overall(self, reader: Reader, scales: Floats) -> Floats:
        if self.overall is None:
            return scales
        overall = reader.whole_values(self.overall)
        return scales / overall if self.overall.name.endswith("global_scale") else scales * overall

    def decoded(self, raw: Bytes) -> Floats:
        if self.grid.dtype in ("U8", "F8_E8M0"):
            return np.asarray(np.ldexp(np.float32(1), raw.astype(np.int32) - 127))
        return to_float32(raw, self.grid.dtype)


@dataclass(frozen=True, eq=False)
class Scaled(Computed):
    """A weight that is decoded as (codes * scales, rotated back, + up @ down) * smoothing.

    Packed forms are read in whole rows.
    """

    codes: Codes
    scales: Scales
    marker: Marker | None = None
    # How many columns are rotated together, if any are.
    rotation: int = 0
    smoothing: Tensor | None = None
    up_and_down: tuple[Tensor, ...] = ()
    dtype = "F32"

    @property
    def wholes(self) -> list[Tensor]:  # type: ignore[override]
        return self._small_inputs(None)

    def _small_inputs(self, marker: Tensor | None) -> list[Tensor]:
        small = (self.scales.grid, self.scales.overall, marker, self.smoothing, *self.up_and_down)
        return [*filter(None, small), *self.codes.wholes]

    def settings(self) -> Sequence[object]:
        packing = self.codes.packing.label if self.codes.packing else "plain"
        small = self._small_inputs(self.marker.tensor if self.marker else None)
        return "scaled", self.codes.stored, packing, self.scales.block, self.scales.swizzled, small

    def inputs(self, elements: range) -> Iterator[Run]:
        yield self.codes.stored, self.codes.stored_run(elements)

    def read(self, reader: Reader, elements: range) -> Bytes:
        with np.errstate(all="ignore"):
            values = self._rotated(self.codes.values(reader, elements) * self.scales_of(reader, elements))
            if self.up_and_down:
                values = values + self._low_rank(reader, elements)
            if self.smoothing:
                values = (
                    values.reshape(-1, self.smoothing.count) * reader.whole_values(self.smoothing)
                ).ravel()
        return values.view(np.uint8)

    def before_rounding(self, reader: Reader, elements: range, weights: Floats) -> Floats:
        """Gives what codes times scales would be for these weights, if nothing were rounded."""
        if self.smoothing:
            weights = (
                weights.reshape(-1, self.smoothing.count) / reader.whole_values(self.smoothing)
            ).ravel()
        if self.up_and_down:
            weights = weights - self._low_rank(reader, elements)
        return self._rotated(weights)

    def scales_of(self, reader: Reader, elements: range) -> Floats:
        return self.scales.values(reader, elements, self.codes.shape[-1])

    def _low_rank(self, reader: Reader, elements: range) -> Floats:
        up, down = (reader.whole_values(factor).reshape(factor.shape) for factor in self.up_and_down)
        rows, _ = covering_rows(elements, self.codes.shape[-1])
        return (up[rows.start : rows.stop] @ down).ravel()

    def _rotated(self, values: Floats) -> Floats:
        """Applies the layer's rotation, if it has one. The rotation is its own inverse."""
        if not self.rotation:
            return values
        return (values.reshape(-1, self.rotation) @ _hadamard(self.rotation)).ravel()


def nibbles(raw: Bytes) -> Bytes:
    """Gives the two numbers in each byte, the low one first."""
    return np.stack([raw & 15, raw >> 4], axis=-1).ravel()


@cache
def _hadamard(size: int) -> Floats:
    factor = 0.5 - np.eye(4, dtype=np.float32)[::-1]
    return np.asarray(reduce(np.kron, [factor] * (size.bit_length() // 2)), np.float32)
