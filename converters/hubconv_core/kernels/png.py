"""Undoes PNG's row filters, for 8-bit RGB."""

from typing import Any

import numpy as np

from hubconv_core.dtypes import Bytes
from hubconv_core.kernels.scalars import inlined, kernel

_NONE = 0
_SUB = 1
_UP = 2
_AVERAGE = 3
_PAETH = 4


@inlined
def _prediction(kind: int, left: Any, up: Any, corner: Any) -> Any:
    if kind == _SUB:
        return left
    if kind == _UP:
        return up
    if kind == _AVERAGE:
        return (left + up) // 2
    to_left = abs(up - corner)
    to_up = abs(left - corner)
    to_corner = abs(left + up - 2 * corner)
    if to_left <= min(to_up, to_corner):
        return left
    return up if to_up <= to_corner else corner


@kernel
def unfilter(rows: Bytes, above: Bytes) -> bool:
    """Undoes the filters in place, and returns False if one is unknown.

    Each row starts with its filter byte, which becomes 0.
    """
    for number in range(rows.shape[0]):
        row = rows[number]
        kind = rows[number, 0]
        if kind > _PAETH:
            return False
        if kind != _NONE:
            for index in range(1, row.size):
                # The neighbours are the same channel of the pixels to the left and above.
                left = np.int32(row[index - 3]) if index > 3 else np.int32(0)
                corner = np.int32(above[index - 3]) if index > 3 else np.int32(0)
                guess = _prediction(kind, left, np.int32(above[index]), corner)
                row[index] = np.uint8((row[index] + guess) & 255)
        row[0] = 0
        above = row
    return True
