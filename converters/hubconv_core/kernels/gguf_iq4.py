"""IQ4_NL and IQ4_XS: 32 values share a scale, and each takes one of 16 levels that lie closest near zero.

IQ4_NL stores each scale as fp16. IQ4_XS stores eight as 6-bit multiples of one fp16 unit.
"""

from typing import Any

import numpy as np
from gguf.quants import IQ4_NL
from numpy.typing import NDArray

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.kernels.gguf_fit import ratio
from hubconv_core.kernels.gguf_tiles import (
    RUN,
    TILE,
    aligned_floats,
    by_run,
    importance_for_tiles,
    in_whole_tiles,
    load_tile,
    packed,
    side_by_side,
    stored_as_fp16,
)
from hubconv_core.kernels.lanes import (
    WIDTH,
    fill,
    get,
    greater,
    if_less,
    lesser,
    magnitude,
    multiply_add,
    nearest,
    put,
    total,
)
from hubconv_core.kernels.scalars import inlined, kernel

_LEVELS = np.array(IQ4_NL.kvalues, np.float32)
_BOUNDARIES = (_LEVELS[:-1] + _LEVELS[1:]) / 2
_GROUP = 32
_GROUPS = RUN // _GROUP
# How much of a tile one group of every lane takes.
_SPAN = _GROUP * WIDTH
# Each candidate scale maps a group's extreme value to one of these. The levels run from -127 to 113.
_TARGETS = np.array([-127, 113, -104, -113, -120, -134, -143, 92, 100, 106, 120, 128], np.float32)
_EMPHASIS = 0.3


