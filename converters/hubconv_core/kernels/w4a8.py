"""W4A8's codes and group scales.

Sixteen groups of sixteen values make a tile. It is transposed, so that each lane searches for one group.
"""

from typing import Any

import numpy as np

from hubconv_core.dtypes import Bytes, Floats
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
from hubconv_core.kernels.microscaled import e4m3_code, e4m3_step, rounded
from hubconv_core.kernels.scalars import f32, inlined, kernel

_TILE = WIDTH * WIDTH
# The search tries the E4M3 scale nearest to a group's peak, one below it and three above. On Gaussian
# weights, three more would lower the error by a thousandth of itself.
_CANDIDATES = 5
_SMALLEST_SCALE = 2.0**-9


@inlined
def _level(magnitudes: Floats, index: int, scale: Any) -> Any:
    return lesser(nearest(scale * magnitudes[index]), 127)


@inlined
def _levels(magnitudes: Floats, scale: Any) -> Any:
    """Gives the eight int8 magnitudes that each group's codes expand to."""
    return (
        _level(magnitudes, 0, scale),
        _level(magnitudes, 1, scale),
        _level(magnitudes, 2, scale),
        _level(magnitudes, 3, scale),
        _level(magnitudes, 4, scale),
        _level(magnitudes, 5, scale),
        _level(magnitudes, 6, scale),
        _level(magnitudes, 7, scale),
    )


@inlined
def _from_pair(size: Any, low: Any, high: Any) -> Any:
    """Gives the distance to the nearer of two levels. Folding at their middle is cheaper than choosing."""
    return magnitude(magnitude(size - (low + high) * 0.5) - (high - low) * 0.5)


@inlined
def _distance(size: Any, levels: Any) -> Any:
    lower = lesser(_from_pair(size, levels[0], levels[1]), _from_pair(size, levels[2], levels[3]))
    upper = lesser(_from_pair(size, levels[4], levels[5]), _from_pair(size, levels[6], levels[7]))
    return lesser(lower, upper)


@inlined
def _searched(sizes: Floats, peaks: Any, magnitudes: Floats) -> Any:
    """Gives each group the nearby scale with the least error, and the sum of its squared errors."""
    scale = rounded(greater(peaks, _SMALLEST_SCALE), 2.0**-6, 8)
    scale = scale - e4m3_step(scale * 0.97)
    best = scale
    least = fill(np.inf)
    for _ in range(_CANDIDATES):
        levels = _levels(magnitudes, scale)
        errors = fill(0)
        for offset in range(0, _TILE, WIDTH):
            error = _distance(get(sizes, offset), levels)
            errors = multiply_add(error, error, errors)
        best = if_less(errors, least, scale, best)
        least = lesser(errors, least)
        scale = scale + e4m3_step(scale)
    return best, least


@inlined
def _code(value: Any, levels: Any) -> Any:
    """Gives the place in the codebook, which has the negative levels and then the positive ones."""
    twice = magnitude(value) * 2
    rank = fill(0)
    for index in range(7):
        rank += if_less(levels[index] + levels[index + 1], twice, 1, 0)
    return if_less(value, 0, 7 - rank, 8 + rank)


@inlined
def _transpose(source: Floats, target: Floats) -> None:
    for column in range(WIDTH):
        for lane in range(WIDTH):
            target[np.uint64(column * WIDTH + lane)] = source[np.uint64(lane * WIDTH + column)]


@kernel
def encode(
    rows: Floats, row_scales: Floats, magnitudes: Floats, out: Bytes, scales: Bytes
) -> tuple[float, float]:
    """Encodes rotated rows of whole tiles, and returns the sums of squared errors and of squared values."""
    values = rows.reshape(-1)
    tile = np.empty(_TILE, np.float32)
    sizes = np.empty(_TILE, np.float32)
    pairs = np.empty(_TILE // 2, np.uint8)
    noise = 0.0
    signal = 0.0
    for start in range(0, values.size, _TILE):
        unit = row_scales[start // rows.shape[1]]
        inverse = f32(1) / unit
        _transpose(values[start : start + _TILE], tile)
        peaks = squares = fill(0)
        for offset in range(0, _TILE, WIDTH):
            value = get(tile, offset) * inverse
            put(tile, offset, value)
            put(sizes, offset, magnitude(value))
            peaks = greater(magnitude(value), peaks)
            squares = multiply_add(value, value, squares)
        scale, errors = _searched(sizes, lesser(peaks, 127), magnitudes)
        put(scales, start // WIDTH, e4m3_code(scale))
        levels = _levels(magnitudes, scale)
        for offset in range(0, _TILE, 2 * WIDTH):
            even = _code(get(tile, offset), levels)
            odd = _code(get(tile, offset + WIDTH), levels)
            put(pairs, offset // 2, multiply_add(odd, 16, even))
        packed = out[start // 2 :]
        for lane in range(WIDTH):
            for pair in range(WIDTH // 2):
                packed[np.uint64(lane * (WIDTH // 2) + pair)] = pairs[np.uint64(pair * WIDTH + lane)]
        noise += float(total(errors)) * unit * unit
        signal += float(total(squares)) * unit * unit
    return noise, signal
