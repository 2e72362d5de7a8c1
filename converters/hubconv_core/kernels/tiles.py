"""Tiles of 16 groups of values, which a kernel searches at once: one group in each lane."""

from typing import Any

import numpy as np

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.kernels.lanes import WIDTH, get, greater, lesser, transpose_four
from hubconv_core.kernels.scalars import Elements, as_float, inlined, load


def wrapped_around(columns: Floats, group_size: int) -> Floats:
    """Repeats a value for each column until there is a tile more, since a tile may run into the next rows."""
    return np.resize(columns, columns.size + WIDTH * group_size)


@inlined
def widen(values: Elements, tile: Floats) -> None:
    for index in range(values.size):
        tile[index] = as_float(load(values[index]))


@inlined
def transpose(source: Floats, start: int, tile: Floats) -> None:
    """Fills the tile with the 16 groups from `start` on, so that `get(tile, 16 * i)` is value i of each.

    A group's size must be a multiple of 4.
    """
    group_size = tile.size // WIDTH
    for index in range(0, group_size, 4):
        transpose_four(source, start + index, group_size, tile, index * WIDTH)


@inlined
def extremes(tile: Floats) -> Any:
    """Gives each group's least and largest value."""
    low = high = get(tile, 0)
    for offset in range(WIDTH, tile.size, WIDTH):
        low = lesser(get(tile, offset), low)
        high = greater(get(tile, offset), high)
    return low, high


@inlined
def pack_nibbles(codes: Bytes, high_first: bool, packed: Bytes) -> None:
    """Fills each byte of `packed` with the next two codes."""
    even, odd = (16, 1) if high_first else (1, 16)
    pairs = codes.view(np.uint16)
    for index in range(packed.size):
        packed[index] = np.uint8((pairs[index] & 15) * even + (pairs[index] >> 8) * odd)
