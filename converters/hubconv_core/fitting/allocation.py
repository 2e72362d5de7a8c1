"""Spends a number of bytes where they lower the loss most. This is the multiple-choice knapsack problem."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# Partial solutions are told apart by their size, in this many steps up to the limit.
_SIZE_STEPS = 2000
_HALVINGS = 80


@dataclass(frozen=True)
class Menu:
    """The size and the loss of each way to store one tensor."""

    sizes: NDArray[np.int64]
    losses: NDArray[np.float64]


def allocate(menus: Sequence[Menu], at_least: int, at_most: int) -> list[int]:
    """Chooses an entry of each menu. The smallest entries must fit `at_most`.

    Their sizes come to `at_least` too, if any choice does.
    """
    price = _price_of_a_byte(menus, at_most)
    # The largest first, so that the small ones fill what is left.
    order = sorted(range(len(menus)), key=lambda index: -menus[index].sizes.max())
    spare = at_most - sum(int(menu.sizes.min()) for menu in menus)
    step = max(spare // _SIZE_STEPS, 1)
    # For each partial solution: its bytes beyond the smallest entries', and its loss.
    sizes = np.zeros(1, np.int64)
    losses = np.zeros(1)
    history: list[NDArray[np.int32]] = []
    for index in order:
        menu = menus[index]
        sizes = np.add.outer(sizes, menu.sizes - menu.sizes.min()).ravel()
        losses = np.add.outer(losses, menu.losses).ravel()
        fitting = np.flatnonzero(sizes <= spare)
        best = fitting[_best_of_each(sizes[fitting] // step, losses[fitting] + price * sizes[fitting])]
        sizes = sizes[best]
        losses = losses[best]
        history.append(best.astype(np.int32))
    is_too_small = sizes < spare - (at_most - at_least)
    solution = int(np.lexsort((losses, is_too_small))[0])
    chosen = [0] * len(menus)
    for index, kept in zip(reversed(order), reversed(history), strict=True):
        solution, chosen[index] = divmod(int(kept[solution]), menus[index].sizes.size)
    return chosen


def _best_of_each(groups: NDArray[np.int64], scores: NDArray[np.float64]) -> NDArray[np.intp]:
    """Gives the place of the lowest score in each group."""
    lowest = np.full(groups.max() + 1, np.inf)
    np.minimum.at(lowest, groups, scores)
    places = np.flatnonzero(scores == lowest[groups])
    _, firsts = np.unique(groups[places], return_index=True)
    return places[firsts]


def _price_of_a_byte(menus: Sequence[Menu], at_most: int) -> float:
    """Finds the loss that a byte must save to be worth spending. It ranks solutions of nearly equal size."""
    width = max(menu.sizes.size for menu in menus)
    sizes = np.array([np.resize(menu.sizes, width) for menu in menus])
    losses = np.array([np.resize(menu.losses, width) for menu in menus])
    low = 0.0
    high = float(losses.max())
    for _ in range(_HALVINGS):
        price = (low + high) / 2
        cheapest = (losses + price * sizes).argmin(axis=1)
        if sizes[np.arange(len(menus)), cheapest].sum() > at_most:
            low = price
        else:
            high = price
    return high
