"""Tensors that are other tensors renamed, retyped, cut, joined or reordered."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hubconv_core.blob import Extent, MemoryBlob
from hubconv_core.dtypes import Bytes, Floats, size_of
from hubconv_core.errors import HubconvError
from hubconv_core.tensor import Computed, Reader, Tensor

Run = tuple[Tensor, range]
Permutation = NDArray[np.intp]
RowEdit = Callable[..., Floats]


class _Joined(Computed):
    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._starts = [0, *accumulate(len(run) for _, run in runs)]
        dtypes = {tensor.read_dtype for tensor, _ in runs}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else "F32"

    def settings(self) -> Sequence[object]:
        return "joined", self._runs

    def inputs(self, elements: range) -> Iterator[Run]:
        for index in range(bisect_right(self._starts, elements.start) - 1, len(self._runs)):
            (tensor, run) = self._runs[index]
            start = self._starts[index]
            if start >= elements.stop:
                return
            if overlap := run[max(elements.start - start, 0) : elements.stop - start]:
                yield tensor, overlap

    def read(self, reader: Reader, elements: range) -> Bytes:
        pieces = [
            tensor.read(reader, run)
            if tensor.read_dtype == self.dtype
            else tensor.values(reader, run).view(np.uint8)
            for tensor, run in self.inputs(elements)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])


def joined(name: str, shape: tuple[int, ...], runs: Sequence[Run]) -> Tensor:
    first, run = runs[0]
    if len(runs) == 1 and not first.computed:
        return Tensor(name, first.dtype, shape, first.extent_of(run))
    dtype = first.dtype if all(tensor.dtype == first.dtype for tensor, _ in runs) else "F32"
    return Tensor(name, dtype, shape, first.extent, _Joined(runs))


def stacked(name: str, pieces: Sequence[Tensor]) -> Tensor:
    """Puts the rows of tensors of one width after one another, as in a fused q, k and v."""
    shape = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])
    return joined(name, shape, [(piece, range(piece.count)) for piece in pieces])


def stack_of(name: str, tensors: Sequence[Tensor]) -> Tensor:
    """Puts tensors of one shape along a new first axis, as a layer's experts are."""
    shape = (len(tensors), *tensors[0].shape)
    return joined(name, shape, [(tensor, range(tensor.count)) for tensor in tensors])


def some_rows(name: str, tensor: Tensor, rows: range) -> Tensor:
    width = math.prod(tensor.shape[1:])
    run = range(rows.start * width, rows.stop * width)
    return joined(name, (len(rows), *tensor.shape[1:]), [(tensor, run)])


