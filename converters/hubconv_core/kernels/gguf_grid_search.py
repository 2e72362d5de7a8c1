"""The search of the IQ2 and IQ3 types, for 16 blocks at once: one in each lane.

In these types, the sizes of 4 or 8 neighbours are one point of a fixed grid, and their signs are stored
apart. A sub-block's scale is an odd multiple, from 1 to 31, of its block's unit.

Under each scale that is tried, every point of the grid is compared, so the best one is found for any weights.
That is cheap because a point's error is that of its head (the first half) plus that of its tail. There are
at most 81 of each, and their errors are tabulated first.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.kernels.gguf_fit import ratio
from hubconv_core.kernels.gguf_tiles import RUN, TILE, aligned_floats, load_tile, stored_as_fp16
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

# The points are listed in rows of this many that share a head.
ROW_POINTS = 4
_MOST_HALVES = 81
# The signs of this many values share a byte.
SIGNS = 8
_STEPS = 16
# The next three were tuned by error on real and Gaussian weights. Trying all steps would gain under 1%.
_TRIES = 3
# The unit leaves room for a scale of this many times the block's largest guess.
_HEADROOM = 1.12
# How strongly the choice of steps to try is drawn to the guess.
_PULL = 0.5


class Grid(NamedTuple):
    # The sizes that a value can have, under a unit and a multiple of 1.
    levels: Floats
    # [points, 4 or 8], in the same measure.
    points: Floats
    # For each row, where its head and then each of its tails start in their tables of errors.
    rows: NDArray[np.uint32]
    # For each row, the numbers of its points.
    numbers: NDArray[np.uint16]
    sub_block: int
    # Whether each eighth sign is implied, so that an even number of every eight must be negative.
    has_parity: bool


class Search(NamedTuple):
    # The first guess of a sub-block's largest level is these shares of its largest and its mean size.
    peak_share: float
    mean_share: float
    emphasis: float


class Found(NamedTuple):
    """Each array is [tiles, items of a block, 16]."""

    # fp16.
    units: NDArray[np.int16]
    # A sub-block's multiple is 2 * step + 1.
    steps: Bytes
    points: NDArray[np.uint16]
    signs: Bytes


@inlined
def _split_signs(tile: Floats, weights: Floats, has_parity: bool, signs: Floats, sizes: Floats) -> None:
    """Fills `signs` with 1 or -1, and `sizes` with the values over them.

    Where parity needs it, the cheapest of eight gets the wrong sign, and so a negative size.
    """
    for start in range(0, TILE, SIGNS * WIDTH):
        parity = fill(1)
        mean = fill(0)
        for offset in range(start, start + SIGNS * WIDTH, WIDTH):
            parity = if_less(get(tile, offset), 0, 0 - parity, parity)
            mean = multiply_add(magnitude(get(tile, offset)), 1 / SIGNS, mean)
        cheapest = fill(start)
        least = fill(np.inf)
        for offset in range(start, start + SIGNS * WIDTH, WIDTH):
            size = magnitude(get(tile, offset))
            cost = get(weights, offset) * size * (size + mean)
            cheapest = if_less(cost, least, offset, cheapest)
            least = lesser(cost, least)
        flip = parity if has_parity else fill(1)
        for offset in range(start, start + SIGNS * WIDTH, WIDTH):
            sign = if_less(get(tile, offset), 0, -1, 1) * if_less(magnitude(cheapest - offset), 1, flip, 1)
            put(signs, offset, sign)
            put(sizes, offset, get(tile, offset) * sign)


@inlined
def _guess(sizes: Floats, weights: Floats, start: int, length: int, search: Search) -> Any:
    """Guesses the best size for a sub-block's largest level."""
    peak = mass = count = fill(0)
    for offset in range(start, start + length * WIDTH, WIDTH):
        peak = greater(get(sizes, offset), peak)
        mass = multiply_add(magnitude(get(sizes, offset)), get(weights, offset), mass)
        count = count + get(weights, offset)
    return peak * search.peak_share + ratio(mass, count) * search.mean_share


