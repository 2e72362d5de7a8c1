"""A guess at each column's importance from the weights alone, for when nothing was measured.

A few inputs of a trained layer are far larger than the rest, and their columns stand out: they are unusually
small where the layer must not be swamped by them, and unusually large where it reads them.
"""

import numpy as np

from hubconv_core.dtypes import Floats
from hubconv_core.kernels.scalars import kernel

# This many imagined rows of average size keep a few real ones from being taken at their word.
_PRIOR_ROWS = 8
# An ordinary column gets 2. The limit keeps the error of the others near its least.
_MOST = 128


@kernel
def guessed_importance(rows: Floats) -> Floats:
    """Gives c³ + 1/c³ for each column, where c is its mean square as a share of the average one."""
    count, columns = rows.shape
    squares = np.zeros(columns, np.float32)
    for row in range(count):
        for column in range(columns):
            squares[column] += rows[row, column] * rows[row, column]
    average = 0.0
    for column in range(columns):
        average += squares[column] / columns
    importance = np.empty(columns, np.float32)
    for column in range(columns):
        share = squares[column] / average if 0 < average < np.inf else 1.0
        share = (share * count + _PRIOR_ROWS) / (count + _PRIOR_ROWS)
        cube = share * share * share
        importance[column] = min(cube + 1 / cube, _MOST)
    return importance