class _Reordered(Computed):
    def __init__(self, tensor: Tensor, unit: int, order: Permutation) -> None:
        self._tensor = tensor
        self._unit = unit
        self._order = order
        self.dtype = tensor.read_dtype

    def _origins(self, elements: range) -> Permutation:
        periods, places = np.divmod(
            np.arange(elements.start // self._unit, elements.stop // self._unit), self._order.size
        )
        return np.asarray(periods * self._order.size + self._order[places])

    def settings(self) -> Sequence[object]:
        return (
            "reordered",
            self._tensor,
            self._unit,
            hashlib.sha256(self._order.astype("<i8").data).hexdigest(),
        )

    def inputs(self, elements: range) -> Iterator[Run]:
        if len(elements) == self._tensor.count:
            yield self._tensor, elements
            return
        origins = np.sort(self._origins(elements))
        for run in np.split(origins, np.flatnonzero(np.diff(origins) > 1) + 1):
            yield self._tensor, range(int(run[0]) * self._unit, (int(run[-1]) + 1) * self._unit)

    def read(self, reader: Reader, elements: range) -> Bytes:
        raw = np.concatenate([tensor.read(reader, run) for tensor, run in self.inputs(elements)])
        ranks = self._origins(elements).argsort().argsort()
        return raw.reshape(-1, size_of(self.dtype, self._unit))[ranks].ravel()


def reordered(tensor: Tensor, unit: int, order: Permutation) -> Tensor:
    """Takes runs of `unit` elements in another order, which repeats along the tensor.

    They must tile a row.
    """
    return replace(tensor, computed=_Reordered(tensor, unit, order))


class _Transposed(Computed):
    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix
        self.dtype = matrix.read_dtype
        self.wholes = (matrix,)

    def settings(self) -> Sequence[object]:
        return "transposed", self._matrix

    def inputs(self, elements: range) -> Iterator[Run]:
        yield from ()

    def read(self, reader: Reader, elements: range) -> Bytes:
        stored = reader.whole(self._matrix).view(f"u{size_of(self.dtype, 1)}").reshape(self._matrix.shape)
        reader.used(self._matrix, len(elements))
        rows, within = covering_rows(elements, self._matrix.shape[0])
        return stored[:, rows.start : rows.stop].T.ravel()[within].view(np.uint8)


def transposed(matrix: Tensor) -> Tensor:
    """Swaps a matrix's sides. The whole matrix is in memory while it is being read."""
    return Tensor(matrix.name, matrix.dtype, matrix.shape[::-1], matrix.extent, _Transposed(matrix))


def with_transposed_matrices(stack: Tensor) -> Tensor:
    """Swaps the sides of each matrix in [count, rows, columns], with one of them in memory at a time."""
    count, rows, columns = stack.shape
    size = rows * columns
    matrices = [_transposed_matrix(stack, range(n * size, (n + 1) * size)) for n in range(count)]
    return stack_of(stack.name, matrices)


def _transposed_matrix(stack: Tensor, run: range) -> Tensor:
    if isinstance(stack.computed, _Joined):
        piece, _ = next(stack.computed.inputs(run))
        # Transposing twice gives back a matrix that can be streamed.
        if isinstance(piece.computed, _Transposed) and piece.shape == stack.shape[1:]:
            return piece.computed.wholes[0]
    return transposed(joined(stack.name, stack.shape[1:], [(stack, run)]))


class _Mapped(Computed):
    dtype = "F32"
    _PROBES = np.array([-1.5, -0.25, 0, 0.5, 3], np.float32)

    def __init__(self, tensor: Tensor, function: Callable[[Floats], Floats]) -> None:
        self._tensor = tensor
        self._function = function

    def settings(self) -> Sequence[object]:
        # A function is known by what it gives, to as many digits as every CPU agrees on.
        return "mapped", self._tensor, [f"{value:.4g}" for value in self._function(self._PROBES)]

    def inputs(self, elements: range) -> Iterator[Run]:
        yield self._tensor, elements

    def read(self, reader: Reader, elements: range) -> Bytes:
        return self._function(self._tensor.values(reader, elements)).view(np.uint8)


def mapped(tensor: Tensor, function: Callable[[Floats], Floats]) -> Tensor:
    return replace(tensor, dtype="F32", computed=_Mapped(tensor, function))


class _Edited(Computed):
    dtype = "F32"

    def __init__(
        self, tensor: Tensor, label: object, wholes: Sequence[Tensor], edit: RowEdit, columns: int
    ) -> None:
        self._tensor = tensor
        self._label = label
        self._edit = edit
        self._columns = columns
        self.wholes = wholes

    def settings(self) -> Sequence[object]:
        return "edited", self._label, self._tensor, list(self.wholes)

    def inputs(self, elements: range) -> Iterator[Run]:
        yield self._tensor, elements

    def read(self, reader: Reader, elements: range) -> Bytes:
        rows, within = covering_rows(elements, self._columns)
        values = np.zeros((len(rows), self._columns), np.float32)
        values.ravel()[within] = self._tensor.values(reader, elements)
        arrays = [reader.whole_values(each).reshape(each.shape) for each in self.wholes]
        with np.errstate(all="ignore"):
            result = self._edit(values, slice(rows.start, rows.stop), *arrays)
        return np.ascontiguousarray(result, np.float32).ravel()[within].view(np.uint8)


def edited(
    tensor: Tensor, label: object, wholes: Sequence[Tensor], edit: RowEdit, *, columns: int | None = None
) -> Tensor:
    """Changes each value by itself, with the help of small tensors. `label` tells this edit from others.

    `edit` gets a run of rows, their place in the matrix, and the values of each of `wholes`. A row has
    `columns` values, which by default are all but the first axis.
    """
    computed = _Edited(tensor, label, wholes, edit, columns or tensor.count // tensor.shape[0])
    return replace(tensor, dtype=tensor.dtype.replace("F64", "F32"), computed=computed)


def constant(name: str, values: ArrayLike) -> Tensor:
    array = np.asarray(values, np.float32)
    content = array.tobytes()
    # Constants are written in the order of their blobs' names, so each name must be its own.
    blob = MemoryBlob(f"~{hashlib.sha256(content).hexdigest()}", memoryview(content))
    return Tensor(name, "F32", array.shape, Extent(blob, 0, blob.size))


def stored_as(tensor: Tensor, dtype: str) -> Tensor:
    """Gives the tensor another type. Its values stay exact until a target writes them."""
    computed = tensor.computed or _Joined([(tensor, range(tensor.count))])
    return replace(tensor, dtype=dtype, computed=computed)


def by_new_name(renamed: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    origins: dict[str, str] = {}
    for name, tensor in renamed:
        if name in tensors:
            raise HubconvError(
                f"{origins[name]} and {tensor.name} would both be named {name}.",
                "Remove one from the source.",
            )
        tensors[name] = tensor if name == tensor.name else replace(tensor, name=name)
        origins[name] = tensor.name
    return tensors


def covering_rows(elements: range, columns: int) -> tuple[range, slice]:
    """Gives the rows that these elements touch, and where the elements lie among those rows' own."""
    rows = range(elements.start // columns, (elements.stop + columns - 1) // columns)
    start = elements.start - rows.start * columns
    return rows, slice(start, start + len(elements))
