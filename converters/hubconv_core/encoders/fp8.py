"""FP8 with no scale, one for the tensor, or one for each row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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


@dataclass(frozen=True)
class Fp8Type:
    dtype: str
    torch_name: str
    mantissa_bits: int
    largest: float


E4M3 = Fp8Type("F8_E4M3", "float8_e4m3fn", 3, 448.0)
E5M2 = Fp8Type("F8_E5M2", "float8_e5m2", 2, 57344.0)


@dataclass(frozen=True)
class UnscaledFp8(Encoder):
    type: Fp8Type

    def settings(self) -> Sequence[object]:
        return "unscaled fp8", self.type.dtype

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return (Spec(tensor.name, self.type.dtype, tensor.shape),)

    def encode(self, chunk: Chunk) -> Encoded:
        codes, deviation = _encode_fp8(chunk, self.type, np.ones(1, np.float32))
        return (codes,), deviation


@dataclass(frozen=True)
class TensorScaledFp8(Encoder):
    type: Fp8Type
    needs_peak = True

    def settings(self) -> Sequence[object]:
        return "fp8 by tensor", self.type.dtype

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return Spec(tensor.name, self.type.dtype, tensor.shape), beside(tensor, "weight_scale", "F32", ())

    def encode(self, chunk: Chunk) -> Encoded:
        scale = scales_for(chunk.peak, self.type.largest)
        codes, deviation = _encode_fp8(chunk, self.type, scale)
        return (codes, chunk.once(scale)), deviation


class RowScaledFp8(Encoder):
    """As compressed-tensors reads it."""

    def settings(self) -> Sequence[object]:
        return ("fp8 by row",)

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return Spec(tensor.name, E4M3.dtype, tensor.shape), row_scale_spec(tensor)

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.peak import row_peaks

        scales, stored = rounded_for_transformers(
            scales_for(row_peaks(chunk.rows()), E4M3.largest), chunk.tensor
        )
        codes, deviation = _encode_fp8(chunk, E4M3, scales)
        return (codes, stored), deviation


def _encode_fp8(chunk: Chunk, fp8: Fp8Type, scales: Floats) -> tuple[Bytes, Deviation]:
    from hubconv_core.kernels.fp8 import encode
    from hubconv_core.kernels.scalars import elements

    values = elements(chunk.raw, chunk.tensor.read_dtype).reshape(scales.size, -1)
    codes = np.empty(values.shape, np.uint8)
    return codes.reshape(-1), measured(chunk, *encode(values, scales, codes, fp8.mantissa_bits, fp8.largest))
