"""The ways in which a tensor in a GGUF differs from the one that transformers saves. Each can be undone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import ClassVar

import numpy as np

from hubconv_core.dtypes import Floats
from hubconv_core.errors import HubconvError
from hubconv_core.strided_views import interleaved, strided
from hubconv_core.tensor import MAX_EXPERTS, MAX_ROW_ELEMENTS, Tensor
from hubconv_core.tensor_views import (
    Permutation,
    joined,
    mapped,
    reordered,
    transposed,
    with_transposed_matrices,
)

# A piece with a run for each expert reads only its own bytes. One with more runs reads the gaps too.
_MAX_LISTED_RUNS = MAX_EXPERTS


class Change(ABC):
    # Whether it leaves each value as it is, and at most puts it in another place.
    only_moves: ClassVar[bool] = True

    @abstractmethod
    def apply(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def undo(self, tensor: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class RowOrder(Change):
    """Takes the rows in another order, which repeats for each of the heads."""

    order: Permutation
    heads: int = 1

    def apply(self, tensor: Tensor) -> Tensor:
        check_length(tensor, 0, self.heads * self.order.size)
        return reordered(tensor, math.prod(tensor.shape[1:]), self.order)

    def undo(self, tensor: Tensor) -> Tensor:
        return RowOrder(self.order.argsort(), self.heads).apply(tensor)


@dataclass(frozen=True)
class ColumnOrder(Change):
    """Takes the heads of each row in another order."""

    order: Permutation
    head_size: int

    def apply(self, tensor: Tensor) -> Tensor:
        check_length(tensor, -1, self.order.size * self.head_size)
        return reordered(tensor, self.head_size, self.order)

    def undo(self, tensor: Tensor) -> Tensor:
        return ColumnOrder(self.order.argsort(), self.head_size).apply(tensor)


@dataclass(frozen=True, kw_only=True)
class Affine(Change):
    """Adds `shift`, and then multiplies by `scale`."""

    only_moves = False
    shift: float = 0
    scale: float = 1

    def apply(self, tensor: Tensor) -> Tensor:
        return mapped(tensor, lambda values: (values + self.shift) * self.scale)

    def undo(self, tensor: Tensor) -> Tensor:
        return mapped(tensor, lambda values: values / self.scale - self.shift)


class NegatedExponential(Change):
    """Turns the logarithm that a recurrent layer trains into its rate of decay."""

    only_moves = False

    def apply(self, tensor: Tensor) -> Tensor:
        return mapped(tensor, lambda logarithms: -np.exp(logarithms))

    def undo(self, tensor: Tensor) -> Tensor:
        return mapped(tensor, _logarithms)


def _logarithms(rates: Floats) -> Floats:
    return np.log(np.maximum(-rates, np.finfo(np.float32).tiny))


@dataclass(frozen=True, kw_only=True)
class Reshaped(Change):
    """In each shape, one side may be -1 for whatever the others leave."""

    saved: tuple[int, ...]
    in_gguf: tuple[int, ...]

    def apply(self, tensor: Tensor) -> Tensor:
        return _with_shape(tensor, self.in_gguf)

    def undo(self, tensor: Tensor) -> Tensor:
        return _with_shape(tensor, self.saved)


def _with_shape(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    rest = tensor.count // abs(math.prod(shape))
    whole = tuple(rest if side == -1 else side for side in shape)
    if math.prod(whole) != tensor.count or not tensor.count:
        raise misshapen(tensor, f"the shape {list(shape)}")
    return replace(tensor, shape=whole)


class Transposed(Change):
    """Swaps the sides of a matrix, or of each matrix in a stack."""

    def apply(self, tensor: Tensor) -> Tensor:
        if len(tensor.shape) == 2 and tensor.count:
            return transposed(tensor)
        if len(tensor.shape) == 3 and tensor.count and tensor.shape[0] <= MAX_EXPERTS:
            return with_transposed_matrices(tensor)
        raise misshapen(tensor, "a matrix or a stack of them")

    def undo(self, tensor: Tensor) -> Tensor:
        return self.apply(tensor)


@dataclass(frozen=True)
class TransposedToWidth(Change):
    """Transposes a stack of experts unless its rows have this length. Both forms are published."""

    columns: int

    def apply(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.shape[-1:] == (self.columns,) else Transposed().apply(tensor)

    def undo(self, tensor: Tensor) -> Tensor:
        return tensor


@dataclass(frozen=True)
class Cut:
    """Cuts a fused tensor along an axis into pieces that llama.cpp reads apart."""

    # Each piece's role, and its share of the axis.
    shares: Mapping[str, int]
    axis: int = 0

    def apply(self, tensor: Tensor) -> list[Tensor]:
        """Gives the pieces in the order of `shares`. They still have the fused tensor's name."""
        total = sum(self.shares.values())
        if len(tensor.shape) <= self.axis or not tensor.count or tensor.shape[self.axis] % total:
            raise misshapen(tensor, f"a side that is a multiple of {total}")
        if len(self.shares) == 1:
            return [tensor]
        bounds = [0, *accumulate(self.shares.values())]
        step = tensor.shape[self.axis] // total
        return [self._piece(tensor, range(start * step, stop * step)) for start, stop in pairwise(bounds)]

    def undo(self, pieces: Sequence[Tensor]) -> Tensor:
        first = pieces[0]
        for piece in pieces:
            if len(piece.shape) <= self.axis or self._with_side(piece, 1) != self._with_side(first, 1):
                raise misshapen(piece, f"the sides of {first.name}")
        shape = self._with_side(first, sum(piece.shape[self.axis] for piece in pieces))
        periods = math.prod(shape[: self.axis])
        if periods > _MAX_LISTED_RUNS:
            return interleaved(first.name, shape, pieces, periods)
        sizes = [piece.count // periods for piece in pieces]
        runs = [
            (piece, range(period * size, (period + 1) * size))
            for period in range(periods)
            for piece, size in zip(pieces, sizes, strict=True)
        ]
        return joined(first.name, shape, runs)

    def _piece(self, tensor: Tensor, along_axis: range) -> Tensor:
        shape = self._with_side(tensor, len(along_axis))
        period = math.prod(tensor.shape[self.axis :])
        unit = period // tensor.shape[self.axis]
        span = range(along_axis.start * unit, along_axis.stop * unit)
        if tensor.count // period > _MAX_LISTED_RUNS:
            return strided(tensor.name, shape, tensor, period, span)
        starts = range(0, tensor.count, period)
        runs = [(tensor, range(start + span.start, start + span.stop)) for start in starts]
        return joined(tensor.name, shape, runs)

    def _with_side(self, tensor: Tensor, length: int) -> tuple[int, ...]:
        return (*tensor.shape[: self.axis], length, *tensor.shape[self.axis + 1 :])


def check_length(tensor: Tensor, axis: int, expected: int) -> None:
    has_that_length = bool(tensor.shape) and tensor.shape[axis] == expected
    if not has_that_length or not tensor.count or max(tensor.shape[1:], default=0) > MAX_ROW_ELEMENTS:
        raise misshapen(tensor, f"a side of {expected}")


def misshapen(tensor: Tensor, expected: str) -> HubconvError:
    return HubconvError(
        f"{tensor.name} has the shape {list(tensor.shape)}, where config.json implies {expected}.",
        "Check that the config belongs to these weights.",
    )
