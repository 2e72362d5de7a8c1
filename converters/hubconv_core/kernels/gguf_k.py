"""GGUF's K types: blocks of 256, whose sub-blocks have small integer scales under one fp16 scale.

The layouts are those that `gguf.quants` decodes. Each kernel returns the sums of squared errors and of
squared values. `importance` has a weight for each column and `weights` is room for a tile of them, or both
are None.
"""

from typing import Any

import numpy as np

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.kernels.gguf_fit import fit_scale, fit_scale_and_floor, ratio, round_tile
from hubconv_core.kernels.lanes import (
    WIDTH,
    fill,
    get,
    greater,
    largest,
    lesser,
    nearest,
    put,
    smallest,
    total,
)
from hubconv_core.kernels.scalars import f32, inlined, kernel, put_fp16

BLOCK = 256


@inlined
def transpose(block: Floats, length: int, tile: Floats, first_lane: int) -> None:
    for lane in range(BLOCK // length):
        for index in range(length):
            tile[np.uint64(index * WIDTH + first_lane + lane)] = block[np.uint64(lane * length + index)]


@inlined
def in_order(codes: Bytes, length: int, first_lane: int, ordered: Bytes) -> None:
    for lane in range(BLOCK // length):
        for index in range(length):
            ordered[np.uint64(lane * length + index)] = codes[np.uint64(index * WIDTH + first_lane + lane)]


@inlined
def _pack(codes: Bytes, shift: int, bits: int, stride: int, out: Bytes) -> None:
    """Takes `bits` bits of each code from `shift` up. Codes `stride` apart share a byte, the first lowest."""
    per_byte = 8 // bits
    mask = (1 << bits) - 1
    for group in range(BLOCK // (per_byte * stride)):
        for index in range(stride):
            byte = np.uint8(0)
            for slot in range(per_byte):
                code = codes[np.uint64((group * per_byte + slot) * stride + index)]
                byte = np.uint8(byte | np.uint8((code >> shift & mask) << slot * bits))
            out[np.uint64(group * stride + index)] = byte


@inlined
def _load_weights(importance: Any, start: int, length: int, weights: Any, first_lane: int) -> None:
    if importance is not None:
        transpose(importance[start % importance.size :], length, weights, first_lane)


@kernel
def symmetric(
    values: Floats, importance: Any, weights: Any, out: Bytes, bits: int, stretches: Floats
) -> tuple[float, float]:
    """Encodes Q3_K or Q6_K: 16 sub-blocks of 16, with signed scales."""
    size, half, steps = (110, 4, 32) if bits == 3 else (210, 32, 128)
    tile = np.empty(BLOCK, np.float32)
    codes = np.empty(BLOCK, np.uint8)
    ordered = np.empty(BLOCK, np.uint8)
    scales = np.empty(WIDTH, np.uint8)
    noise = 0.0
    signal = 0.0
    for number in range(values.size // BLOCK):
        block = out[number * size : (number + 1) * size]
        transpose(values[number * BLOCK :], 16, tile, 0)
        _load_weights(importance, number * BLOCK, 16, weights, 0)
        fitted = fit_scale(tile, weights, half, stretches)
        top = largest(fitted)
        bottom = smallest(fitted)
        unit = put_fp16(block, size - 2, (top if top > -bottom else bottom) / f32(-steps))
        multiples = nearest(lesser(greater(ratio(fitted, fill(unit)), -steps), steps - 1))
        errors, squares = round_tile(tile, multiples * unit, fill(0), -half, half - 1, codes)
        noise += total(errors)
        signal += total(squares)
        in_order(codes, 16, 0, ordered)
        if bits == 3:
            _pack(ordered, 2, 1, 32, block)
            _pack(ordered, 0, 2, 32, block[32:])
            put(scales, 0, multiples + 32)
            for index in range(8):
                block[96 + index] = scales[index] & 15 | (scales[index + 8] & 15) << 4
            for index in range(4):
                tops = scales[index] >> 4 | scales[index + 4] >> 4 << 2
                block[104 + index] = tops | scales[index + 8] >> 4 << 4 | scales[index + 12] >> 4 << 6
        else:
            _pack(ordered, 0, 4, 64, block)
            _pack(ordered, 4, 2, 32, block[128:])
            put(block, 192, multiples)
    return noise, signal


@kernel
def q2_k(
    values: Floats, importance: Any, weights: Any, out: Bytes, stretches: Floats, refinements: int
) -> tuple[float, float]:
    """Encodes Q2_K: 16 sub-blocks of 16, with 4-bit scales and floors."""
    tile = np.empty(BLOCK, np.float32)
    codes = np.empty(BLOCK, np.uint8)
    ordered = np.empty(BLOCK, np.uint8)
    noise = 0.0
    signal = 0.0
    for number in range(values.size // BLOCK):
        block = out[number * 84 : (number + 1) * 84]
        transpose(values[number * BLOCK :], 16, tile, 0)
        _load_weights(importance, number * BLOCK, 16, weights, 0)
        scale, floor = fit_scale_and_floor(tile, weights, 3, stretches, refinements)
        scale_unit = fill(put_fp16(block, 80, largest(scale) / f32(15)))
        floor_unit = fill(put_fp16(block, 82, largest(0 - floor) / f32(15)))
        scales, floors = _multiples(scale, floor, scale_unit, floor_unit, 3, 15)
        errors, squares = round_tile(tile, scales * scale_unit, 0 - floors * floor_unit, 0, 3, codes)
        noise += total(errors)
        signal += total(squares)
        put(block, 0, floors * 16 + scales)
        in_order(codes, 16, 0, ordered)
        _pack(ordered, 0, 2, 32, block[16:])
    return noise, signal


@inlined
def _multiples(scale: Any, floor: Any, scale_unit: Any, floor_unit: Any, top: int, most: int) -> Any:
    scales = nearest(lesser(greater(ratio(scale, scale_unit), 0), most))
    # The floor makes up for the scale's rounding, so that the middle code stays where it was.
    moved = floor + (scale - scales * scale_unit) * (0.5 * top)
    return scales, nearest(lesser(greater(ratio(0 - moved, floor_unit), 0), most))


@kernel
def with_floors(
    values: Floats, importance: Any, weights: Any, out: Bytes, bits: int, stretches: Floats, refinements: int
) -> tuple[float, float]:
    """Encodes Q4_K or Q5_K: 8 sub-blocks of 32, with 6-bit scales and floors. Two blocks fill the lanes."""
    size = 16 + 32 * bits
    top = (1 << bits) - 1
    count = values.size // BLOCK
    tile = np.empty(2 * BLOCK, np.float32)
    codes = np.empty(2 * BLOCK, np.uint8)
    ordered = np.empty(BLOCK, np.uint8)
    # Scales, then floors.
    fitted = np.empty(32, np.float32)
    units = np.empty(32, np.float32)
    multiples = np.empty(32, np.uint8)
    noise = 0.0
    signal = 0.0
    for first in range(0, count, 2):
        # An odd block at the end goes in both halves.
        pair = (first, min(first + 1, count - 1))
        transpose(values[pair[0] * BLOCK :], 32, tile, 0)
        transpose(values[pair[1] * BLOCK :], 32, tile, 8)
        _load_weights(importance, pair[0] * BLOCK, 32, weights, 0)
        _load_weights(importance, pair[1] * BLOCK, 32, weights, 8)
        scale, floor = fit_scale_and_floor(tile, weights, top, stretches, refinements)
        put(fitted, 0, scale)
        put(fitted, WIDTH, 0 - floor)
        for quarter in range(4):
            peak = f32(0)
            for lane in range(8 * quarter, 8 * quarter + 8):
                peak = max(peak, fitted[lane])
            unit = put_fp16(out, pair[quarter % 2] * size + quarter // 2 * 2, peak / f32(63))
            for lane in range(8 * quarter, 8 * quarter + 8):
                units[lane] = unit
        scales, floors = _multiples(scale, floor, get(units, 0), get(units, WIDTH), top, 63)
        errors, squares = round_tile(
            tile, scales * get(units, 0), 0 - floors * get(units, WIDTH), 0, top, codes
        )
        share = 1.0 if pair[0] != pair[1] else 0.5
        noise += share * total(errors)
        signal += share * total(squares)
        put(multiples, 0, scales)
        put(multiples, WIDTH, floors)
        for side in range(2):
            block = out[pair[side] * size : (pair[side] + 1) * size]
            _put_six_bit_scales(multiples[8 * side :], multiples[WIDTH + 8 * side :], block[4:])
            in_order(codes, 32, 8 * side, ordered)
            _pack(ordered, 0, 4, 32, block[size - 128 :])
            if bits == 5:
                _pack(ordered, 4, 1, 32, block[16:])
    return noise, signal


@inlined
def _put_six_bit_scales(scales: Bytes, floors: Bytes, out: Bytes) -> None:
    for index in range(4):
        out[index] = scales[index] | scales[index + 4] >> 4 << 6
        out[index + 4] = floors[index] | floors[index + 4] >> 4 << 6
        out[index + 8] = scales[index + 4] & 15 | (floors[index + 4] & 15) << 4
