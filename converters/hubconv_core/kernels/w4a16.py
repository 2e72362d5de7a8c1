"""W4A16's codes and group scales.

Nothing here uses `multiply_add`: only some CPUs fuse it, and a last bit can decide between two scales.
"""

from typing import Any

import numpy as np

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.kernels.lanes import (
    WIDTH,
    binade,
    fill,
    get,
    greater,
    if_less,
    largest,
    lesser,
    magnitude,
    nearest,
    put,
    total,
)
from hubconv_core.kernels.scalars import Elements, f64, inlined, kernel
from hubconv_core.kernels.tiles import extremes, pack_nibbles, transpose, widen

_LOWEST = -8
_HIGHEST = 7
# compressed-tensors maps a group's largest magnitude to this.
_STOCK_PEAK = 7.5
# A group's base is the least scale that clamps nothing. Its scale stays between these shares of the base,
# and `verify` counts on that.
_LEAST_SHARE = 1 / 1.5
_MOST_SHARE = 1.25
# Below this stretch, every value rounds to a code by itself, so the search saves the time of clamping.
_LEAST_STRETCH_THAT_CLAMPS = 8.5 / 8
# Least squares shrinks every row a little, and that adds up over the layers where other errors cancel. So
# the part of a group's error that lies along its own values counts this many times more.
_SHRINKAGE_COST = 2.0


@inlined
def _level(steps: Any) -> Any:
    return nearest(lesser(greater(steps, _LOWEST), _HIGHEST))


@inlined
def _prepare(tile: Floats, base: Any, importance: Floats, first: int, favour: Any, weights: Floats) -> Any:
    """Divides the tile by its bases, fills `weights`, and gives the weighted sums of squares.

    `first` is the number of the tile's first group within its row.
    """
    inverse = 1 / base
    stride = importance.shape[1]
    energy = fill(0)
    for index in range(tile.size // WIDTH):
        value = get(tile, index * WIDTH) * inverse
        weight = get(importance, index * stride + first) * (magnitude(value) * favour + 1)
        put(tile, index * WIDTH, value)
        put(weights, index * WIDTH, weight)
        energy = energy + value * value * weight
    return energy


@inlined
def _sums_of_levels(tile: Floats, weights: Floats, stretch: Any, clamps: bool) -> Any:
    """Rounds the stretched values, and gives the weighted sums of level times value and of level squared."""
    cross = squares = fill(0)
    for offset in range(0, tile.size, WIDTH):
        value = get(tile, offset)
        level = _level(value * stretch) if clamps else nearest(value * stretch)
        counted = level * get(weights, offset)
        cross = cross + counted * value
        squares = squares + counted * level
    return cross, squares


@inlined
def _searched(tile: Floats, weights: Floats, energy: Any, stretches: Floats) -> Any:
    """Gives each group's best scale. Like the tile's values, it is a share of the group's base.

    Each candidate rounds the values times its stretch, and then takes the best scale for those codes.
    """
    cost_of_shortfall = _SHRINKAGE_COST / energy
    best = fill(1)
    least = fill(np.inf)
    for stretch in stretches:
        if stretch < _LEAST_STRETCH_THAT_CLAMPS:
            cross, squares = _sums_of_levels(tile, weights, stretch, False)
        else:
            cross, squares = _sums_of_levels(tile, weights, stretch, True)
        scale = (1 + _SHRINKAGE_COST) * cross / (squares + cost_of_shortfall * cross * cross)
        scale = lesser(greater(scale, _LEAST_SHARE), _MOST_SHARE)
        shortfall = energy - scale * cross
        # The first two terms are the weighted squared error. A group of zeros gives NaN, which never wins.
        cost = shortfall + scale * (scale * squares - cross) + cost_of_shortfall * shortfall * shortfall
        best = if_less(cost, least, scale, best)
        least = lesser(cost, least)
    return best


@inlined
def _as_stored(scale: Any, base: Any, precision: Any, least_scale: Any, most_scale: Any) -> Any:
    """Rounds scales to a float type, whose steps are `precision` times a power of two."""
    step = greater(binade(scale) * precision, least_scale)
    rounded = greater(nearest(scale / step), 1) * step
    return lesser(if_less(rounded, base * _LEAST_SHARE, rounded + step, rounded), most_scale)


@kernel
def encode(
    values: Elements,
    importance: Floats,
    favour: float,
    stretches: Floats,
    scale_type: tuple[float, float, float],
    out: Bytes,
    scales: Floats,
) -> tuple[float, float, float]:
    """Encodes whole rows. Returns the sums of squared errors and of squared values, and the peak.

    Without `stretches` there is no search. `importance` has a column for each group of a row, and 16 more.
    A value's error counts by its importance, and `favour` times more for each step of its own size.
    `scale_type` holds the last three arguments of `_as_stored`.
    """
    group_size = importance.shape[0]
    groups_in_row = importance.shape[1] - WIDTH
    groups = np.zeros(WIDTH * group_size, np.float32)
    tile = np.empty(WIDTH * group_size, np.float32)
    weights = np.empty(WIDTH * group_size, np.float32)
    codes = np.empty(WIDTH * group_size, np.uint8)
    chosen = np.empty(WIDTH, np.float32)
    precision, least_scale, most_scale = scale_type
    peaks = fill(0)
    noise = 0.0
    signal = 0.0
    for start in range(0, values.size, tile.size):
        count = min(tile.size, values.size - start)
        widen(values[start : start + count], groups)
        transpose(groups, 0, tile)
        low, high = extremes(tile)
        peak = greater(high, 0 - low)
        peaks = greater(peak, peaks)
        base = greater(greater(high / _HIGHEST, low / _LOWEST), least_scale)
        scale = peak / _STOCK_PEAK
        if stretches.size:
            energy = _prepare(tile, base, importance, start // group_size % groups_in_row, favour, weights)
            scale = base * _searched(tile, weights, energy, stretches)
        put(chosen, 0, _as_stored(scale, base, precision, least_scale, most_scale))
        for lane in range(count // group_size):
            unit = chosen[lane]
            scales[np.uint64(start // group_size + lane)] = unit
            errors = squares = fill(0)
            for offset in range(lane * group_size, (lane + 1) * group_size, WIDTH):
                steps = get(groups, offset) / unit
                level = _level(steps)
                put(codes, offset, level - _LOWEST)
                errors = errors + (steps - level) * (steps - level)
                squares = squares + steps * steps
            noise += f64(total(errors)) * unit * unit
            signal += f64(total(squares)) * unit * unit
        pack_nibbles(codes, False, out[start // 2 : (start + count) // 2])
    return noise, signal, f64(largest(peaks))
