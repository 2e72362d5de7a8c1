"""INT8 with a scale for each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.encoders.base import (
    Chunk,
    Deviation,
    Encoded,
    Encoder,
    beside,
    measured,
    rounded_for_transformers,
    row_scale_spec,
    scales_for,
)
from hubconv_core.tensor import Spec

ROTATION_GROUP = 256


@dataclass(frozen=True)
class Int8(Encoder):
    # ConvRot: a Hadamard rotation of each group of columns spreads their outliers first.
    rotates: bool = False
    scale_is_column: bool = True

    def settings(self) -> Sequence[object]:
        return "int8", self.rotates

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        shape = (tensor.shape[0], 1) if self.scale_is_column else tensor.shape[:1]
        return Spec(tensor.name, "I8", tensor.shape), beside(tensor, "weight_scale", "F32", shape)

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.int8 import rotated

        rows = rotated(chunk.rows()).view(np.uint32) if self.rotates else chunk.rows()
        scales = _row_scales(rows)
        codes, deviation = _encode(chunk, rows, scales, 0)
        return (codes, scales.view(np.uint8)), deviation


@dataclass(frozen=True)
class CompressedInt8(Encoder):
    """For compressed-tensors. Without input scales vLLM needs it packed: four codes, plus 128, an int32."""

    packs: bool

    def misfit(self, tensor: Spec) -> str | None:
        return "width not a multiple of 4" if self.packs and tensor.shape[1] % 4 else None

    def settings(self) -> Sequence[object]:
        return "compressed int8", self.packs

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        if not self.packs:
            return Spec(tensor.name, "I8", tensor.shape), row_scale_spec(tensor)
        packed = beside(tensor, "weight_packed", "I32", (tensor.shape[0], tensor.shape[1] // 4))
        return packed, row_scale_spec(tensor), beside(tensor, "weight_shape", "I64", (2,))

    def encode(self, chunk: Chunk) -> Encoded:
        scales, stored = rounded_for_transformers(_row_scales(chunk.rows()), chunk.tensor)
        codes, deviation = _encode(chunk, chunk.rows(), scales, 128 * self.packs)
        shape = [chunk.once(np.array(chunk.tensor.shape, np.int64))] * self.packs
        return (codes, stored, *shape), deviation


def _row_scales(rows: NDArray[Any]) -> Floats:
    from hubconv_core.kernels.peak import row_peaks

    return scales_for(row_peaks(rows), 127)


def _encode(chunk: Chunk, rows: NDArray[Any], scales: Floats, offset: int) -> tuple[Bytes, Deviation]:
    from hubconv_core.kernels.int8 import encode

    codes = np.empty(rows.shape, np.uint8)
    return codes.reshape(-1), measured(chunk, *encode(rows, scales, codes, offset))
