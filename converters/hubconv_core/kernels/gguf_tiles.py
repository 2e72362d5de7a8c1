"""What the IQ kernels share. They search 16 runs of 256 values at once, one run in each lane.

A kernel's results come out as [tiles, items of a run, 16], and `by_run` puts them in order.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.kernels.lanes import WIDTH, fill, get, magnitude, multiply_add, put
from hubconv_core.kernels.scalars import as_bits, as_float, inlined, load, to_fp16
from hubconv_core.kernels.tiles import transpose, wrapped_around

RUN = 256
TILE = RUN * WIDTH


def in_whole_tiles(values: Floats) -> Floats:
    """Pads the values with zeros, which are encoded without error."""
    missing = -values.size % TILE
    return np.pad(values, (0, missing)) if missing else values


def importance_for_tiles(importance: Floats | None) -> Floats:
    return wrapped_around(np.ones(RUN, np.float32) if importance is None else importance, RUN)


def by_run(results: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(results.transpose(0, 2, 1)).reshape(-1, results.shape[1])


def packed(fields: NDArray[Any], bits: int) -> Bytes:
    """Packs each row's neighbouring fields of that many bits into bytes, the first lowest."""
    per_byte = 8 // bits
    result = np.zeros((len(fields), fields.shape[1] // per_byte), np.uint8)
    for slot in range(per_byte):
        result |= fields[:, slot::per_byte].astype(np.uint8) << slot * bits
    return result


def side_by_side(*fields: NDArray[Any]) -> Bytes:
    """Joins the bytes of each row's fields, and gives the rows one after another."""
    return np.concatenate([field.view(np.uint8) for field in fields], axis=1).ravel()


@inlined
def aligned_floats(count: int) -> Floats:
    """Makes room that starts on a cache line, so that no set of lanes lies across two."""
    room = np.empty(count + WIDTH, np.float32)
    start = (WIDTH - np.int64(room.ctypes.data) // 4 % WIDTH) % WIDTH
    return room[start : start + count]


@inlined
def load_tile(
    values: Floats, importance: Floats, number: int, emphasis: float, tile: Floats, weights: Floats
) -> None:
    """Fills `tile` with the values of that tile, and `weights` with how much the error of each counts.

    A plain least-squares fit would shrink the large values, on which a model depends most. So a value of the
    run's mean size counts `emphasis` more than a zero.
    """
    transpose(values, number * TILE, tile)
    transpose(importance, number * TILE % (importance.size - TILE), weights)
    sizes = fill(0)
    for offset in range(0, TILE, WIDTH):
        sizes = sizes + magnitude(get(tile, offset))
    for offset in range(0, TILE, WIDTH):
        share = multiply_add(magnitude(get(tile, offset)), emphasis, sizes * (1 / RUN))
        put(weights, offset, get(weights, offset) * share)


@inlined
def stored_as_fp16(scales: Any, halves: NDArray[np.int16], room: Floats) -> Any:
    """Stores each lane's scale in `halves`, and returns what a reader will get back."""
    put(room, 0, scales)
    for lane in range(WIDTH):
        halves[lane] = to_fp16(as_bits(room[lane]))
        room[lane] = as_float(load(halves[lane]))
    return get(room, 0)
