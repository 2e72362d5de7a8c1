"""FP8 with no scale, one for the tensor, or one for each row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.encoder import Chunk, Deviation, Encoded, Encoder, beside
from hubconv_core.formats.imatrix import Importance, importance_settings
from hubconv_core.schemes.scaled import Codes, StoredLayer
from hubconv_core.schemes.scaling import measured, rounded_for_transformers, row_scale_spec, scales_for
from hubconv_core.schemes.weighted_scales import FP8_SEARCH
from hubconv_core.tables.schemes import FP8, FP8_E5M2
from hubconv_core.tensor import Spec


@dataclass(frozen=True)
class _Format:
    mantissa_bits: int
    largest: float


E4M3 = _Format(3, 448.0)
_FORMATS = {FP8.dtype: E4M3, FP8_E5M2.dtype: _Format(2, 57344.0)}


def codes_of(layer: StoredLayer) -> Codes | None:
    """Recognises fp8 under float scales: one for the tensor, for each row or for each block."""
    for scheme in (FP8, FP8_E5M2):
        if layer.weight.dtype == scheme.dtype and layer.has_float_scales:
            return Codes(layer.weight, scheme)
    return None


@dataclass(frozen=True)
class UnscaledFp8(Encoder):
    dtype: str

    def settings(self) -> Sequence[object]:
        return "unscaled fp8", self.dtype

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return (Spec(tensor.name, self.dtype, tensor.shape),)

    def encode(self, chunk: Chunk) -> Encoded:
        codes, deviation = _encode_fp8(chunk, self.dtype, np.ones(1, np.float32))
        return (codes,), deviation


@dataclass(frozen=True)
class TensorScaledFp8(Encoder):
    dtype: str
    needs_peak = True

    def settings(self) -> Sequence[object]:
        return "fp8 by tensor", self.dtype

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return Spec(tensor.name, self.dtype, tensor.shape), beside(tensor, "weight_scale", "F32", ())

    def encode(self, chunk: Chunk) -> Encoded:
        scale = scales_for(chunk.peak, _FORMATS[self.dtype].largest)
        codes, deviation = _encode_fp8(chunk, self.dtype, scale)
        return (codes, chunk.once(scale)), deviation


@dataclass(frozen=True)
class RowScaledFp8(Encoder):
    """Stores E4M3 with a scale for each row, as compressed-tensors reads it."""

    importance: Importance | None = None

    def settings(self) -> Sequence[object]:
        return "fp8 by row", *importance_settings(self.importance)

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return Spec(tensor.name, FP8.dtype, tensor.shape), row_scale_spec(tensor)

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.peak import row_peaks

        scales = scales_for(row_peaks(chunk.rows()), E4M3.largest)
        if self.importance:
            scales = FP8_SEARCH.best(scales, chunk, self.importance)
        scales, stored = rounded_for_transformers(scales, chunk.tensor)
        codes, deviation = _encode_fp8(chunk, FP8.dtype, scales)
        return (codes, stored), deviation


def _encode_fp8(chunk: Chunk, dtype: str, scales: Floats) -> tuple[Bytes, Deviation]:
    from hubconv_core.kernels.fp8 import encode
    from hubconv_core.kernels.scalars import elements

    fp8 = _FORMATS[dtype]
    values = elements(chunk.raw, chunk.tensor.read_dtype).reshape(scales.size, -1)
    codes = np.empty(values.shape, np.uint8)
    return codes.reshape(-1), measured(chunk, *encode(values, scales, codes, fp8.mantissa_bits, fp8.largest))
