"""The choice of types, against trying every one."""

from itertools import product

import numpy as np
import pytest

from hubconv_core.fitting.allocation import Menu, allocate


def menus_of(generator, count):
    bits = np.array([2, 3, 4, 6, 8])
    return [
        Menu(bits * generator.integers(100, 5000), generator.lognormal(0, 2) * 4.0**-bits)
        for _ in range(count)
    ]


def totals(menus, chosen):
    entries = [(menu.sizes[index], menu.losses[index]) for menu, index in zip(menus, chosen, strict=True)]
    return np.sum(entries, axis=0)


@pytest.mark.parametrize("seed", range(12))
def test_no_choice_within_the_sizes_loses_less(seed):
    generator = np.random.default_rng(seed)
    menus = menus_of(generator, 5)
    every = [totals(menus, chosen) for chosen in product(range(5), repeat=5)]
    at_most = int(generator.uniform(every[0][0], every[-1][0]))
    at_least = int(0.97 * at_most)
    size, loss = totals(menus, allocate(menus, at_least, at_most))
    assert at_least <= size <= at_most
    assert loss <= 1.001 * min(each for bytes, each in every if at_least <= bytes <= at_most)


def test_one_large_tensor_leaves_no_room_unspent():
    generator = np.random.default_rng(0)
    menus = menus_of(generator, 300)
    menus.append(Menu(np.array([1_000_000, 2_000_000]), np.array([30.0, 1.0])))
    for at_most in range(3_000_000, 7_000_000, 500_000):
        assert 0.995 * at_most <= totals(menus, allocate(menus, int(0.995 * at_most), at_most))[0] <= at_most
