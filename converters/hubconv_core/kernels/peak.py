"""The largest magnitude in a run of values."""

from typing import Any

import numpy as np

from hubconv_core.dtypes import Floats
from hubconv_core.kernels.scalars import Elements, as_float, inlined, kernel, load


@inlined
def _magnitude_mask(values: Elements) -> Any:
    # Without the sign, floats order as integers do, with infinity and NaN on top.
    return values.dtype.type(0x7FFF if values.itemsize == 2 else 0x7FFFFFFF)


@inlined
def peak_of(values: Elements) -> Any:
    element = values.dtype.type
    magnitude = _magnitude_mask(values)
    largest = element(0)
    for index in range(values.size):
        largest = max(largest, element(values[index] & magnitude))
    return as_float(load(largest))


@kernel
def peak(values: Elements) -> float:
    """Gives the largest magnitude, which is infinity or NaN if the values hold one."""
    return float(np.float64(peak_of(values)))


@kernel
def row_peaks(values: Elements) -> Floats:
    peaks = np.empty(values.shape[0], np.float32)
    for row in range(values.shape[0]):
        peaks[row] = peak_of(values[row])
    return peaks


@kernel
def block_peaks(values: Elements, side: int) -> Floats:
    """Gives the peak of each square block. Rows are whole blocks, and the last blocks may be lower."""
    element = values.dtype.type
    magnitude = _magnitude_mask(values)
    rows, columns = values.shape
    peaks = np.empty((-(-rows // side), columns // side), np.float32)
    for strip in range(len(peaks)):
        column_peaks = np.zeros(columns, values.dtype)
        for row in range(strip * side, min((strip + 1) * side, rows)):
            line = values[row]
            for column in range(columns):
                column_peaks[column] = max(column_peaks[column], element(line[column] & magnitude))
        for block in range(peaks.shape[1]):
            peaks[strip, block] = peak_of(column_peaks[block * side : (block + 1) * side])
    return peaks
