"""How far a stored value may be from its source."""

import math

import numpy as np
from numpy.typing import NDArray

from hubconv_core.dtypes import Floats, gguf_block
from hubconv_core.tensor import Reader, Tensor
from hubconv_core.transforms.scaled import Scaled

# Half a step, relative to the value; half the smallest step; the value that larger ones are clamped to.
_ROUNDING = {
    "F8_E4M3": (2.0**-4, 2.0**-10, 448.0),
    "F8_E5M2": (2.0**-3, 2.0**-17, 57344.0),
    "I8": (0.0, 0.501, math.inf),
    "F4": (0.25, 0.251, 6.0),
    "F16": (2.0**-11, 2.0**-25, math.inf),
    "BF16": (2.0**-8, 2.0**-134, math.inf),
    "F32": (2.0**-24, 0.0, math.inf),
}
# The most that a value in a GGUF block may be off, as a share of the block's largest magnitude.
_BLOCK_TOLERANCE = {"Q8_0": 0.005, "Q5_1": 0.035, "Q5_0": 0.065, "Q4_1": 0.07, "Q4_0": 0.13}
_BLOCK_TOLERANCE |= {"Q6_K": 0.06, "Q5_K": 0.1, "Q4_K": 0.18, "Q3_K": 0.45, "Q2_K": 0.7}
LOSSY_TYPES = (_ROUNDING.keys() - {"I8", "F4"}) | _BLOCK_TOLERANCE.keys()
# A searched NVFP4 scale may clamp its block's peak, and so may one that rounds to a subnormal.
_MOST_CLAMPED = 2


def is_rounding_of(
    tensor: Tensor, expected: Floats, elements: range, output: Reader, *, is_weighted: bool
) -> bool:
    if tensor.dtype in _BLOCK_TOLERANCE:
        is_near = _is_near_overall if is_weighted else _is_near_in_blocks
        return is_near(tensor.values(output, elements), expected, tensor.dtype)
    with np.errstate(all="ignore"):
        if isinstance(scaled := tensor.computed, Scaled):
            dtype, exact = scaled.codes.dtype, scaled.unrounded_codes(output, elements, expected)
            # Scaled values are not clamped, so a scale that is too small shows.
            in_range = np.abs(exact) <= _ROUNDING[dtype][2] * (_MOST_CLAMPED if dtype == "F4" else 1.001)
            return bool(
                in_range.all() and _is_close(scaled.codes.values(output, elements), exact, dtype).all()
            )
        found = tensor.values(output, elements)
        close = _is_close(found, expected, tensor.dtype)
        return bool(close.all() or (close | (found == expected) | np.isnan(found) & np.isnan(expected)).all())


def _is_close(found: Floats, expected: Floats, dtype: str) -> NDArray[np.bool_]:
    relative, floor, largest = _ROUNDING[dtype]
    expected = np.clip(expected, -largest, largest)
    return np.asarray(np.abs(found - expected) <= np.maximum(np.abs(expected) * (relative * 1.0001), floor))


def _is_near_in_blocks(found: Floats, expected: Floats, dtype: str) -> bool:
    blocks = expected.reshape(-1, gguf_block(dtype)[0])
    # A scale below fp16's smallest step is lost, with all that it multiplies.
    lost = 2.0**-24 * (4096 if "K" in dtype else 128)
    allowed = np.abs(blocks).max(axis=1, keepdims=True) * _BLOCK_TOLERANCE[dtype] + lost
    with np.errstate(all="ignore"):
        return bool((np.abs(found.reshape(blocks.shape) - blocks) <= allowed).all())


def _is_near_overall(found: Floats, expected: Floats, dtype: str) -> bool:
    """An importance matrix lets single values go, for the sake of those that matter."""
    allowed = min(2 * _BLOCK_TOLERANCE[dtype], 0.9) * np.linalg.norm(expected) + 2.0**-18 * math.sqrt(
        expected.size
    )
    return bool(np.linalg.norm(found - expected) <= allowed)
