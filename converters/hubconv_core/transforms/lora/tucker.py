"""Undoes the Tucker decomposition in which LyCORIS and PEFT may store a convolution's change."""

from collections.abc import Iterator, Sequence

import numpy as np

from hubconv_core.dtypes import Bytes
from hubconv_core.tensor import Computed, Reader, Tensor
from hubconv_core.tensor_views import Run


class _WithCore(Computed):
    """It is as small as a LoRA's down matrix, and is read whole."""

    dtype = "F32"

    def __init__(self, core: Tensor, right: Tensor) -> None:
        self._core = core
        self._right = right
        self.wholes = (core, right)

    def settings(self) -> Sequence[object]:
        return "with core", self._core, self._right

    def inputs(self, elements: range) -> Iterator[Run]:
        yield from ()

    def read(self, reader: Reader, elements: range) -> Bytes:
        core = reader.whole_values(self._core).reshape(*self._core.shape[:2], -1)
        right = reader.whole_values(self._right).reshape(self._right.shape[0], -1)
        with np.errstate(all="ignore"):
            product = right.T @ core
        return product.ravel()[elements.start : elements.stop].view(np.uint8)


def with_core(core: Tensor, right: Tensor) -> Tensor | None:
    """Joins [rank, rank, *kernel] and [rank, inputs] to [rank, inputs, *kernel], if they fit together."""
    if min(len(core.shape), len(right.shape)) < 2 or not (core.count and right.count):
        return None
    if right.count != core.shape[1] * right.shape[1] or right.shape[0] != core.shape[1]:
        return None
    shape = (core.shape[0], right.shape[1], *core.shape[2:])
    return Tensor(right.name, "F32", shape, right.extent, _WithCore(core, right))
