"""MLX's affine form: unsigned codes, with a scale and a bias for each group of a row.

A value is code * scale + bias. A row's codes are one stream of bits, lowest first, in 32-bit words. The
layout is that of `mx.quantize` in mlx 0.32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import Bytes, Floats, to_float32
from hubconv_core.encoder import Cast, Chunk, Deviation, Encoded, Encoder, beside, not_finite
from hubconv_core.errors import HubconvError
from hubconv_core.formats.imatrix import Importance
from hubconv_core.phrases import Phrase
from hubconv_core.schemes.in_groups import bit_stream
from hubconv_core.schemes.scaling import shares_in_groups, stored_exactly
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Spec

# By bits, how many steps a group's two extremes lie beyond each grid that the search tries. They were chosen
# greedily, by weighted error on real weights. Twice as many would lower the error by less than a hundredth.
_FINE = [
    *((-0.8, 0.2), (-0.2, 0.2), (0.4, 0), (-1, -1), (-0.2, -0.8)),
    *((-0.8, -0.2), (-0.2, 0.6), (0.2, 0.4), (0.6, -0.2), (-0.6, -1)),
]
_STRETCHES = {
    2: [(0.8, 1), (1, 0.6), (0.4, 1.2), (0.6, 1), (0.8, 0.6), (1.2, 0.4), (0.4, 0.6), (0.2, 1.2)],
    3: [(0.8, 0.6), (0.4, 1), (0.8, 0.2), (0.4, 0.6), (0.2, 1.2), (0.4, 0.2), (0, 0.6), (0.8, 1)],
    4: [
        *((0.6, 0), (0, 0.6), (0.4, 0.4), (0.2, 0.6), (0.4, 0)),
        *((0.8, 0), (0.2, -0.8), (0.8, 0.6), (0, 0.8), (-0.2, 0.2)),
    ],
    5: _FINE,
    6: _FINE,
    8: _FINE,
}
# The fields of the kernel's `Precision`. GPUs take subnormal bf16 and fp32 numbers for zero.
_PRECISIONS = {
    "BF16": np.array([2.0**-7, 2.0**-126, 2.0**127], np.float32),
    "F16": np.array([2.0**-10, 2.0**-24, 65504], np.float32),
    "F32": np.array([2.0**-23, 2.0**-126, 2.0**127], np.float32),
}
# As a share of the most in its group. A fit to one column alone would be lost in float32's rounding.
_LEAST_IMPORTANCE = 1e-5
# A fit by guessed importance may have this share of `mx.quantize`'s weight error, and has so many tries.
_MOST_ERROR = 0.95
_GUESSES = 3


@dataclass(frozen=True)
class _Piece:
    """Encoded rows of one matrix."""

    # The codes, the scales and the biases.
    stored: tuple[Bytes, Bytes, Bytes]
    # Sums of squares: of the errors, of the values, and of the errors that `mx.quantize` would make.
    noise: float
    signal: float
    usual_noise: float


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
        (raw,), _ = Cast("F32").encode(chunk)
        values = raw.view(np.float32)
        dtype = _scale_dtype(chunk.tensor)
        rows, columns = chunk.tensor.shape[-2:]
        if not values.size:
            return (raw, raw, raw), None
        # Each expert has an importance of its own, and a chunk may hold rows of several.
        size = rows * columns
        start = chunk.elements.start
        matrices = np.split(values, range(size - start % size, values.size, size))
        pieces = [
            self._encoded(matrix.reshape(-1, columns), expert, dtype)
            for expert, matrix in enumerate(matrices, start // size)
        ]
        deviation = sum((Deviation(piece.noise, piece.signal) for piece in pieces), Deviation())
        if not math.isfinite(deviation.noise + deviation.signal):
            if not np.isfinite(values).all():
                raise not_finite(chunk.tensor.name)
            raise HubconvError(
                f"Tensor {chunk.tensor.name} has values too large for MLX's {dtype} scales.",
                Phrase("Leave that tensor as it is with --keep."),
            )
        by_spec = zip(*(piece.stored for piece in pieces), strict=True)
        return tuple(np.concatenate(parts) for parts in by_spec), deviation

    def rounded(self, chunk: Chunk) -> Floats:
        (codes, scales, biases), _ = self.encode(chunk)
        dtype = _scale_dtype(chunk.tensor)
        groups = bit_stream(self.bits).unpack(codes).reshape(-1, self.group_size)
        return (groups * to_float32(scales, dtype)[:, None] + to_float32(biases, dtype)[:, None]).ravel()

    def _encoded(self, rows: Floats, expert: int, dtype: str) -> _Piece:
        """Encodes rows of one matrix."""
        from hubconv_core.kernels.guessed_importance import guessed_importance

        columns = rows.shape[1]
        if self.importance:
            return self._fitted(rows, self.importance.of_matrix(expert, columns), dtype)
        if self.searches:
            # A guess trades error in most columns for error in a few. It is softened until that costs little.
            guess = guessed_importance(rows)
            for _ in range(_GUESSES):
                piece = self._fitted(rows, guess, dtype)
                if piece.noise <= piece.usual_noise * _MOST_ERROR**2:
                    return piece
                guess = np.sqrt(guess)
        return self._fitted(rows, np.ones(columns, np.float32), dtype)

    def _fitted(self, rows: Floats, importance: Floats, dtype: str) -> _Piece:
        from hubconv_core.kernels.mlx_affine import Precision, encode
        from hubconv_core.kernels.tiles import wrapped_around

        codes = np.empty(rows.size * self.bits // 16, np.uint16)
        scales = np.empty(rows.size // self.group_size, np.float32)
        biases = np.empty_like(scales)
        shares = np.maximum(shares_in_groups(importance, self.group_size), _LEAST_IMPORTANCE)
        sums = encode(
            rows.reshape(-1).view(np.uint32),
            wrapped_around(shares, self.group_size),
            self.bits,
            np.array(_STRETCHES[self.bits] if self.searches else [], np.float32).reshape(-1, 2),
            Precision(*_PRECISIONS[dtype]),
            codes,
            scales,
            biases,
        )
        stored = codes.view(np.uint8), stored_exactly(scales, dtype), stored_exactly(biases, dtype)
        return _Piece(stored, *sums)


def _scale_dtype(weight: Spec) -> str:
    """Gives the weight's own dtype, since MLX computes in that of the scales."""
    return weight.dtype if weight.dtype in ("BF16", "F16") else "F32"