@inlined
def _tabulate(sizes: Floats, weights: Floats, start: int, scale: Any, grid: Grid, table: Floats) -> None:
    """Fills the table with the error of every choice of levels for half a point.

    An entry's number has the levels as its digits, the first value's lowest.
    """
    put(table, 0, fill(0))
    filled = WIDTH
    for offset in range(start, start + grid.points.shape[1] // 2 * WIDTH, WIDTH):
        # Level 0 comes last, since it overwrites the entries that the others extend.
        for level in range(grid.levels.size - 1, -1, -1):
            error = scale * grid.levels[np.uint64(level)] - get(sizes, offset)
            cost = error * error * get(weights, offset)
            for entry in range(0, filled, WIDTH):
                put(table, level * filled + entry, get(table, entry) + cost)
        filled *= grid.levels.size


@inlined
def _best_row(
    sizes: Floats, weights: Floats, start: int, scale: Any, grid: Grid, heads: Floats, tails: Floats
) -> Any:
    """Gives the least error of any point for the sizes from `start` on, and the row that has that point."""
    _tabulate(sizes, weights, start, scale, grid, heads)
    _tabulate(sizes, weights, start + grid.points.shape[1] // 2 * WIDTH, scale, grid, tails)
    rows = grid.rows
    least = fill(np.inf)
    best = counter = fill(0)
    for row in range(len(rows)):
        first = lesser(get(tails, rows[row, 1]), get(tails, rows[row, 2]))
        second = lesser(get(tails, rows[row, 3]), get(tails, rows[row, 4]))
        cost = lesser(first, second) + get(heads, rows[row, 0])
        best = if_less(cost, least, counter, best)
        least = lesser(cost, least)
        counter = counter + 1
    return least, best


@inlined
def _estimate_errors(
    sizes: Floats, weights: Floats, start: int, unit: Any, guess: Any, grid: Grid, errors: Floats
) -> None:
    """Estimates a sub-block's error under each step, as if every value could have its nearest level.

    The grid allows that only for the weightiest values. For the rest, straying from the guess costs more.
    """
    stop = start + grid.sub_block * WIDTH
    count = squares = fill(0)
    for offset in range(start, stop, WIDTH):
        count = count + get(weights, offset)
        squares = multiply_add(get(weights, offset), get(weights, offset), squares)
    rest = (count - ratio(squares, count)) * _PULL
    for step in range(_STEPS):
        scale = unit * (2 * step + 1)
        # The levels are evenly spaced, but for a few percent at the top.
        gap = scale * (grid.levels[1] - grid.levels[0])
        inverse = ratio(fill(1), gap)
        error = (scale - guess) * (scale - guess) * rest
        for offset in range(start, stop, WIDTH):
            above = get(sizes, offset) - scale * grid.levels[0]
            miss = above - gap * nearest(lesser(greater(above * inverse, 0), grid.levels.size - 1))
            error = error + miss * miss * get(weights, offset)
        put(errors, step * WIDTH, error)


@inlined
def _take_likeliest(estimates: Floats) -> Any:
    """Gives the step with the least estimated error, and strikes it from the list."""
    best = fill(0)
    least = fill(np.inf)
    for step in range(_STEPS):
        best = if_less(get(estimates, step * WIDTH), least, step, best)
        least = lesser(get(estimates, step * WIDTH), least)
    for step in range(_STEPS):
        put(estimates, step * WIDTH, if_less(magnitude(best - step), 1, np.inf, get(estimates, step * WIDTH)))
    return best


@inlined
def _best_step(
    sizes: Floats,
    weights: Floats,
    start: int,
    unit: Any,
    estimates: Floats,
    grid: Grid,
    heads: Floats,
    tails: Floats,
) -> Any:
    """Searches the grid under the likeliest few steps."""
    best = fill(0)
    least = fill(np.inf)
    for _ in range(_TRIES):
        step = _take_likeliest(estimates)
        scale = unit * multiply_add(step, 2, 1)
        cost = fill(0)
        for offset in range(start, start + grid.sub_block * WIDTH, grid.points.shape[1] * WIDTH):
            cost = cost + _best_row(sizes, weights, offset, scale, grid, heads, tails)[0]
        best = if_less(cost, least, step, best)
        least = lesser(cost, least)
    return best


@inlined
def _take_points(
    rows: Floats, tails: Floats, grid: Grid, numbers: NDArray[np.uint16], start: int, decoded: Floats
) -> None:
    """Finds the best point in each lane's row. It stores its number, and its sizes in `decoded`."""
    for lane in range(WIDTH):
        row = np.uint32(rows[lane])
        best = 0
        least = np.float32(np.inf)
        for place in range(ROW_POINTS):
            cost = tails[np.uint64(grid.rows[row, 1 + place] + lane)]
            best = place if cost < least else best
            least = min(cost, least)
        number = grid.numbers[row, best]
        numbers[lane] = number
        for index in range(grid.points.shape[1]):
            decoded[np.uint64(start + index * WIDTH + lane)] = grid.points[number, index]


@inlined
def _fitted_unit(sizes: Floats, weights: Floats, decoded: Floats) -> Any:
    cross = squares = fill(0)
    for offset in range(0, TILE, WIDTH):
        counted = get(decoded, offset) * get(weights, offset)
        cross = multiply_add(counted, get(sizes, offset), cross)
        squares = multiply_add(counted, get(decoded, offset), squares)
    return ratio(cross, squares)


@inlined
def _put_signs(signs: Floats, out: Bytes) -> None:
    for group in range(RUN // SIGNS):
        byte = fill(0)
        for bit in range(SIGNS):
            byte = if_less(get(signs, (group * SIGNS + bit) * WIDTH), 0, byte + (1 << bit), byte)
        put(out, group * WIDTH, byte)


@kernel
def search_grid(
    values: Floats, importance: Floats, grid: Grid, search: Search, found: Found
) -> tuple[float, float]:
    """Fills `found`, and returns the sums of squared errors and of squared values."""
    tile = aligned_floats(TILE)
    weights = aligned_floats(TILE)
    signs = aligned_floats(TILE)
    sizes = aligned_floats(TILE)
    decoded = aligned_floats(TILE)
    heads = aligned_floats(_MOST_HALVES * WIDTH)
    tails = aligned_floats(_MOST_HALVES * WIDTH)
    guesses = aligned_floats(RUN // grid.sub_block * WIDTH)
    estimates = aligned_floats(_STEPS * WIDTH)
    room = aligned_floats(WIDTH)
    span = grid.sub_block * WIDTH
    point_span = grid.points.shape[1] * WIDTH
    noise = 0.0
    signal = 0.0
    for number in range(values.size // TILE):
        load_tile(values, importance, number, search.emphasis, tile, weights)
        _split_signs(tile, weights, grid.has_parity, signs, sizes)
        _put_signs(signs, found.signs[number])
        unit = fill(0)
        for part in range(TILE // span):
            guess = _guess(sizes, weights, part * span, grid.sub_block, search) / grid.levels[-1]
            put(guesses, part * WIDTH, guess)
            unit = greater(guess * (_HEADROOM / (2 * _STEPS - 1)), unit)
        for part in range(TILE // span):
            guess = get(guesses, part * WIDTH)
            _estimate_errors(sizes, weights, part * span, unit, guess, grid, estimates)
            step = _best_step(sizes, weights, part * span, unit, estimates, grid, heads, tails)
            put(found.steps[number], part * WIDTH, step)
            multiple = multiply_add(step, 2, 1)
            for start in range(part * span, (part + 1) * span, point_span):
                put(room, 0, _best_row(sizes, weights, start, unit * multiple, grid, heads, tails)[1])
                _take_points(room, tails, grid, found.points[number, start // point_span], start, decoded)
            for offset in range(part * span, (part + 1) * span, WIDTH):
                put(decoded, offset, get(decoded, offset) * multiple)
        unit = stored_as_fp16(_fitted_unit(sizes, weights, decoded), found.units[number, 0], room)
        errors = squares = fill(0)
        for offset in range(0, TILE, WIDTH):
            error = get(decoded, offset) * unit - get(sizes, offset)
            errors = multiply_add(error, error, errors)
            squares = multiply_add(get(sizes, offset), get(sizes, offset), squares)
        noise += total(errors)
        signal += total(squares)
    return noise, signal
