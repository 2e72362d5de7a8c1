"""NVFP4 and MXFP8. Each kernel returns the sums of squared errors and of squared values."""

from typing import Any

import numpy as np

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.kernels.lanes import (
    WIDTH,
    biased_exponent,
    binade,
    fill,
    get,
    greater,
    if_less,
    largest,
    lesser,
    magnitude,
    multiply_add,
    put,
    total,
)
from hubconv_core.kernels.scalars import Elements, as_bits, as_float, f32, inlined, kernel, u32
from hubconv_core.kernels.tiles import pack_nibbles, transpose, widen

# The search tries this many E4M3 scales below and above the one that maps a block's peak to 6.
_BELOW = 2
_ABOVE = 6
_SMALLEST_SCALE = 2.0**-9
_LARGEST_SCALE = 448.0


@inlined
def rounded(size: Any, smallest_normal: float, steps: int) -> Any:
    """Rounds to a float with that many steps in a binade.

    The sum's last bit is one step, so ties go to even.
    """
    bias = greater(binade(size), smallest_normal) * (2.0**23 / steps)
    return size + bias - bias


@inlined
def _e2m1(size: Any) -> Any:
    return rounded(lesser(size, 6), 1.0, 2)


@inlined
def e4m3_step(size: Any) -> Any:
    return greater(binade(size), 2.0**-6) * 0.125


@inlined
def e4m3_code(size: Any) -> Any:
    step = e4m3_step(size)
    return size / step + (biased_exponent(step) - 118) * 8


@inlined
def _searched(sizes: Floats, weights: Any, scale: Any, overall: Any) -> Any:
    """Gives each block the nearby scale with the least error.

    `sizes` has one block in each lane. `weights` is a tile of their importances, or None.
    """
    for _ in range(_BELOW):
        scale = greater(scale - e4m3_step(scale * 0.97), _SMALLEST_SCALE)
    best = scale
    least = fill(np.inf)
    for _ in range(_BELOW + 1 + _ABOVE):
        inverse = 1 / (scale * overall)
        errors = fill(0)
        for offset in range(0, sizes.size, WIDTH):
            exact = get(sizes, offset) * inverse
            error = exact - _e2m1(exact)
            if weights is None:
                errors = multiply_add(error, error, errors)
            else:
                errors = errors + error * error * get(weights, offset)
        errors = errors * scale * scale
        best = if_less(errors, least, scale, best)
        least = lesser(errors, least)
        scale = lesser(scale + e4m3_step(scale), _LARGEST_SCALE)
    return best


@kernel
def nvfp4(
    values: Elements,
    importance: Floats,
    overall: Any,
    block: int,
    searches: bool,
    high_first: bool,
    out: Bytes,
    scales: Bytes,
) -> tuple[float, float]:
    """Encodes NVFP4.

    Without the search, the steps and their rounding are Model-Optimizer's. `block` is a multiple of 16.
    `importance` is empty, or has a row's columns and then one tile more.
    """
    tile = np.zeros(WIDTH * block, np.float32)
    sizes = np.empty(WIDTH * block, np.float32)
    weights = np.empty(WIDTH * block, np.float32)
    codes = np.empty(WIDTH * block, np.uint8)
    units = np.empty(WIDTH, np.float32)
    scale_codes = np.empty(WIDTH, np.uint8)
    noise = 0.0
    signal = 0.0
    for start in range(0, values.size, tile.size):
        count = min(tile.size, values.size - start)
        widen(values[start : start + count], tile)
        transpose(tile, 0, sizes)
        peaks = fill(0)
        for offset in range(0, sizes.size, WIDTH):
            put(sizes, offset, magnitude(get(sizes, offset)))
            peaks = greater(get(sizes, offset), peaks)
        scale = peaks / (f32(6) * overall)
        scale = rounded(
            lesser(greater(if_less(0, scale, scale, 1), _SMALLEST_SCALE), _LARGEST_SCALE), 2.0**-6, 8
        )
        if searches and importance.size:
            transpose(importance, start % (importance.size - tile.size), weights)
            scale = _searched(sizes, weights, scale, overall)
        elif searches:
            scale = _searched(sizes, None, scale, overall)
        put(scale_codes, 0, e4m3_code(scale))
        put(units, 0, scale * overall)
        errors = squares = fill(0)
        for lane in range(count // block):
            scales[np.uint64(start // block + lane)] = scale_codes[lane]
            for offset in range(lane * block, (lane + 1) * block, WIDTH):
                value = get(tile, offset)
                level = _e2m1(magnitude(value) / units[lane])
                code = lesser(lesser(level * 2, level + 2), multiply_add(level, 0.5, 4))
                put(codes, offset, if_less(value, 0, code + 8, code))
                error = magnitude(value) - level * units[lane]
                errors = multiply_add(error, error, errors)
                squares = multiply_add(value, value, squares)
        noise += total(errors)
        signal += total(squares)
        pack_nibbles(codes, high_first, out[start // 2 : (start + count) // 2])
    return noise, signal


@kernel
def mxfp8(values: Elements, out: Bytes, scales: Bytes) -> tuple[float, float]:
    """Encodes MXFP8. Each scale is the least power of two that keeps its block of 32 within 448."""
    tile = np.empty(2048, np.float32)
    noise = 0.0
    signal = 0.0
    for start in range(0, values.size, tile.size):
        count = min(tile.size, values.size - start)
        widen(values[start : start + count], tile)
        exponents = scales[start // 32 :]
        for block in range(count // 32):
            peak = largest(
                greater(magnitude(get(tile, 32 * block)), magnitude(get(tile, 32 * block + WIDTH)))
            )
            exponents[block] = min(max((as_bits(peak / f32(448)) + 0x7FFFFF) >> 23, 1), 253)
        errors = squares = fill(0)
        for offset in range(0, count, WIDTH):
            exponent = exponents[np.uint64(offset >> 5)]
            value = get(tile, offset)
            level = rounded(lesser(magnitude(value) * as_float(u32((254 - exponent) << 23)), 448), 2.0**-6, 8)
            code = e4m3_code(level)
            put(out, start + offset, if_less(value, 0, code + 128, code))
            error = magnitude(value) - level * as_float(u32(exponent << 23))
            errors = multiply_add(error, error, errors)
            squares = multiply_add(value, value, squares)
        noise += total(errors)
        signal += total(squares)
    return noise, signal
