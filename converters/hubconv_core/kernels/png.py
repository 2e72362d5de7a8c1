"""Undoes PNG's row filters, for 8-bit RGB."""

import numpy as np

from hubconv_core.dtypes import Bytes
from hubconv_core.kernels.scalars import kernel


@kernel
def unfilter(rows: Bytes, above: Bytes) -> bool:
    """Undoes the filters in place, and returns False if one is unknown.

    Each row starts with its filter byte, which becomes 0.
    """
    for number in range(rows.shape[0]):
        row = rows[number]
        kind = rows[number, 0]
        if kind > 4:
            return False
        for index in range(1, row.size if kind else 0):
            left = np.int32(row[index - 3]) if index > 3 else np.int32(0)
            up = np.int32(above[index])
            guess = left if kind == 1 else up if kind == 2 else (left + up) // 2
            if kind == 4:
                corner = np.int32(above[index - 3]) if index > 3 else np.int32(0)
                to_left = abs(up - corner)
                to_up = abs(left - corner)
                to_corner = abs(left + up - 2 * corner)
                guess = left if to_left <= min(to_up, to_corner) else up if to_up <= to_corner else corner
            row[index] = np.uint8((row[index] + guess) & 255)
        row[0] = 0
        above = row
    return True
