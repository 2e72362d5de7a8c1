"""Estimates how much each way to store a tensor would change the model's output."""

import statistics
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from hubconv_core.dtypes import Bytes, Floats, to_float32
from hubconv_core.encoder import Chunk, Deviation
from hubconv_core.engine.reading import read_chunks
from hubconv_core.tensor import CHUNK_ELEMENTS, Tensor
from hubconv_core.tensor_views import joined
from hubconv_core.writers.adjustable import Adjustable

Losses = NDArray[np.float64]

# A type's relative error is nearly the same in all rows, so a few are enough to find it.
_RUNS = 4
_RUN_ELEMENTS = 8192
# A few columns may hold most of the weight, and each row gives one sample of their errors.
_LEAST_RUN_ROWS = 8


def measured_losses(tensors: Sequence[Adjustable], watch: Callable[[int, int], None]) -> list[Losses]:
    """Multiplies each tensor's sensitivity by the squared error of each type, on a sample of its rows."""
    samples = {
        _view_of(each.tensor, run): (each, run) for each in tensors for run in _sampled_runs(each.tensor)
    }
    errors: dict[Tensor, list[Deviation]] = {}

    def encode(view: Tensor, _elements: range, raw: Bytes) -> None:
        each, run = samples[view]
        errors[view] = _weighted_errors(each, Chunk(each.tensor, run, raw, 0))

    read_chunks(list(samples), encode, lambda: watch(len(errors), len(samples)))
    watch(len(samples), len(samples))
    totals = {each: [Deviation()] * len(each.encoders) for each in tensors}
    for view, (each, _) in samples.items():
        totals[each] = [total + error for total, error in zip(totals[each], errors[view], strict=True)]
    # For a tensor that no gradient reached, such as one for multi-token prediction.
    usual = statistics.median(each.sensitivity for each in tensors if each.sensitivity)
    return [
        np.array([(each.sensitivity or usual) * _rounded(total.relative**2) for total in totals[each]])
        for each in tensors
    ]


def guessed_losses(tensor: Adjustable) -> Losses:
    """Goes by size alone: a further bit halves the error, and a small tensor's weights count for more."""
    count = tensor.tensor.count
    bits = 8 * np.array(tensor.sizes) / (count * tensor.copies)
    return np.asarray(count**0.5 * 4.0**-bits)


def _weighted_errors(adjustable: Adjustable, chunk: Chunk) -> list[Deviation]:
    rows, columns = chunk.tensor.shape[-2:]
    weights = np.ones(columns)
    if adjustable.column_weights:
        expert = chunk.elements.start // (rows * columns)
        weights = adjustable.column_weights.of_matrix(expert, columns).astype(np.float64)

    def squares_by_column(values: Floats) -> NDArray[np.float64]:
        return np.asarray(np.square(values, dtype=np.float64).reshape(-1, columns).sum(axis=0))

    values = to_float32(chunk.raw, chunk.tensor.read_dtype)
    errors = (squares_by_column(encoder.rounded(chunk) - values) for encoder in adjustable.encoders)
    noises = [float(np.average(each, weights=weights)) for each in errors]
    # The signal is not weighted. A column with huge inputs and weights would make any error look small.
    signal = float(squares_by_column(values).mean())
    return [Deviation(noise, signal) for noise in noises]


def _sampled_runs(tensor: Tensor) -> list[range]:
    """Gives runs of whole rows, spread over the tensor. Each lies in one expert, and is one chunk."""
    rows, columns = tensor.shape[-2:]
    length = min(max(_RUN_ELEMENTS // columns, _LEAST_RUN_ROWS), max(CHUNK_ELEMENTS // columns, 1), rows)
    starts = []
    for number in range(_RUNS):
        matrix, row = divmod((2 * number + 1) * (tensor.count // columns) // (2 * _RUNS), rows)
        starts.append(matrix * rows + min(row // length * length, rows - length))
    return [range(start * columns, (start + length) * columns) for start in dict.fromkeys(starts)]


def _view_of(tensor: Tensor, run: range) -> Tensor:
    columns = tensor.shape[-1]
    return joined(tensor.name, (len(run) // columns, columns), [(tensor, run)])


def _rounded(error: float) -> float:
    # The order of sums differs between CPUs, and must not change the choice.
    return float(f"{error:.3g}")
