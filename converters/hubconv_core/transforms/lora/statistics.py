"""Small tensors that take a pass over a whole weight, which some adapters need before they can change it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import Bytes
from hubconv_core.encoder import not_finite
from hubconv_core.tensor import CHUNK_ELEMENTS, Computed, Reader, Tensor
from hubconv_core.tensor_views import Run


@dataclass(frozen=True, eq=False)
class _OfWeight(Computed):
    """It is read whole, and once."""

    weight: Tensor
    dtype = "F32"

    def inputs(self, elements: range) -> Iterator[Run]:
        yield self.weight, range(self.weight.count)


@dataclass(frozen=True, eq=False)
class _Norms(_OfWeight):
    of_columns: bool

    def settings(self) -> Sequence[object]:
        return "norms", self.weight, self.of_columns

    def read(self, reader: Reader, elements: range) -> Bytes:
        count = self.weight.count
        columns = count // self.weight.shape[0]
        step = max(CHUNK_ELEMENTS // columns, 1) * columns
        sums = []
        for start in range(0, count, step):
            rows = self.weight.values(reader, range(start, min(start + step, count))).reshape(-1, columns)
            sums.append(np.square(rows, dtype=np.float64).sum(axis=0 if self.of_columns else 1))
        squares = np.sum(sums, axis=0) if self.of_columns else np.concatenate(sums)
        return np.asarray(np.sqrt(squares), np.float32).view(np.uint8)


def norms(weight: Tensor, *, of_columns: bool) -> Tensor:
    count = weight.count // weight.shape[0] if of_columns else weight.shape[0]
    return Tensor(weight.name, "F32", (count,), weight.extent, _Norms(weight, of_columns))


@dataclass(frozen=True, eq=False)
class _LeadingPart(_OfWeight):
    rank: int
    by_singular_values: bool

    def settings(self) -> Sequence[object]:
        return "leading part", self.weight, self.rank, self.by_singular_values

    def read(self, reader: Reader, elements: range) -> Bytes:
        matrix = self.weight.values(reader, range(self.weight.count)).reshape(self.weight.shape)
        if not np.isfinite(matrix).all():
            raise not_finite(self.weight.name)
        if self.by_singular_values:
            basis = np.linalg.svd(matrix, full_matrices=False).U[:, : self.rank]
        else:
            basis = np.linalg.qr(matrix[:, : self.rank]).Q
        return np.concatenate([basis, matrix.T @ basis]).astype(np.float32).ravel().view(np.uint8)


def leading_part(weight: Tensor, rank: int, *, by_singular_values: bool) -> Tensor:
    """Gives `left` stacked on `right`, where `left @ right.T` is the weight's part in `rank` directions.

    They are its first singular vectors, or else its first columns.
    """
    computed = _LeadingPart(weight, rank, by_singular_values)
    return Tensor(weight.name, "F32", (sum(weight.shape), rank), weight.extent, computed)