def iq4_nl(values: Floats, importance: Floats | None, out: Bytes) -> tuple[float, float]:
    codes, halves, _, sums = _searched(values, importance, has_unit=False)
    out[:] = side_by_side(halves.reshape(-1, 1), codes.reshape(-1, _GROUP // 2))[: out.size]
    return sums


def iq4_xs(values: Floats, importance: Floats | None, out: Bytes) -> tuple[float, float]:
    codes, halves, multiples, sums = _searched(values, importance, has_unit=True)
    out[:] = side_by_side(halves, packed(multiples >> 4, 2), packed(multiples & 15, 4), codes)[: out.size]
    return sums


def _searched(
    values: Floats, importance: Floats | None, *, has_unit: bool
) -> tuple[Bytes, NDArray[np.int16], Bytes, tuple[float, float]]:
    values = in_whole_tiles(values)
    tiles = values.size // TILE
    codes = np.empty((tiles, RUN // 2, WIDTH), np.uint8)
    halves = np.empty((tiles, 1 if has_unit else _GROUPS, WIDTH), np.int16)
    multiples = np.zeros((tiles, _GROUPS, WIDTH), np.uint8)
    sums = _search(
        values, importance_for_tiles(importance), _TARGETS, _EMPHASIS, has_unit, codes, halves, multiples
    )
    return by_run(codes), by_run(halves), by_run(multiples), sums


@inlined
def _nearest_level(exact: Any) -> Any:
    level = fill(_LEVELS[0])
    for code in range(1, 16):
        level = if_less(_BOUNDARIES[code - 1], exact, _LEVELS[code], level)
    return level


@inlined
def _nearest_code(exact: Any) -> Any:
    found = fill(0)
    for code in range(1, 16):
        found = if_less(_BOUNDARIES[code - 1], exact, code, found)
    return found


@inlined
def _products(tile: Floats, weights: Floats, start: int, inverse: Any) -> Any:
    """Rounds a group under a scale, and gives the weighted sums of level * value and of level²."""
    cross = squares = fill(0)
    for offset in range(start, start + _SPAN, WIDTH):
        value = get(tile, offset)
        level = _nearest_level(value * inverse)
        counted = level * get(weights, offset)
        cross = multiply_add(counted, value, cross)
        squares = multiply_add(counted, level, squares)
    return cross, squares


@inlined
def _more_extreme(first: Any, second: Any) -> Any:
    return if_less(magnitude(first), magnitude(second), second, first)


@inlined
def _fitted_scale(tile: Floats, weights: Floats, start: int, targets: Floats) -> Any:
    """Takes the least-squares scale for the levels that each target gives, and then refines the best."""
    extreme = fill(0)
    for offset in range(start, start + _SPAN, WIDTH):
        extreme = _more_extreme(extreme, get(tile, offset))
    best_scale = best_gain = fill(0)
    for candidate in range(targets.size + 1):
        if candidate < targets.size:
            inverse = ratio(fill(targets[candidate]), extreme)
        else:
            inverse = ratio(fill(1), best_scale)
        cross, squares = _products(tile, weights, start, inverse)
        scale = ratio(cross, squares)
        best_scale = if_less(best_gain, scale * cross, scale, best_scale)
        best_gain = greater(scale * cross, best_gain)
    return best_scale


@inlined
def _best_multiple(tile: Floats, weights: Floats, start: int, fitted: Any, unit: Any) -> Any:
    """Chooses between the two multiples of the unit on either side of the fitted scale."""
    below = nearest(ratio(fitted, unit) - 0.5)
    best = fill(0)
    least = fill(np.inf)
    for step in range(2):
        multiple = lesser(greater(below + step, -32), 31)
        scale = multiple * unit
        cross, squares = _products(tile, weights, start, ratio(fill(1), scale))
        # This is the error, less the part that no scale changes.
        cost = scale * (scale * squares - cross * 2)
        best = if_less(cost, least, multiple, best)
        least = lesser(cost, least)
    return best


@inlined
def _round_group(tile: Floats, start: int, scale: Any, codes: Bytes) -> Any:
    """Writes a group's codes, and returns its squared errors and values. Values i and i + 16 share a byte."""
    inverse = ratio(fill(1), scale)
    errors = squares = fill(0)
    for offset in range(0, _SPAN // 2, WIDTH):
        byte = fill(0)
        for nibble in range(2):
            value = get(tile, start + nibble * _SPAN // 2 + offset)
            byte = multiply_add(_nearest_code(value * inverse), 1 << 4 * nibble, byte)
            error = _nearest_level(value * inverse) * scale - value
            errors = multiply_add(error, error, errors)
            squares = multiply_add(value, value, squares)
        put(codes, start // 2 + offset, byte)
    return errors, squares


@kernel
def _search(
    values: Floats,
    importance: Floats,
    targets: Floats,
    emphasis: float,
    has_unit: bool,
    codes: Bytes,
    halves: NDArray[np.int16],
    multiples: Bytes,
) -> tuple[float, float]:
    """Returns the sums of squared errors and of squared values."""
    tile = aligned_floats(TILE)
    weights = aligned_floats(TILE)
    fitted = aligned_floats(_GROUPS * WIDTH)
    room = aligned_floats(WIDTH)
    noise = 0.0
    signal = 0.0
    for number in range(values.size // TILE):
        load_tile(values, importance, number, emphasis, tile, weights)
        unit = fill(0)
        for group in range(_GROUPS):
            put(fitted, group * WIDTH, _fitted_scale(tile, weights, group * _SPAN, targets))
            unit = _more_extreme(unit, get(fitted, group * WIDTH) / -32)
        if has_unit:
            unit = stored_as_fp16(unit, halves[number, 0], room)
        for group in range(_GROUPS):
            scale = get(fitted, group * WIDTH)
            if has_unit:
                multiple = _best_multiple(tile, weights, group * _SPAN, scale, unit)
                put(multiples[number], group * WIDTH, multiple + 32)
                scale = multiple * unit
            else:
                scale = stored_as_fp16(scale, halves[number, group], room)
            errors, squares = _round_group(tile, group * _SPAN, scale, codes[number])
            noise += total(errors)
            signal += total(squares)
    return noise, signal
