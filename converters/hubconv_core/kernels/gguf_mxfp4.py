"""GGUF's MXFP4: 32 four-bit floats (E2M1), after one byte for the power of two that scales them.

A block's peak is scaled to lie from 4 to 8, or to half of that if the error is then less. The first is exact
for values that were MXFP4 already, since doubling a level below 4 gives another level.
"""

import math
from typing import Any

import numpy as np

from hubconv_core.dtypes import Bytes, Floats, to_float32
from hubconv_core.kernels.lanes import (
    binade,
    fill,
    get,
    greater,
    if_less,
    largest,
    lesser,
    magnitude,
    multiply_add,
    nearest,
    put,
    total,
)
from hubconv_core.kernels.scalars import as_bits, f32, inlined, kernel
from hubconv_core.tables.schemes import MXFP4

_BLOCK = 32
_BLOCK_BYTES = 17
# All exponents of this many blocks are chosen first, so that the CPU can work on several blocks at once.
_RUN = 64
# Added to a size, this many times its binade leaves it one bit of mantissa.
_ROUNDER = f32(2**22)
# Above this exponent, float32 cannot hold the largest level.
_LARGEST_EXPONENT = 252
_SCALES = np.ldexp(1.0, np.arange(255) - 127).astype(np.float32)
_INVERSES = _SCALES[::-1].copy()


def mxfp4(values: Floats, importance: Floats | None, out: Bytes) -> tuple[float, float]:
    """Returns the sums of squared errors and of squared values."""
    noise, signal = _encode(values, importance, out)
    if math.isfinite(noise + signal) or not np.isfinite(values).all():
        return noise, signal
    # The type holds values whose squares float32 does not.
    exact = values.astype(np.float64)
    return float(np.square(to_float32(out, MXFP4.dtype) - exact).sum()), float(np.square(exact).sum())


@inlined
def _gain_of_doubling(size: Any) -> Any:
    """Gives how much less the squared error is under twice the scale, which has an 8 and no 0.5 or 1.5."""
    small = lesser(size, 2)
    return greater(size * 4 - 28, 0) - greater(magnitude(small - nearest(small)) - 0.25, 0)


@inlined
def _exponent(values: Floats, importance: Any, start: int, peak: Any) -> int:
    exponent = max(int(as_bits(peak) >> 23) - 2, 0)
    inverse = _INVERSES[exponent]
    if not peak * inverse > 7 or exponent >= _LARGEST_EXPONENT:
        return exponent
    gain = fill(0)
    for half in (0, 16):
        gains = _gain_of_doubling(magnitude(get(values, start + half)) * inverse)
        if importance is not None:
            gains = gains * get(importance, start % importance.size + half)
        gain = gain + gains
    return exponent + int(total(gain) > 0)


@inlined
def _rounded(value: Any, exponent: Any) -> Any:
    """Gives the codes and the errors. The levels are 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    size = lesser(magnitude(value) * _INVERSES[exponent], 6)
    power = greater(binade(size), 1)
    level = multiply_add(power, -_ROUNDER, multiply_add(power, _ROUNDER, size))
    code = lesser(lesser(level * 2, level + 2), multiply_add(level, 0.5, 4))
    return if_less(value, 0, code + 8, code), multiply_add(level, -_SCALES[exponent], magnitude(value))


@kernel
def _encode(values: Floats, importance: Any, out: Bytes) -> tuple[float, float]:
    peaks = np.empty(_RUN, np.float32)
    noise = 0.0
    signal = 0.0
    for run in range(0, values.size // _BLOCK, _RUN):
        blocks = range(run, min(run + _RUN, values.size // _BLOCK))
        errors = squares = fill(0)
        for block in blocks:
            first = get(values, block * _BLOCK)
            second = get(values, block * _BLOCK + 16)
            peaks[np.uint64(block - run)] = largest(greater(magnitude(first), magnitude(second)))
            squares = squares + multiply_add(first, first, second * second)
        for block in blocks:
            peak = peaks[np.uint64(block - run)]
            out[np.uint64(block * _BLOCK_BYTES)] = _exponent(values, importance, block * _BLOCK, peak)
        for block in blocks:
            exponent = out[np.uint64(block * _BLOCK_BYTES)]
            low, low_error = _rounded(get(values, block * _BLOCK), exponent)
            high, high_error = _rounded(get(values, block * _BLOCK + 16), exponent)
            put(out, block * _BLOCK_BYTES + 1, multiply_add(high, 16, low))
            errors = errors + multiply_add(low_error, low_error, high_error * high_error)
        noise += total(errors)
        signal += total(squares)
    return noise, signal
