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
from hubconv_core.kernels.scalars import Elements, as_bits, as_float, f32, inlined, kernel, load, u32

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
def _widen(values: Elements, tile: Floats) -> None:
    for index in range(values.size):
        tile[index] = as_float(load(values[index]))


@inlined
def _searched(sizes: Floats, scale: Any, overall: Any) -> Any:
    """Gives each block the nearby scale with the least error. `sizes` has one block in each lane."""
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
            errors = multiply_add(error, error, errors)
        errors = errors * scale * scale
        best = if_less(errors, least, scale, best)
        least = lesser(errors, least)
        scale = lesser(scale + e4m3_step(scale), _LARGEST_SCALE)
    return best


@inlined
def _transposed_sizes(tile: Floats, block: int, sizes: Floats) -> None:
    for start in range(0, block, WIDTH):
        source = tile[start:]
        target = sizes[start * WIDTH :]
        for lane in range(WIDTH):
            for index in range(WIDTH):
                target[np.uint64(index * WIDTH + lane)] = abs(source[np.uint64(lane * block + index)])


@kernel
def nvfp4(
    values: Elements, overall: Any, block: int, searches: bool, high_first: bool, out: Bytes, scales: Bytes
) -> tuple[float, float]:
    """Encodes NVFP4.

    Without the search, the steps and their rounding are Model-Optimizer's. `block` is a multiple of 16.
    """
    tile = np.zeros(WIDTH * block, np.float32)
    sizes = np.empty(WIDTH * block, np.float32)
    codes = np.empty(WIDTH * block, np.uint8)
    units = np.empty(WIDTH, np.float32)
    scale_codes = np.empty(WIDTH, np.uint8)
    even, odd = (16, 1) if high_first else (1, 16)
    noise = 0.0
    signal = 0.0
    for start in range(0, values.size, tile.size):
        count = min(tile.size, values.size - start)
        _widen(values[start : start + count], tile)
        _transposed_sizes(tile, block, sizes)
        peaks = fill(0)
        for offset in range(0, sizes.size, WIDTH):
            peaks = greater(get(sizes, offset), peaks)
        scale = peaks / (f32(6) * overall)
        scale = rounded(
            lesser(greater(if_less(0, scale, scale, 1), _SMALLEST_SCALE), _LARGEST_SCALE), 2.0**-6, 8
        )
        if searches:
            scale = _searched(sizes, scale, overall)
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
        pairs = codes.view(np.uint16)
        packed = out[start // 2 :]
        for index in range(count // 2):
            packed[index] = np.uint8((pairs[index] & 15) * even + (pairs[index] >> 8) * odd)
    return noise, signal


@kernel
def mxfp8(values: Elements, out: Bytes, scales: Bytes) -> tuple[float, float]:
    """Encodes MXFP8. Each scale is the least power of two that keeps its block of 32 within 448."""
    tile = np.empty(2048, np.float32)
    noise = 0.0
    signal = 0.0
    for start in range(0, values.size, tile.size):
        count = min(tile.size, values.size - start)
        _widen(values[start : start + count], tile)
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
