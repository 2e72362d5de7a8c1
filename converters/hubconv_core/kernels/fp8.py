"""FP8 encoders. They give the bytes of torch's cast after a clamp, and measure the error as they go."""

from typing import Any

import numpy as np

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.kernels.scalars import (
    INFINITY,
    MAGNITUDE,
    TILE,
    Elements,
    add,
    add_square,
    as_bits,
    as_float,
    f32,
    f64,
    inlined,
    kernel,
    load,
    shift_right,
    u32,
)

# A tensor's peak divided by its own scale can land one float32 step too high. That is no clamping.
_SCALE_ROUNDING = 1.000001
_BLOCK = 128


@inlined
def _rounded(size: Any, bits: Any, mantissa_bits: int) -> Any:
    """Rounds a magnitude that is in range. Gives its code, with the sign of `bits`, and its error."""
    dropped = u32((23 - mantissa_bits) & 31)
    smallest_normal = u32((129 - (1 << (6 - mantissa_bits))) << 23)
    # Only the low byte of the sum below counts, so this subtracts the smallest normal's exponent.
    rebase = u32((1 << 31) - (smallest_normal >> dropped))
    # Adding a power of two whose last bit is one FP8 step rounds to nearest even, subnormals too,
    # and leaves the number of steps in the low byte.
    binade = max(u32(as_bits(size) & INFINITY), smallest_normal)
    bias = as_float(add(binade, u32(dropped << u32(23))))
    total = size + bias
    code = add(add(as_bits(total), rebase), shift_right(binade, dropped))
    return np.uint8(add(code, u32(u32(bits >> u32(24)) & u32(0x80)))), size - (total - bias)


@inlined
def _encode_tile(values: Elements, codes: Bytes, scale: Any, mantissa_bits: int, largest: Any) -> Any:
    noise = f32(0)
    signal = f32(0)
    top = u32(0)
    for index in range(values.size):
        bits = load(values[index])
        # Multiplying by the reciprocal would round differently from torch.
        exact = as_bits(as_float(u32(bits & MAGNITUDE)) / scale)
        top = max(top, exact)
        clamped = as_float(min(exact, as_bits(largest)))
        codes[index], error = _rounded(clamped, bits, mantissa_bits)
        noise = add_square(noise, error)
        signal = add_square(signal, clamped)
    return noise, signal, top


@inlined
def _measure_clamping(values: Elements, scale: Any, largest: float) -> tuple[float, float, int]:
    noise = 0.0
    signal = 0.0
    count = 0
    limit = largest if scale == 1 else largest * _SCALE_ROUNDING
    for index in range(values.size):
        exact = f64(as_float(u32(load(values[index]) & MAGNITUDE)) / scale)
        if not exact <= limit:
            noise += (exact - largest) ** 2
            signal += exact**2 - largest**2
            count += 1
    return noise, signal, count


@kernel
def encode(
    values: Elements, scales: Floats, codes: Bytes, mantissa_bits: int, largest: float
) -> tuple[float, float, int]:
    """Divides each row by its scale, and encodes it.

    Returns the sums of squared errors and of squared values, and how many values were clamped. The sums are
    finite only if all values are.
    """
    noise = 0.0
    signal = 0.0
    clamped = 0
    for row in range(values.shape[0]):
        scale = scales[row]
        for start in range(0, values.shape[1], TILE):
            tile = values[row, start : start + TILE]
            tile_codes = codes[row, start : start + TILE]
            tile_noise, tile_signal, top = _encode_tile(tile, tile_codes, scale, mantissa_bits, f32(largest))
            cut_noise = 0.0
            cut_signal = 0.0
            cut = 0
            if top > as_bits(f32(largest)):
                cut_noise, cut_signal, cut = _measure_clamping(tile, scale, largest)
            noise += (tile_noise + cut_noise) * scale * scale
            signal += (tile_signal + cut_signal) * scale * scale
            clamped += cut
    return noise, signal, clamped


@inlined
def _encode_run(values: Elements, codes: Bytes, scale: Any, mantissa_bits: int) -> Any:
    noise = f32(0)
    signal = f32(0)
    # A length that is known at compile time leaves the loop no remainder to handle.
    for index in range(_BLOCK):
        bits = load(values[index])
        exact = as_float(u32(bits & MAGNITUDE)) / scale
        codes[index], error = _rounded(exact, bits, mantissa_bits)
        noise = add_square(noise, error)
        signal = add_square(signal, exact)
    return noise, signal


@kernel
def encode_blocks(values: Elements, scales: Floats, codes: Bytes, mantissa_bits: int) -> tuple[float, float]:
    """Encodes each block of 128 x 128 under its scale, which must leave no finite value out of range.

    Returns the sums of squared errors and of squared values. They are finite only if all values are.
    """
    noise = 0.0
    signal = 0.0
    for row in range(values.shape[0]):
        for block in range(scales.shape[1]):
            scale = scales[row // _BLOCK, block]
            start = block * _BLOCK
            errors, squares = _encode_run(values[row, start:], codes[row, start:], scale, mantissa_bits)
            noise += f64(errors) * scale * scale
            signal += f64(squares) * scale * scale
    return noise, signal
