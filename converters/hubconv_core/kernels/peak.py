"""The largest magnitude in a run of values."""

from typing import Any

import numpy as np

from hubconv_core.dtypes import Floats
from hubconv_core.kernels.scalars import Elements, as_float, inlined, kernel, load


@inlined
def peak_of(values: Elements) -> Any:
    # Without the sign, floats order as integers do, with infinity and NaN on top.
    element = values.dtype.type
    magnitude = element(0x7FFF if values.itemsize == 2 else 0x7FFFFFFF)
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
