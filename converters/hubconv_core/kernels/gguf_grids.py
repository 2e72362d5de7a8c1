"""The IQ2 and IQ3 types: each one's grid, its search settings, and the layout that `gguf.quants` decodes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gguf import quants
from numpy.typing import NDArray

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.kernels.gguf_grid_search import ROW_POINTS, SIGNS, Found, Grid, Search, search_grid
from hubconv_core.kernels.gguf_tiles import (
    RUN,
    TILE,
    by_run,
    importance_for_tiles,
    in_whole_tiles,
    packed,
    side_by_side,
)
from hubconv_core.kernels.lanes import WIDTH


@dataclass(frozen=True, kw_only=True)
class GridKernel:
    # Its class in `gguf.quants`, which has the grid.
    decoder: Any
    # A value is its point's size times this, the sub-block's multiple and the block's unit.
    factor: float
    sub_block: int
    has_parity: bool
    search: Search
    # It takes what was found, with a row for each block.
    layout: Callable[[Found], Bytes]

    def __call__(self, values: Floats, importance: Floats | None, out: Bytes) -> tuple[float, float]:
        values = in_whole_tiles(values)

        def room(values_each: int, dtype: type) -> NDArray[Any]:
            return np.empty((values.size // TILE, RUN // values_each, WIDTH), dtype)

        found = Found(
            units=room(RUN, np.int16),
            steps=room(self.sub_block, np.uint8),
            points=room(self._grid.points.shape[1], np.uint16),
            signs=room(SIGNS, np.uint8),
        )
        sums = search_grid(values, importance_for_tiles(importance), self._grid, self.search, found)
        in_order = Found(by_run(found.units), by_run(found.steps), by_run(found.points), by_run(found.signs))
        out[:] = self.layout(in_order)[: out.size]
        return sums

    @cached_property
    def _grid(self) -> Grid:
        self.decoder.init_grid()
        levels = np.array(self.decoder.grid_map, np.float32)
        points = self.decoder.grid.reshape(self.decoder.grid_shape)
        digits = np.searchsorted(levels, points).reshape(len(points), 2, -1)
        heads, tails = (digits @ levels.size ** np.arange(digits.shape[2])).T
        numbers = np.concatenate([_in_rows(np.flatnonzero(heads == head)) for head in np.unique(heads)])
        rows = np.column_stack([heads[numbers[:, 0]], tails[numbers]]) * WIDTH
        return Grid(
            levels=levels * np.float32(self.factor),
            points=points * np.float32(self.factor),
            rows=rows.astype(np.uint32),
            numbers=numbers.astype(np.uint16),
            sub_block=self.sub_block,
            has_parity=self.has_parity,
        )


def _in_rows(numbers: NDArray[np.intp]) -> NDArray[np.intp]:
    """Cuts points into rows, and fills the last by repeating a point."""
    return np.pad(numbers, (0, -numbers.size % ROW_POINTS), mode="edge").reshape(-1, ROW_POINTS)


def _low_bytes(found: Found) -> Bytes:
    return found.points.astype(np.uint8)


def _signs_and_steps(found: Found) -> NDArray[np.uint32]:
    """Gives a word for each 32 values: seven of every eight signs, and then the step."""
    words = found.steps.astype(np.uint32)
    words <<= 28
    for group in range(4):
        words |= (found.signs[:, group::4] & 127).astype(np.uint32) << 7 * group
    return words


def _iq2_xxs(found: Found) -> Bytes:
    words = np.stack([_low_bytes(found).view(np.uint32), _signs_and_steps(found)], axis=2)
    return side_by_side(found.units, words.reshape(len(words), -1))


def _iq2_xs(found: Found) -> Bytes:
    # The eighth sign falls off the top.
    with_signs = found.points | found.signs.astype(np.uint16) << 9
    return side_by_side(found.units, with_signs, packed(found.steps, 4))


def _iq2_s(found: Found) -> Bytes:
    high_bits = packed(found.points >> 8, 2)
    return side_by_side(found.units, _low_bytes(found), found.signs, high_bits, packed(found.steps, 4))


def _iq3_xxs(found: Found) -> Bytes:
    return side_by_side(found.units, _low_bytes(found), _signs_and_steps(found))


def _iq3_s(found: Found) -> Bytes:
    high_bits = packed(found.points >> 8, 1)
    return side_by_side(found.units, _low_bytes(found), high_bits, found.signs, packed(found.steps, 4))


_IQ2_SEARCH = Search(peak_share=0.52, mean_share=1.05, emphasis=0.3)
_IQ3_SEARCH = Search(peak_share=0.7, mean_share=0.8, emphasis=0.3)

IQ2_XXS = GridKernel(
    decoder=quants.IQ2_XXS, factor=1 / 8, sub_block=32, has_parity=True, search=_IQ2_SEARCH, layout=_iq2_xxs
)
IQ2_XS = GridKernel(
    decoder=quants.IQ2_XS, factor=1 / 8, sub_block=16, has_parity=True, search=_IQ2_SEARCH, layout=_iq2_xs
)
IQ2_S = GridKernel(
    decoder=quants.IQ2_S, factor=1 / 8, sub_block=16, has_parity=False, search=_IQ2_SEARCH, layout=_iq2_s
)
IQ3_XXS = GridKernel(
    decoder=quants.IQ3_XXS, factor=1 / 4, sub_block=32, has_parity=True, search=_IQ3_SEARCH, layout=_iq3_xxs
)
IQ3_S = GridKernel(
    decoder=quants.IQ3_S, factor=1, sub_block=32, has_parity=False, search=_IQ3_SEARCH, layout=_iq3_s
)
