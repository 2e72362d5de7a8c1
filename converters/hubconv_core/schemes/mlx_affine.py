"""MLX's affine form: unsigned codes, with a scale and a bias for each group of a row.

A value is code * scale + bias. A row's codes are one stream of bits, lowest first, in 32-bit words. The
layout is that of `mx.quantize` in mlx 0.32.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import to_float32
from hubconv_core.encoder import Chunk, Encoded, Encoder, beside
from hubconv_core.formats.imatrix import Importance
from hubconv_core.schemes.scaling import measured
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Spec


@dataclass(frozen=True, kw_only=True)
class MlxAffine(Encoder):
    """Encodes a matrix, or a stack of experts' matrices."""

    bits: int
    group_size: int
    searches: bool
    importance: Importance | None = None

    def misfit(self, tensor: Spec) -> str | None:
        if tensor.shape[-1] % self.group_size:
            return f"its rows do not divide into groups of {self.group_size}"
        if tensor.shape[-1] > MAX_ROW_ELEMENTS:
            return "its rows are too long"
        return None

    def settings(self) -> Sequence[object]:
        settings = "mlx affine", self.bits, self.group_size, self.searches
        return (*settings, self.importance.sums) if self.importance else settings

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        *rows, columns = tensor.shape
        groups = (*rows, columns // self.group_size)
        return (
            Spec(tensor.name, "U32", (*rows, columns * self.bits // 32)),
            beside(tensor, "scales", _scale_dtype(tensor), groups),
            beside(tensor, "biases", _scale_dtype(tensor), groups),
        )

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.cast import cast
        from hubconv_core.kernels.scalars import elements

        dtype = _scale_dtype(chunk.tensor)
        groups = to_float32(chunk.raw, chunk.tensor.read_dtype).reshape(-1, self.group_size)
        top = 2**self.bits - 1
        low, high = groups.min(1), groups.max(1)
        stored = []
        for values in (high - low) / np.float32(top), low:
            stored.append(np.empty(values.size * (4 if dtype == "F32" else 2), np.uint8))
            cast(values.view(np.uint32), elements(stored[-1], dtype))
        scales, biases = (to_float32(raw, dtype)[:, None] for raw in stored)
        codes = np.clip(np.rint((groups - biases) / np.where(scales == 0, 1, scales)), 0, top)
        bits = np.unpackbits(
            codes.astype(np.uint8).reshape(-1, 1), axis=1, count=self.bits, bitorder="little"
        )
        noise = float(np.square(codes * scales + biases - groups, dtype=np.float64).sum())
        signal = float(np.square(groups, dtype=np.float64).sum())
        return (np.packbits(bits, bitorder="little"), *stored), measured(chunk, noise, signal)


def _scale_dtype(weight: Spec) -> str:
    """Gives the weight's own dtype, since MLX computes in that of the scales."""
    return weight.dtype if weight.dtype in ("BF16", "F16") else "F32"
