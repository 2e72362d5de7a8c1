"""Tensors that take or fill the same span of every period of another, such as every second row.

`tensor_views.joined` lists each run, which is too much for the million rows of a stack of experts.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from hubconv_core.dtypes import Bytes, size_of
from hubconv_core.tensor import CHUNK_ELEMENTS, Computed, Reader, Tensor
from hubconv_core.tensor_views import Run, covering_rows


def _count_in_spans(elements: int, period: int, span: range) -> int:
    """Counts how many of a tensor's first `elements` lie in the span of their period."""
    periods, rest = divmod(elements, period)
    return periods * len(span) + min(max(rest - span.start, 0), len(span))


class _Strided(Computed):
    """It reads the gaps too, so that the reads of its chunks are one run."""

    def __init__(self, tensor: Tensor, period: int, span: range) -> None:
        self._tensor = tensor
        self._period = period
        self._span = span
        self.dtype = tensor.read_dtype

    def settings(self) -> Sequence[object]:
        return "strided", self._tensor, self._period, self._span

    def inputs(self, elements: range) -> Iterator[Run]:
        yield self._tensor, range(self._origin(elements.start), self._origin(elements.stop))

    def read(self, reader: Reader, elements: range) -> Bytes:
        # A transposition asks for a whole matrix, and the gaps of that need not be in memory at once.
        step = max(CHUNK_ELEMENTS // len(self._span), 1) * len(self._span)
        result = np.empty(len(elements), f"u{size_of(self.dtype, 1)}")
        for start in range(0, len(elements), step):
            piece = elements[start : start + step]
            ((_, run),) = self.inputs(piece)
            periods, within_periods = covering_rows(run, self._period)
            values = np.empty((len(periods), self._period), result.dtype)
            values.ravel()[within_periods] = self._tensor.read(reader, run).view(result.dtype)
            _, within_spans = covering_rows(piece, len(self._span))
            result[start : start + step] = values[:, self._span.start : self._span.stop].ravel()[within_spans]
        return result.view(np.uint8)

    def _origin(self, element: int) -> int:
        periods, rest = divmod(element, len(self._span))
        # The gap before a span is read with the span's first element.
        return periods * self._period + (self._span.start + rest if rest else 0)


def strided(name: str, shape: tuple[int, ...], tensor: Tensor, period: int, span: range) -> Tensor:
    """Takes the elements at `span` from each `period` elements of the tensor."""
    return Tensor(name, tensor.dtype, shape, tensor.extent, _Strided(tensor, period, span))


class _Interleaved(Computed):
    dtype = "F32"

    def __init__(self, pieces: Sequence[Tensor], periods: int) -> None:
        self._pieces = pieces
        bounds = [0, *accumulate(piece.count // periods for piece in pieces)]
        self._spans = [range(start, stop) for start, stop in pairwise(bounds)]
        self._period = bounds[-1]

    def settings(self) -> Sequence[object]:
        return "interleaved", list(self._pieces), self._period

    def inputs(self, elements: range) -> Iterator[Run]:
        for piece, span in zip(self._pieces, self._spans, strict=True):
            start = _count_in_spans(elements.start, self._period, span)
            yield piece, range(start, _count_in_spans(elements.stop, self._period, span))

    def read(self, reader: Reader, elements: range) -> Bytes:
        periods, within = covering_rows(elements, self._period)
        result = np.empty((len(periods), self._period), np.float32)
        for (piece, run), span in zip(self.inputs(elements), self._spans, strict=True):
            values = np.empty(len(periods) * len(span), np.float32)
            start = run.start - periods.start * len(span)
            if run:
                values[start : start + len(run)] = piece.values(reader, run)
            result[:, span.start : span.stop] = values.reshape(len(periods), -1)
        return result.ravel()[within].view(np.uint8)


def interleaved(name: str, shape: tuple[int, ...], pieces: Sequence[Tensor], periods: int) -> Tensor:
    """Undoes `strided`: each of the `periods` holds an equal share of each piece in turn."""
    return Tensor(name, pieces[0].dtype, shape, pieces[0].extent, _Interleaved(pieces, periods))
