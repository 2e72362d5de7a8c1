"""Guesses at each column's importance from the weights alone, for when nothing was measured.

A few inputs of a trained layer are far larger than the rest, and their columns stand out: they are unusually
small where the layer must not be swamped by them, and unusually large where it reads them.
"""

import numpy as np

from hubconv_core.dtypes import Floats
from hubconv_core.kernels.scalars import Elements, as_float, f32, f64, kernel, load

# This many imagined rows of average size keep a few real ones from being taken at their word.
_PRIOR_ROWS = 8
# An ordinary column gets 2. The limit keeps the error of the others near its least.
_MOST = 128
# In `importance_by_size`, no column counts as larger than this many times the mean, so none is given up.
_LARGEST_COLUMN = 1.5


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


@kernel
def importance_by_size(rows: Elements, group_size: int) -> Floats:
    """Guesses each column's importance from the size of its weights, against the others in its group.

    It favours only the small columns. The large ones matter in embeddings and heads, which MLX quantizes and
    W4A16 does not.
    """
    height, width = rows.shape
    sizes = np.zeros(width, np.float32)
    share = f32(1 / height)
    for row in range(height):
        for column in range(width):
            sizes[column] += abs(as_float(load(rows[row, column]))) * share
    # This much of the group's mean is added to each size. A few rows tell little, so it is more for them.
    doubt = 0.1 + 4 / height
    importance = np.ones(width, np.float32)
    for start in range(0, width, group_size):
        mean = 0.0
        for column in range(start, start + group_size):
            mean += f64(sizes[column]) / group_size
        if not 0 < mean < np.inf:
            continue
        for column in range(start, start + group_size):
            size = min(sizes[column] / mean, _LARGEST_COLUMN) + doubt
            importance[column] = 1 / (size * size)
    return importance
