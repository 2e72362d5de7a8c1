"""One entry to the GGUF kernels, with each type's kernel and search settings."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hubconv_core.dtypes import Bytes, Floats, gguf_block, size_of
from hubconv_core.kernels import gguf_classic, gguf_grids, gguf_iq4, gguf_k, gguf_mxfp4, gguf_weighted

# The sums of squared errors and of squared values.
Sums = tuple[float, float]
# It takes the values, each column's importance if there is one, and the bytes to fill.
Kernel = Callable[[Floats, Floats | None, Bytes], Sums]


def _stretches(candidates: Sequence[float] | Sequence[tuple[float, float]]) -> Floats:
    return np.array(candidates, np.float32)


# How far each search stretches a block's range, or for a type with a floor each end of it. They were chosen
# greedily from a grid, by error on real and Gaussian weights. The first fits a constant block exactly.
_Q2_K = _stretches([(0, 0), (0.6, 0.4), (0.2, 0.6), (0.6, 0), (-0.2, 0.4), (0.4, 0.4)])
_Q3_K = _stretches([0, -0.6, 0.6])
_Q4_K = _stretches(
    [
        *((0, 0), (-0.2, 0.4), (0.4, 0), (0.2, -0.8), (0.2, 0.4)),
        *((0.6, -0.2), (-0.8, -0.2), (-0.2, -0.8), (0.4, 0.2), (-0.8, -0.8)),
    ]
)
_Q5_K = _stretches(
    [
        *((0, 0), (0.2, -0.8), (-0.2, 0.2), (0.4, -0.2), (-0.8, -0.8)),
        *((-0.8, 0), (0, -0.8), (0.2, 0), (0, 0.4), (-0.8, -0.4)),
    ]
)
_Q6_K = _stretches([0, *np.linspace(-3.5, 0.7, 13)])
_CLASSIC = _stretches([0, *np.linspace(-2, 1.2, 21)])
_REFINEMENTS = 2
_LEAST_IMPORTANCE = 1e-9


def quantize(values: Floats, dtype: str, importance: Floats | None = None) -> tuple[Bytes, float, float]:
    """Quantizes whole blocks. Returns their bytes, and the sums of squared errors and of squared values.

    `importance` weights each column's error in the fit. The values must then start at a row's start.
    """
    if importance is not None:
        if not importance.size or importance.size % gguf_block(dtype)[0]:
            raise ValueError("An importance needs a weight for each column.")
        # A sub-block whose weights are all zero would have no fit at all.
        importance = np.maximum(importance / (importance.max() or 1), _LEAST_IMPORTANCE, dtype=np.float32)
    out = np.empty(size_of(dtype, values.size), np.uint8)
    return out, *KERNELS[dtype](values, importance, out)


def _q8_0(values: Floats, _importance: Floats | None, out: Bytes) -> Sums:
    return gguf_classic.q8_0(values, out)


def _classic(
    values: Floats, importance: Floats | None, out: Bytes, *, bits: int, has_floor: bool, pairs: Floats
) -> Sums:
    if importance is not None:
        return gguf_weighted.searched(values, importance, out, bits, has_floor, _CLASSIC, pairs)
    if has_floor:
        return gguf_classic.with_minimum(values, out, bits)
    return gguf_classic.symmetric(values, out, bits)


def _symmetric_k(
    values: Floats, importance: Floats | None, out: Bytes, *, bits: int, stretches: Floats
) -> Sums:
    return gguf_k.symmetric(values, importance, _room_for_weights(importance), out, bits, stretches)


def _k_with_floors(
    values: Floats, importance: Floats | None, out: Bytes, *, bits: int, pairs: Floats
) -> Sums:
    return gguf_k.with_floors(
        values, importance, _room_for_weights(importance), out, bits, pairs, _REFINEMENTS
    )


def _q2_k(values: Floats, importance: Floats | None, out: Bytes) -> Sums:
    return gguf_k.q2_k(values, importance, _room_for_weights(importance), out, _Q2_K, _REFINEMENTS)


def _room_for_weights(importance: Floats | None) -> Floats | None:
    return None if importance is None else np.empty(2 * gguf_k.BLOCK, np.float32)


KERNELS: dict[str, Kernel] = {
    "Q8_0": _q8_0,
    "Q5_1": partial(_classic, bits=5, has_floor=True, pairs=_Q5_K),
    "Q5_0": partial(_classic, bits=5, has_floor=False, pairs=_Q5_K),
    "Q4_1": partial(_classic, bits=4, has_floor=True, pairs=_Q4_K),
    "Q4_0": partial(_classic, bits=4, has_floor=False, pairs=_Q4_K),
    "Q6_K": partial(_symmetric_k, bits=6, stretches=_Q6_K),
    "Q5_K": partial(_k_with_floors, bits=5, pairs=_Q5_K),
    "Q4_K": partial(_k_with_floors, bits=4, pairs=_Q4_K),
    "Q3_K": partial(_symmetric_k, bits=3, stretches=_Q3_K),
    "Q2_K": _q2_k,
    "IQ4_NL": gguf_iq4.iq4_nl,
    "IQ4_XS": gguf_iq4.iq4_xs,
    "IQ3_S": gguf_grids.IQ3_S,
    "IQ3_XXS": gguf_grids.IQ3_XXS,
    "IQ2_S": gguf_grids.IQ2_S,
    "IQ2_XS": gguf_grids.IQ2_XS,
    "IQ2_XXS": gguf_grids.IQ2_XXS,
    "MXFP4": gguf_mxfp4.mxfp4,
}
