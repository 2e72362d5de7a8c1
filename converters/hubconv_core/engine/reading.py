"""Reads tensors' values into memory, on all cores and with the ranges of a Hub file fetched ahead."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from hubconv_core.dtypes import NUMPY_INTEGERS, Bytes, Floats, to_float32
from hubconv_core.engine.prefetch import FetchPlan, Prefetcher
from hubconv_core.engine.workers import Task, default_threads, run_tasks
from hubconv_core.tensor import Reader, Tensor

Watch = Callable[[], None]


def read_chunks(
    tensors: Sequence[Tensor], take: Callable[[Tensor, range, Bytes], None], watch: Watch
) -> None:
    """Gives `take` each chunk once, from any thread. `watch` runs in the caller's, and may raise to stop."""
    in_order = sorted(tensors, key=lambda tensor: tensor.position)
    fetcher = Prefetcher(FetchPlan([extent for each in in_order for extent in each.planned_reads()]), None)

    def read(tensor: Tensor, reader: Reader, elements: range) -> None:
        take(tensor, elements, tensor.read(reader, elements))

    def tasks() -> Iterator[Task]:
        for tensor in in_order:
            reader = Reader(fetcher.read)
            for elements in tensor.chunks():
                yield partial(read, tensor, reader, elements)

    try:
        run_tasks(tasks(), default_threads(), watch, fetcher.close)
    finally:
        fetcher.close()


def read_values(tensors: Sequence[Tensor], watch: Watch) -> dict[Tensor, Floats]:
    """Gives each tensor whole, in float32. Integers keep their own type."""
    arrays = {each: np.empty(each.count, NUMPY_INTEGERS.get(each.read_dtype, "<f4")) for each in tensors}

    def take(tensor: Tensor, elements: range, raw: Bytes) -> None:
        array = arrays[tensor]
        is_integer = tensor.read_dtype in NUMPY_INTEGERS
        values = raw.view(array.dtype) if is_integer else to_float32(raw, tensor.read_dtype)
        array[elements.start : elements.stop] = values

    read_chunks(list(arrays), take, watch)
    return {tensor: array.reshape(tensor.shape) for tensor, array in arrays.items()}
