"""INT8 codes, and ConvRot's rotation."""

from typing import Any

import numpy as np

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.kernels.lanes import WIDTH, get, hadamard, put
from hubconv_core.kernels.scalars import (
    TILE,
    Elements,
    add,
    add_square,
    as_bits,
    as_float,
    f32,
    inlined,
    kernel,
    load,
    u32,
)

# Adding it rounds to nearest even, and leaves the result in the low byte.
_ROUNDER = f32(1.5 * 2**23)


@inlined
def _encode_tile(values: Elements, scale: Any, codes: Bytes, offset: Any) -> Any:
    noise = f32(0)
    signal = f32(0)
    for index in range(values.size):
        exact = as_float(load(values[index])) / scale
        shifted = exact + _ROUNDER
        codes[index] = np.uint8(add(as_bits(shifted), offset))
        noise = add_square(noise, exact - (shifted - _ROUNDER))
        signal = add_square(signal, exact)
    return noise, signal


@kernel
def encode(values: Elements, scales: Floats, codes: Bytes, offset: int) -> tuple[float, float]:
    """Rounds each row to its scale, and returns the sums of squared errors and of squared values.

    No value may exceed 127 times its row's scale.
    """
    noise = 0.0
    signal = 0.0
    for row in range(values.shape[0]):
        scale = scales[row]
        for start in range(0, values.shape[1], TILE):
            tile = slice(start, start + TILE)
            errors, squares = _encode_tile(values[row, tile], scale, codes[row, tile], u32(offset))
            noise += float(errors) * scale * scale
            signal += float(squares) * scale * scale
    return noise, signal


@inlined
def _mix_four(group: Floats, start: int, stride: int) -> None:
    first = get(group, start)
    second = get(group, start + stride)
    third = get(group, start + 2 * stride)
    fourth = get(group, start + 3 * stride)
    put(group, start, first + second + (third - fourth))
    put(group, start + stride, first + second - (third - fourth))
    put(group, start + 2 * stride, third + fourth + (first - second))
    put(group, start + 3 * stride, third + fourth - (first - second))


@kernel
def rotated(rows: Elements) -> Floats:
    """Multiplies each 256 columns by the regular Hadamard matrix, in four rounds of its 4 by 4 factor."""
    values = rows.reshape(-1, 256)
    result = np.empty(rows.shape, np.float32)
    groups = result.reshape(-1, 256)
    for number in range(len(values)):
        source = values[number]
        group = groups[number]
        for index in range(256):
            group[index] = as_float(load(source[index])) * f32(1 / 16)
        for start in range(0, 256, WIDTH):
            put(group, start, hadamard(get(group, start)))
        for part in range(4):
            _mix_four(group, 64 * part, WIDTH)
        for part in range(4):
            _mix_four(group, WIDTH * part, 64)
    return result
