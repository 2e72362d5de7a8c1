"""Starts Numba, and loads or compiles a job's kernels, while the job waits for the network."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import numpy as np

from hubconv_core.dtypes import size_of
from hubconv_core.encoder import Chunk
from hubconv_core.plan import Item, PlannedFile


class WarmUp(AbstractContextManager["WarmUp"]):
    """Works on a thread of its own. It drops any failure, which the engine meets again and reports."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def start_numba(self) -> None:
        self._pool.submit(_run_smallest_kernel)

    def rehearse(self, files: Iterable[PlannedFile]) -> None:
        """Encodes zeros with each kind of encoder, in the order that the engine will need them."""
        kinds: dict[object, Item] = {}
        for file in files:
            for item in file.items:
                if item.specs and not item.kept:
                    kinds.setdefault((type(item.encoder), item.tensor.read_dtype, item.specs[0].dtype), item)
        for item in sorted(kinds.values(), key=lambda item: item.tensor.position):
            self._pool.submit(_encode_zeros, item)


def _run_smallest_kernel() -> None:
    from hubconv_core.kernels.peak import peak

    peak(np.zeros(1, np.uint16))


def _encode_zeros(item: Item) -> None:
    elements = next(item.tensor.chunks(item.encoder.rows_together))
    zeros = np.zeros(size_of(item.tensor.read_dtype, len(elements)), np.uint8)
    item.encoder.encode(Chunk(item.tensor, elements, zeros, peak=1.0))
