"""Tries sixteen 8-bit scales at once, each in its own lane, and weights each column's error."""

from typing import Any

import numpy as np

from hubconv_core.dtypes import Floats
from hubconv_core.kernels.lanes import WIDTH, binade, fill, get, greater, multiply_add, nearest, put
from hubconv_core.kernels.scalars import Elements, as_float, f32, inlined, kernel, load

_SMALLEST_NORMAL_E4M3 = f32(2.0**-6)
# Added to a value, this many times its binade leaves it three bits of mantissa, whatever its sign.
_E4M3_ROUNDER = f32(1.5 * 2**20)


@inlined
def _nearest_e4m3(exact: Any) -> Any:
    power = greater(binade(exact), _SMALLEST_NORMAL_E4M3)
    return multiply_add(power, -_E4M3_ROUNDER, multiply_add(power, _E4M3_ROUNDER, exact))


@inlined
def _errors_of_run(values: Elements, importance: Floats, reciprocals: Any, is_fp8: bool) -> Any:
    errors = fill(0)
    for index in range(values.size):
        exact = reciprocals * as_float(load(values[index]))
        error = exact - (_nearest_e4m3(exact) if is_fp8 else nearest(exact))
        errors = multiply_add(error * importance[index], error, errors)
    return errors


@kernel
def weighted_errors(rows: Elements, importance: Floats, scales: Floats, height: int, is_fp8: bool) -> Floats:
    """Gives the weighted sum of squared errors under each scale, in units of that scale's square.

    `scales` is [rows of blocks, blocks in a row, 16], where a block has `height` rows. No value may be out
    of range under any of its scales.
    """
    blocks = scales.shape[1]
    width = rows.shape[1] // blocks
    errors = np.zeros(scales.shape, np.float32)
    for row in range(rows.shape[0]):
        for block in range(blocks):
            columns = slice(block * width, (block + 1) * width)
            place = (row // height * blocks + block) * WIDTH
            reciprocals = f32(1) / get(scales, place)
            run = _errors_of_run(rows[row, columns], importance[columns], reciprocals, is_fp8)
            put(errors, place, get(errors, place) + run)
    return errors
