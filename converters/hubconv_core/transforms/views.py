"""Tensors that are other tensors renamed, retyped, cut or joined."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from hubconv_core.dtypes import Bytes
from hubconv_core.errors import HubconvError
from hubconv_core.tensor import Computed, Reader, Tensor

Run = tuple[Tensor, range]


class _Joined(Computed):
    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        dtypes = {tensor.read_dtype for tensor, _ in runs}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else "F32"

    def inputs(self, elements: range) -> Iterator[Run]:
        start = 0
        for tensor, run in self._runs:
            if overlap := run[max(elements.start - start, 0) : max(elements.stop - start, 0)]:
                yield tensor, overlap
            start += len(run)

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


def stored_as(tensor: Tensor, dtype: str) -> Tensor:
    """Its values stay exact until a target writes them."""
    computed = tensor.computed or _Joined([(tensor, range(tensor.count))])
    return replace(tensor, dtype=dtype, computed=computed)


def by_new_name(renamed: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    origins: dict[str, str] = {}
    for name, tensor in renamed:
        if name in tensors:
            raise HubconvError(
                f"{origins[name]} and {tensor.name} would both be named {name}. Remove one from the source."
            )
        tensors[name], origins[name] = (
            tensor if name == tensor.name else replace(tensor, name=name),
            tensor.name,
        )
    return tensors


def covering_rows(elements: range, columns: int) -> tuple[range, slice]:
    """The rows that these elements touch, and where the elements lie among those rows' own."""
    rows = range(elements.start // columns, -(-elements.stop // columns))
    start = elements.start - rows.start * columns
    return rows, slice(start, start + len(elements))
