"""Tensors whose axes are in another order."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from hubconv_core.dtypes import Bytes, size_of
from hubconv_core.tensor import Computed, Reader, Tensor
from hubconv_core.tensor_views import Run, covering_rows, joined


class _Moved(Computed):
    """Takes some of the rows that a tensor has once its axes are moved."""

    def __init__(self, tensor: Tensor, order: Sequence[int], rows: range) -> None:
        self._tensor = tensor
        self._order = tuple(order)
        self._rows = rows
        self.shape = (len(rows), *(tensor.shape[axis] for axis in order[1:]))
        self.dtype = tensor.read_dtype
        self.wholes = (tensor,)

    def settings(self) -> Sequence[object]:
        return "moved axes", self._tensor, self._order, (self._rows.start, self._rows.stop, self._rows.step)

    def inputs(self, elements: range) -> Iterator[Run]:
        yield from ()

    def read(self, reader: Reader, elements: range) -> Bytes:
        stored = reader.whole(self._tensor).view(f"u{size_of(self.dtype, 1)}").reshape(self._tensor.shape)
        # Each element stands for its share of the whole, which is let go after the last.
        reader.used(self._tensor, len(elements) * (self._tensor.count // math.prod(self.shape)))
        covered, within = covering_rows(elements, math.prod(self.shape[1:]))
        rows = self._rows[covered.start : covered.stop]
        return (
            stored.transpose(self._order)[rows.start : rows.stop : rows.step].ravel()[within].view(np.uint8)
        )


def with_axes(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Puts the axes in this order. Unless no value moves, the whole tensor is in memory while it is read."""
    long_axes = [axis for axis in order if tensor.shape[axis] > 1]
    if long_axes == sorted(long_axes) or not tensor.count:
        shape = tuple(tensor.shape[axis] for axis in order)
        return Tensor(tensor.name, tensor.dtype, shape, tensor.extent, tensor.computed)
    return _moved(tensor, order, range(tensor.shape[order[0]]))


def columns_as_rows(matrix: Tensor, columns: range) -> Tensor:
    """Transposes a whole fraction of a matrix's columns, such as every second one."""
    return _moved(matrix, (1, 0), columns)


def one_of_stack(stack: Tensor, number: int, shape: tuple[int, ...]) -> Tensor:
    count = math.prod(shape)
    return joined(stack.name, shape, [(stack, range(number * count, (number + 1) * count))])


def _moved(tensor: Tensor, order: Sequence[int], rows: range) -> Tensor:
    moved = _Moved(tensor, order, rows)
    return Tensor(tensor.name, tensor.dtype, moved.shape, tensor.extent, moved)
