"""The scale search of the K types, for 16 sub-blocks at once: one in each lane.

A tile holds them transposed, so `get(tile, 16 * i)` is value i of every sub-block. `weights` is a tile of
importances or None; Numba compiles each case on its own.
"""

from typing import Any

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.kernels.lanes import WIDTH, fill, get, greater, if_less, lesser, multiply_add, nearest, put
from hubconv_core.kernels.scalars import inlined
from hubconv_core.kernels.tiles import extremes

# A candidate must win by more than rounding, or constant blocks would lose their exact scale.
_MARGIN = 1.000002


@inlined
def ratio(top: Any, bottom: Any) -> Any:
    """Divides, and gives 0 where `bottom` is 0."""
    return if_less(0, greater(bottom, 0 - bottom), top / bottom, 0)


@inlined
def _weighted(value: Any, weights: Any, offset: int) -> Any:
    if weights is None:
        return value
    return value * get(weights, offset)


@inlined
def fit_scale(tile: Floats, weights: Any, half: int, stretches: Floats) -> Any:
    """Finds the scale for which values ≈ scale * code, with codes from -half to half - 1.

    Each candidate maps the extreme value to `stretch` steps past the lowest code, then takes the
    least-squares scale for the codes that this gives.
    """
    low, high = extremes(tile)
    unit = ratio(fill(-1), if_less(0 - low, high, high, low))
    best_scale = best_gain = fill(0)
    for stretch in stretches:
        inverse = unit * (half + stretch)
        cross = fill(0)
        squares = fill(0)
        for offset in range(0, tile.size, WIDTH):
            value = get(tile, offset)
            code = nearest(lesser(greater(value * inverse, -half), half - 1))
            counted = _weighted(code, weights, offset)
            cross = multiply_add(counted, value, cross)
            squares = multiply_add(counted, code, squares)
        scale = ratio(cross, squares)
        best_scale = if_less(best_gain * _MARGIN, scale * cross, scale, best_scale)
        best_gain = greater(scale * cross, best_gain)
    return best_scale


@inlined
def fit_scale_and_floor(tile: Floats, weights: Any, top: int, stretches: Floats, refinements: int) -> Any:
    """Finds a scale and a floor ≤ 0 for which values ≈ scale * code + floor, with codes from 0 to top.

    A candidate says how many steps the lowest and the highest value lie beyond the codes. Refinements then
    round again with the best fit so far.
    """
    low, high = extremes(tile)
    low = lesser(low, 0)
    count = fill(0)
    mass = fill(0)
    for offset in range(0, tile.size, WIDTH):
        count = count + _weighted(fill(1), weights, offset)
        mass = mass + _weighted(get(tile, offset), weights, offset)
    unit = ratio(fill(1), high - low)
    best_scale = (high - low) / top
    best_floor = low
    best_gain = fill(0)
    for candidate in range(len(stretches) + refinements):
        if candidate < len(stretches):
            inverse = unit * (top + stretches[candidate, 0] + stretches[candidate, 1])
            shift = 0 - low * inverse - stretches[candidate, 0]
        else:
            inverse = ratio(fill(1), best_scale)
            shift = 0 - best_floor * inverse
        codes = cross = squares = fill(0)
        for offset in range(0, tile.size, WIDTH):
            value = get(tile, offset)
            code = nearest(lesser(greater(multiply_add(value, inverse, shift), 0), top))
            counted = _weighted(code, weights, offset)
            codes = codes + counted
            cross = multiply_add(counted, value, cross)
            squares = multiply_add(counted, code, squares)
        spread = count * squares - codes * codes
        scale = ratio(count * cross - mass * codes, spread)
        floor = ratio(mass - scale * codes, count)
        scale = if_less(0, floor, ratio(cross, squares), scale)
        floor = lesser(floor, 0)
        # Equal codes fix no line, and the plain range is exact for them.
        gain = if_less(count * squares * 1e-6, spread, scale * cross + floor * mass, 0)
        best_scale = if_less(best_gain, gain, scale, best_scale)
        best_floor = if_less(best_gain, gain, floor, best_floor)
        best_gain = greater(gain, best_gain)
    return best_scale, best_floor


@inlined
def round_tile(tile: Floats, scale: Any, floor: Any, lowest: int, highest: int, codes: Bytes) -> Any:
    """Writes each code less `lowest`, laid out like the tile. Returns squared errors and values."""
    inverse = ratio(fill(1), scale)
    errors = fill(0)
    squares = fill(0)
    for offset in range(0, tile.size, WIDTH):
        value = get(tile, offset)
        code = nearest(lesser(greater((value - floor) * inverse, lowest), highest))
        put(codes, offset, code - lowest)
        error = multiply_add(code, scale, floor - value)
        errors = multiply_add(error, error, errors)
        squares = multiply_add(value, value, squares)
    return errors, squares
