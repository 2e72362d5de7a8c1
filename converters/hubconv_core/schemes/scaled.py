"""A quantized Linear weight, decoded with NumPy alone, so that `verify` shares no code with the kernels."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np

from hubconv_core.dtypes import BITS, FULL_PRECISION, Bytes, Floats, to_float32
from hubconv_core.errors import HubconvError
from hubconv_core.tables.schemes import SCHEMES, Scheme
from hubconv_core.tensor import Computed, Reader, Tensor
from hubconv_core.tensor_views import Run, covering_rows

# A marker may leave the format out.
_MARKER_FORMATS = (None, *(scheme.marker for scheme in SCHEMES.values()))


@dataclass(frozen=True)
class StoredLayer:
    """A weight that has scales beside it. Each scheme's `codes_of` looks at it, and may recognise it."""

    weight: Tensor
    scales: Tensor
    overall_scale: Tensor | None
    # ComfyUI's settings for the layer, as JSON.
    marker: Tensor | None
    # What a compressed-tensors config says about the weights of each of its groups.
    stated_groups: Sequence[Mapping[str, Any]]

    @property
    def has_float_scales(self) -> bool:
        return self.scales.dtype in FULL_PRECISION and not self.overall_scale


@dataclass(frozen=True)
class Packing:
    """How several codes share one stored element."""

    # It identifies the packing in a plan's fingerprint.
    label: str
    codes_per_element: int
    unpack: Callable[[Bytes], Floats]


@dataclass(frozen=True, eq=False)
class Codes:
    """A layer's quantized numbers, before their scales are applied."""

    stored: Tensor
    scheme: Scheme
    packing: Packing | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, columns = self.stored.shape
        return *outer, columns * self._per_element

    def stored_run(self, elements: range) -> range:
        return range(elements.start // self._per_element, elements.stop // self._per_element)

    def values(self, reader: Reader, elements: range) -> Floats:
        raw = self.stored.read(reader, self.stored_run(elements))
        return self.packing.unpack(raw) if self.packing else to_float32(raw, self.stored.dtype)

    @property
    def _per_element(self) -> int:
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
            scales = self._decoded(reader.whole(self.grid))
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
            grid = self._decoded(stored.view(np.uint8))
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

    def _decoded(self, raw: Bytes) -> Floats:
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
    # ComfyUI's settings for the layer, as JSON.
    marker: Tensor | None = None
    smoothing: Tensor | None = None
    up_and_down: tuple[Tensor, ...] = ()
    dtype = "F32"

    @property
    def wholes(self) -> list[Tensor]:  # type: ignore[override]
        small = (self.scales.grid, self.scales.overall, self.marker, self.smoothing, *self.up_and_down)
        return [tensor for tensor in small if tensor]

    def settings(self) -> Sequence[object]:
        packing = self.codes.packing.label if self.codes.packing else "plain"
        return "scaled", self.codes.stored, packing, self.scales.block, self.scales.swizzled, self.wholes

    def inputs(self, elements: range) -> Iterator[Run]:
        yield self.codes.stored, self.codes.stored_run(elements)

    def read(self, reader: Reader, elements: range) -> Bytes:
        with np.errstate(all="ignore"):
            values = self._rotated(
                reader, self.codes.values(reader, elements) * self.scales_of(reader, elements)
            )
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
        return self._rotated(reader, weights)

    def scales_of(self, reader: Reader, elements: range) -> Floats:
        return self.scales.values(reader, elements, self.codes.shape[-1])

    def _low_rank(self, reader: Reader, elements: range) -> Floats:
        up, down = (reader.whole_values(factor).reshape(factor.shape) for factor in self.up_and_down)
        rows, _ = covering_rows(elements, self.codes.shape[-1])
        return (up[rows.start : rows.stop] @ down).ravel()

    def _rotated(self, reader: Reader, values: Floats) -> Floats:
        """Applies the marker's rotation, if it has one. The rotation is its own inverse."""
        settings = self.marker_settings(reader)
        if not settings.get("convrot"):
            return values
        size = settings.get("convrot_groupsize", 256)
        if size not in (4, 16, 64, 256, 1024) or self.codes.shape[-1] % size:
            raise self._unreadable("has an invalid convrot_groupsize")
        return (values.reshape(-1, int(size)) @ _hadamard(int(size))).ravel()

    def marker_settings(self, reader: Reader) -> dict[str, Any]:
        if not self.marker:
            return {}
        try:
            settings = json.loads(reader.whole(self.marker).tobytes())
            settings = {**settings.get("params", {}), **settings}
        except (ValueError, RecursionError, AttributeError, TypeError):
            raise self._unreadable("has a damaged marker") from None
        if settings.get("format") not in _MARKER_FORMATS:
            raise self._unreadable(
                f"is in the format {str(settings['format'])[:100]}, which hubconv cannot read"
            )
        if settings.get("orig_shape", list(self.codes.shape)) != list(self.codes.shape):
            raise self._unreadable("is padded")
        return settings

    def _unreadable(self, fault: str) -> HubconvError:
        return HubconvError(
            f"Tensor {self.codes.stored.name} {fault}.", "Convert the full-precision original."
        )


@cache
def _hadamard(size: int) -> Floats:
    factor = 0.5 - np.eye(4, dtype=np.float32)[::-1]
    return np.asarray(reduce(np.kron, [factor] * (size.bit_length() // 2)), np.float32)
