"""MLX's affine codes, and the search for each group's scale and bias.

Sixteen groups make a tile. It is transposed, so that each lane works on one group. A group's scale and bias
are its grid. No product is fused with a sum, so that CPUs with and without FMA write the same bytes.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hubconv_core.dtypes import Floats
from hubconv_core.kernels.lanes import (
    WIDTH,
    binade,
    fill,
    get,
    greater,
    if_less,
    lesser,
    magnitude,
    nearest,
    put,
    truncated,
)
from hubconv_core.kernels.scalars import Elements, inlined, kernel
from hubconv_core.kernels.tiles import extremes, transpose, widen


class Precision(NamedTuple):
    """The numbers that the type of the scales and biases holds."""

    # The distance between neighbours: as a share of the power of two below them, and at the least.
    relative_step: np.float32
    least_step: np.float32
    largest: np.float32


@inlined
def _step(value: Any, precision: Precision) -> Any:
    return greater(binade(value) * precision.relative_step, precision.least_step)


@inlined
def _stored(value: Any, precision: Precision) -> Any:
    step = _step(value, precision)
    return nearest(value / step) * step


@inlined
def _stored_upward(value: Any, precision: Precision) -> Any:
    stored = _stored(value, precision)
    return if_less(stored, value, stored + _step(value, precision), stored)


@inlined
def _code(place: Any, top: int) -> Any:
    return nearest(lesser(greater(place, 0), top))


@inlined
def _centre(tile: Floats, sign: Any, weights: Floats, centred: Floats) -> Any:
    """Writes sign * value less its weighted mean. Gives the sum of weights, that mean, and the spread."""
    count = mass = spread = fill(0)
    for offset in range(0, tile.size, WIDTH):
        count += get(weights, offset)
        mass += get(weights, offset) * get(tile, offset)
    mean = mass / count
    for offset in range(0, tile.size, WIDTH):
        value = (get(tile, offset) - mean) * sign
        put(centred, offset, value)
        spread += get(weights, offset) * value * value
    return count, mean * sign, spread


@inlined
def _refitted(centred: Floats, weights: Floats, moments: Any, grid: Any, top: int, precision: Any) -> Any:
    """Rounds the values to a grid. Gives the stored grid that suits those codes best, and its error.

    That is a least-squares line. Its sums are of what the rounding left over, since sums of the codes
    themselves would cancel to nothing in float32.
    """
    count, mean, spread = moments
    inverse = 1 / grid[0]
    middle = (mean - grid[1]) * inverse
    rests = cross = squares = fill(0)
    for offset in range(0, centred.size, WIDTH):
        value = get(centred, offset)
        place = value * inverse + middle
        rest = place - _code(place, top)
        weighted = rest * get(weights, offset)
        rests += weighted
        cross += weighted * value
        squares += weighted * rest
    mean_rest = rests / count
    rest_spread = squares - rests * mean_rest
    covariance = inverse * spread - cross
    code_spread = inverse * (covariance - cross) + rest_spread

    ideal_scale = covariance / code_spread
    scale = _stored(ideal_scale, precision)
    ideal_bias = mean - scale * (middle - mean_rest)
    bias = _stored(ideal_bias, precision)
    error = (spread * rest_spread - cross * cross) / code_spread
    error += code_spread * (scale - ideal_scale) * (scale - ideal_scale)
    error += count * (bias - ideal_bias) * (bias - ideal_bias)
    return (scale, bias), error


@inlined
def _searched(
    centred: Floats,
    weights: Floats,
    moments: Any,
    bounds: Any,
    plain: Any,
    top: int,
    stretches: Floats,
    precision: Any,
) -> Any:
    """Tries the plain grid, one for each stretch, and the best of those once more."""
    low, high = bounds
    best = plain
    least = fill(np.inf)
    # `verify` relies on this limit to how far a grid's ends lie from the group's.
    reach = (high - low) * min(1 / 3, 3 / top)
    for attempt in range(len(stretches) + 2):
        grid = best
        if 0 < attempt <= len(stretches):
            below, above = stretches[attempt - 1, 0], stretches[attempt - 1, 1]
            scale = (high - low) / (top + below + above)
            grid = _stored(scale, precision), _stored(low + scale * below, precision)
        (scale, bias), error = _refitted(centred, weights, moments, grid, top, precision)
        # Equal codes fit no line. Their results are NaN, which loses every comparison.
        shift = greater(magnitude(bias - low), magnitude(bias + scale * top - high))
        error = if_less(shift, reach, error, np.inf)
        error = if_less(_extent(scale, bias, top), precision.largest, error, np.inf)
        best = if_less(error, least, scale, best[0]), if_less(error, least, bias, best[1])
        least = lesser(error, least)
    return best


@inlined
def _plain(low: Any, high: Any, top: int, precision: Precision) -> Any:
    """Gives the finest stored grid that reaches from `low` to `high`."""
    bias = 0 - _stored_upward(0 - low, precision)
    return greater(_stored_upward((high - bias) / top, precision), precision.least_step), bias


@inlined
def _extent(scale: Any, bias: Any, top: int) -> Any:
    """Gives the largest magnitude that comes up in decoding, which MLX may do in the scale's own type."""
    return greater(magnitude(scale * top), greater(magnitude(bias), magnitude(scale * top + bias)))


