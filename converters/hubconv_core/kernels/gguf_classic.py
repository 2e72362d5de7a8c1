"""GGUF's types with blocks of 32. The bytes equal `gguf.quants.quantize`'s, so no step may be fused.

Each kernel returns the sums of squared errors and of squared values.
"""

from typing import Any

import numpy as np

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.kernels.lanes import (
    bits_where_less,
    fill,
    get,
    greater,
    if_less,
    largest,
    lesser,
    multiply_add,
    put,
    smallest,
    total,
    truncated,
)
from hubconv_core.kernels.scalars import f32, inlined, kernel, put_fp16

# Sums run in float32 over this many blocks, then in float64.
_RUN = 256


@inlined
def _inverse(scale: Any) -> Any:
    return f32(0) if scale == 0 else f32(1) / scale


@inlined
def _squares(sums: Any, first: Any, second: Any) -> Any:
    return multiply_add(first, first, multiply_add(second, second, sums))


@inlined
def _rounded_away_from_zero(values: Any) -> Any:
    values = lesser(greater(values, -127), 127)
    whole = truncated(values)
    return whole + truncated((values - whole) * 2)


@kernel
def q8_0(values: Floats, out: Bytes) -> tuple[float, float]:
    noise = 0.0
    signal = 0.0
    for run in range(0, values.size // 32, _RUN):
        errors = squares = fill(0)
        for block in range(run, min(run + _RUN, values.size // 32)):
            first = get(values, block * 32)
            second = get(values, block * 32 + 16)
            scale = abs(largest(greater(greater(first, second), 0 - lesser(first, second)))) / f32(127)
            stored = put_fp16(out, block * 34, scale)
            inverse = _inverse(scale)
            low = _rounded_away_from_zero(first * inverse)
            high = _rounded_away_from_zero(second * inverse)
            put(out, block * 34 + 2, low)
            put(out, block * 34 + 18, high)
            errors = _squares(errors, low * stored - first, high * stored - second)
            squares = _squares(squares, first, second)
        noise += total(errors)
        signal += total(squares)
    return noise, signal


@inlined
def put_codes(out: Bytes, offset: int, low: Any, high: Any, bits: int) -> None:
    """Packs one block's codes.

    Value i shares a byte with value i + 16. Fifth bits come first, as one 32-bit word.
    """
    if bits == 5:
        fifth = np.uint32(bits_where_less(15, low)) | np.uint32(bits_where_less(15, high)) << 16
        for byte in range(4):
            out[offset + byte] = np.uint8(fifth >> 8 * byte)
        low = if_less(15, low, low - 16, low)
        high = if_less(15, high, high - 16, high)
        offset = offset + 4
    put(out, offset, multiply_add(high, 16, low))


@inlined
def _first_extreme(values: Floats, start: int, magnitude: Any) -> Any:
    for index in range(start, start + 32):
        if abs(values[index]) == magnitude:
            return values[index]
    return magnitude


@kernel
def symmetric(values: Floats, out: Bytes, bits: int) -> tuple[float, float]:
    """Encodes Q4_0 or Q5_0. The value of largest magnitude maps to the most negative code."""
    noise = 0.0
    signal = 0.0
    half = f32(1 << bits - 1)
    size = 2 + 4 * bits
    middle = fill(half + f32(0.5))
    top_code = fill(2 * half - 1)
    to_scale = f32(-1) / half
    for run in range(0, values.size // 32, _RUN):
        errors = squares = fill(0)
        for block in range(run, min(run + _RUN, values.size // 32)):
            first = get(values, block * 32)
            second = get(values, block * 32 + 16)
            top = largest(greater(first, second))
            bottom = smallest(lesser(first, second))
            extreme = top if top > -bottom else bottom
            if top == -bottom:
                extreme = _first_extreme(values, block * 32, top)
            scale = extreme * to_scale
            stored = put_fp16(out, block * size, scale)
            inverse = _inverse(scale)
            low = truncated(lesser(greater(first * inverse + middle, 0), top_code))
            high = truncated(lesser(greater(second * inverse + middle, 0), top_code))
            put_codes(out, block * size + 2, low, high, bits)
            errors = _squares(errors, (low - half) * stored - first, (high - half) * stored - second)
            squares = _squares(squares, first, second)
        noise += total(errors)
        signal += total(squares)
    return noise, signal


@kernel
def with_minimum(values: Floats, out: Bytes, bits: int) -> tuple[float, float]:
    """Encodes Q4_1 or Q5_1, whose codes count up from the block's smallest value."""
    noise = 0.0
    signal = 0.0
    top_code = f32((1 << bits) - 1)
    size = 4 + 4 * bits
    for run in range(0, values.size // 32, _RUN):
        errors = squares = fill(0)
        for block in range(run, min(run + _RUN, values.size // 32)):
            first = get(values, block * 32)
            second = get(values, block * 32 + 16)
            bottom = smallest(lesser(first, second))
            scale = (largest(greater(first, second)) - bottom) / top_code
            stored = put_fp16(out, block * size, scale)
            inverse = _inverse(scale)
            floor = put_fp16(out, block * size + 2, bottom)
            low = truncated(lesser((first - bottom) * inverse + 0.5, top_code))
            high = truncated(lesser((second - bottom) * inverse + 0.5, top_code))
            put_codes(out, block * size + 4, low, high, bits)
            errors = _squares(
                errors, multiply_add(low, stored, floor - first), multiply_add(high, stored, floor - second)
            )
            squares = _squares(squares, first, second)
        noise += total(errors)
        signal += total(squares)
    return noise, signal
