"""NVFP4 and MXFP8: a one-byte scale for each short block of a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from hubconv_core.dtypes import Bytes
from hubconv_core.encoders.base import Chunk, Encoded, Encoder, beside, measured, scales_for
from hubconv_core.tensor import Rearranged, Spec

Dialect = Literal["comfyui", "transformers", "modelopt"]
MX_BLOCK = 32
# The largest code times the largest block scale. The search needs room for scales above the usual one.
NVFP4_RANGE, _SEARCHED_RANGE = 6 * 448, 6 * 256


@dataclass(frozen=True)
class Nvfp4(Encoder):
    dialect: Dialect
    searches: bool
    block: int = 16
    # Without it, the overall scale is 1.
    has_overall_scale: bool = True

    @property
    def needs_peak(self) -> bool:
        return self.has_overall_scale

    def misfit(self, tensor: Spec) -> str | None:
        return _misfit(tensor, self.block, self.dialect)

    def settings(self) -> Sequence[object]:
        return "nvfp4", self.dialect, self.searches, self.block, self.has_overall_scale

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        shape, scales = (
            (tensor.shape[0], tensor.shape[1] // 2),
            _scales(tensor, "F8_E4M3", self.block, self.dialect),
        )
        if self.dialect == "transformers":
            return (
                beside(tensor, "weight_packed", "U8", shape),
                scales,
                beside(tensor, "weight_global_scale", "F32", (1,)),
            )
        return Spec(tensor.name, "U8", shape), scales, beside(tensor, "weight_scale_2", "F32", ())

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.microscaled import nvfp4

        values, overall = (
            chunk.rows().reshape(-1),
            scales_for(chunk.peak, _SEARCHED_RANGE if self.searches else NVFP4_RANGE),
        )
        codes, scales = np.empty(values.size // 2, np.uint8), np.empty(values.size // self.block, np.uint8)
        # ComfyUI has the even column in the high nibble, and compressed-tensors divides by the overall scale.
        sums = nvfp4(values, overall[0], self.block, self.searches, self.dialect == "comfyui", codes, scales)
        stored = 1 / overall if self.dialect == "transformers" else overall
        return (codes, scales, chunk.once(stored)), measured(chunk, *sums)


@dataclass(frozen=True)
class Mxfp8(Encoder):
    dialect: Dialect

    def misfit(self, tensor: Spec) -> str | None:
        return _misfit(tensor, MX_BLOCK, self.dialect)

    def settings(self) -> Sequence[object]:
        return "mxfp8", self.dialect

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return Spec(tensor.name, "F8_E4M3", tensor.shape), _scales(tensor, "U8", MX_BLOCK, self.dialect)

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.microscaled import mxfp8

        values = chunk.rows().reshape(-1)
        codes, scales = np.empty(values.size, np.uint8), np.empty(values.size // MX_BLOCK, np.uint8)
        return (codes, scales), measured(chunk, *mxfp8(values, codes, scales))


def _misfit(tensor: Spec, block: int, dialect: Dialect) -> str | None:
    # ComfyUI would take padding, but the true shape would be lost to every other reader.
    sides = tensor.shape if dialect == "comfyui" else tensor.shape[1:]
    return f"sides not multiples of {block}" if any(side % block for side in sides) else None


def _scales(tensor: Spec, dtype: str, block: int, dialect: Dialect) -> Spec:
    rows, columns = tensor.shape[0], tensor.shape[1] // block
    plain = beside(tensor, "weight_scale", dtype, (rows, columns))
    if dialect != "comfyui":
        return plain
    padded = (rows + -rows % 128, columns + -columns % 4)
    return Rearranged(plain.name, dtype, padded, plain.size, partial(_swizzled, plain.shape, padded))


def _swizzled(shape: tuple[int, ...], padded: tuple[int, int], scales: Bytes) -> Bytes:
    """cuBLAS's layout: tiles of 128 rows by 4 columns, in which rows 32 apart lie side by side."""
    grid = np.zeros(padded, np.uint8)
    grid[: shape[0], : shape[1]] = scales.reshape(shape)
    tiles = grid.view(np.uint32).reshape(-1, 4, 32, padded[1] // 4)
    return tiles.transpose(0, 3, 2, 1).ravel().view(np.uint8)
