"""One entry to the GGUF kernels, with each K type's search settings."""

import numpy as np

from hubconv_core.dtypes import BITS, Bytes, Floats, gguf_block
from hubconv_core.kernels import gguf_classic, gguf_k, gguf_weighted

# Chosen greedily from a grid, by error on real and Gaussian weights. The first fits a constant block exactly.
_CANDIDATES = {
    "Q2_K": [(0, 0), (0.6, 0.4), (0.2, 0.6), (0.6, 0), (-0.2, 0.4), (0.4, 0.4)],
    "Q4_K": [
        (0, 0),
        (-0.2, 0.4),
        (0.4, 0),
        (0.2, -0.8),
        (0.2, 0.4),
        (0.6, -0.2),
        (-0.8, -0.2),
        (-0.2, -0.8),
        (0.4, 0.2),
        (-0.8, -0.8),
    ],
    "Q5_K": [
        (0, 0),
        (0.2, -0.8),
        (-0.2, 0.2),
        (0.4, -0.2),
        (-0.8, -0.8),
        (-0.8, 0),
        (0, -0.8),
        (0.2, 0),
        (0, 0.4),
        (-0.8, -0.4),
    ],
}
_STRETCHES = {
    **{dtype: np.array(pairs, np.float32) for dtype, pairs in _CANDIDATES.items()},
    "Q3_K": np.array([0, -0.6, 0.6], np.float32),
    "Q6_K": np.array([0, *np.linspace(-3.5, 0.7, 13)], np.float32),
}
_CLASSIC_STRETCHES = np.array([0, *np.linspace(-2, 1.2, 21)], np.float32)
_REFINEMENTS = 2
_LEAST_IMPORTANCE = 1e-9


def quantize(values: Floats, dtype: str, importance: Floats | None = None) -> tuple[Bytes, float, float]:
    """Whole blocks of flat values. Returns their bytes, and the sums of squared errors and of squared values.

    `importance` weights each column's error in the fit. The values must then start at a row's start.
    """
    out, bits = np.empty(values.size * BITS[dtype] // 8, np.uint8), int(dtype[1])
    if dtype == "Q8_0":
        return out, *gguf_classic.q8_0(values, out)
    weights = None
    if importance is not None:
        if not importance.size or importance.size % gguf_block(dtype)[0]:
            raise ValueError("An importance needs a weight for each column.")
        # A sub-block whose weights are all zero would have no fit at all.
        importance = np.maximum(importance / (importance.max() or 1), _LEAST_IMPORTANCE, dtype=np.float32)
        weights = np.empty(2 * gguf_k.BLOCK, np.float32)
    if dtype not in _STRETCHES:
        has_floor = dtype.endswith("1")
        if importance is not None:
            return out, *gguf_weighted.searched(
                values, importance, out, bits, has_floor, _CLASSIC_STRETCHES, _STRETCHES[f"Q{bits}_K"]
            )
        return out, *(gguf_classic.with_minimum if has_floor else gguf_classic.symmetric)(values, out, bits)
    if dtype in ("Q3_K", "Q6_K"):
        return out, *gguf_k.symmetric(values, importance, weights, out, bits, _STRETCHES[dtype])
    if dtype == "Q2_K":
        return out, *gguf_k.q2_k(values, importance, weights, out, _STRETCHES[dtype], _REFINEMENTS)
    return out, *gguf_k.with_floors(values, importance, weights, out, bits, _STRETCHES[dtype], _REFINEMENTS)