@inlined
def _usual_error(tile: Floats, sign: Any, low: Any, high: Any, top: int) -> Any:
    """Gives the squared error on `mx.quantize`'s grid, which holds zero and the value furthest from it."""
    scale = high / nearest(high * top / (high - low))
    inverse = sign / scale
    start = top - high / scale
    errors = fill(0)
    for offset in range(0, tile.size, WIDTH):
        place = get(tile, offset) * inverse + start
        rest = place - _code(place, top)
        errors += rest * rest
    return if_less(low, high, errors * scale * scale, 0)


@inlined
def _round(tile: Floats, scale: Any, bias: Any, bits: int, halves: Floats) -> Any:
    """Packs each lane's nearest codes, lowest bits first. Gives the sums of squared errors and values.

    It fills half a word at a time, since float32 counts exactly only to 24 bits.
    """
    inverse = 1 / scale
    errors = squares = pending = fill(0)
    pending_bits = 0
    filled = 0
    for offset in range(0, tile.size, WIDTH):
        value = get(tile, offset)
        code = _code((value - bias) * inverse, (1 << bits) - 1)
        error = code * scale - (value - bias)
        errors += error * error
        squares += value * value
        pending += code * (1 << pending_bits)
        pending_bits += bits
        if pending_bits >= 16:
            carried = truncated(pending / 65536)
            put(halves, filled, pending - carried * 65536)
            filled += WIDTH
            pending = carried
            pending_bits -= 16
    return errors, squares


@kernel
def encode(
    values: Elements,
    importance: Floats,
    bits: int,
    stretches: Floats,
    precision: Precision,
    out: NDArray[np.uint16],
    scales: Floats,
    biases: Floats,
) -> tuple[float, float, float]:
    """Encodes whole rows. Returns the sums of squared errors and values, and `mx.quantize`'s first sum.

    A stretch says how many steps a group's extremes lie beyond a grid to try. Without any there is no search,
    and the last sum is 0. `importance` is `wrapped_around`. The error is infinite if decoding would overflow.
    """
    group_size = values.size // scales.size
    halves_in_group = out.size // scales.size
    top = (1 << bits) - 1
    size = WIDTH * group_size
    groups = np.empty(size, np.float32)
    tile = np.empty(size, np.float32)
    weights = np.empty(size, np.float32)
    centred = np.empty(size, np.float32)
    halves = np.empty(size, np.float32)
    results = np.empty(size, np.float32)
    noise = signal = usual_noise = 0.0
    for start in range(0, values.size, size):
        # Lanes beyond the last group work on leftovers, and their results are ignored.
        widen(values[start : start + size], groups)
        transpose(groups, 0, tile)
        low, high = extremes(tile)
        sign = fill(1)
        if len(stretches):
            # The bias goes to the end nearer zero, where it is stored more finely.
            sign = if_less(high, 0 - low, -1, 1)
            low, high = lesser(low * sign, high * sign), greater(low * sign, high * sign)
        grid = _plain(low, high, top, precision)
        usual_errors = fill(0)
        if len(stretches):
            transpose(importance, start % (importance.size - size), weights)
            moments = _centre(tile, sign, weights, centred)
            grid = _searched(centred, weights, moments, (low, high), grid, top, stretches, precision)
            usual_errors = _usual_error(tile, sign, low, high, top)
        scale, bias = grid[0] * sign, grid[1] * sign
        errors, squares = _round(tile, scale, bias, bits, halves)
        errors = if_less(precision.largest, _extent(scale, bias, top), np.inf, errors)
        for number, lanes in enumerate((scale, bias, errors, squares, usual_errors)):
            put(results, number * WIDTH, lanes)
        first = start // group_size
        for lane in range(min(WIDTH, scales.size - first)):
            scales[first + lane] = results[lane]
            biases[first + lane] = results[WIDTH + lane]
            noise += results[2 * WIDTH + lane]
            signal += results[3 * WIDTH + lane]
            usual_noise += results[4 * WIDTH + lane]
            packed = out[(first + lane) * halves_in_group :]
            for half in range(halves_in_group):
                packed[np.uint64(half)] = np.int32(halves[np.uint64(half * WIDTH + lane)])
    return noise, signal, usual_noise
