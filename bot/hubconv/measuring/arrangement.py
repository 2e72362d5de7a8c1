"""Finds where the elements of each of llama.cpp's tensors lie in the saved ones.

A GGUF has other names, reordered heads, and cut or stacked matrices. So the saved matrices are replaced by
stand-ins whose elements are their own serial numbers, and those go through the conversion.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from hubconv.measuring.subject import CannotRun
from hubconv_core.dtypes import FULL_PRECISION, Bytes
from hubconv_core.errors import HubconvError
from hubconv_core.loaders.llama_cpp.architectures import architecture_for
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.own_tensors import own_tensors
from hubconv_core.loaders.llama_cpp.prediction_layers import take_prediction_layers
from hubconv_core.loaders.llama_cpp.tensor_names import only_moved, with_gguf_names
from hubconv_core.models.imatrix_names import CYCLED_HEADS, EMBEDDING_ENTRY, own_entries_for
from hubconv_core.source.model import Part
from hubconv_core.tensor import CHUNK_ELEMENTS, Computed, Reader, Tensor
from hubconv_core.tensor_views import stack_of, with_transposed_matrices
from hubconv_core.writers.importance import language_blocks_of

_NUMBERS = "I64"
Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Side:
    """The rows or the columns of one of llama.cpp's matrices."""

    # Whether they are columns of the saved matrix, and which of its columns or rows each one is.
    are_saved_columns: bool
    places: Numbers


@dataclass(frozen=True)
class Matrix:
    saved: str
    # Its number in the saved tensor, if that is a stack.
    expert: int
    rows: Side
    columns: Side


class Arrangement:
    def __init__(self, part: Part) -> None:
        self.part = part
        tensors = part.checkpoint.tensors
        matrices = [each for each in tensors.values() if len(each.shape) > 1 and each.dtype in FULL_PRECISION]
        # In this order, the experts of a layer are evenly spaced.
        self._saved = sorted(matrices, key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(9), each.name))
        self._starts = [0, *accumulate(each.count for each in self._saved)]
        stand_ins = {
            each.name: replace(each, dtype=_NUMBERS, computed=_Counting(start))
            for each, start in zip(self._saved, self._starts, strict=False)
        }
        arranged = _as_llama_cpp_has_them(part, {**tensors, **stand_ins})
        self.tensors = {
            name: each
            for name, each in arranged.items()
            if each.read_dtype == _NUMBERS and each.computed and len(each.shape) in (2, 3) and each.count
        }
        if not any(name.startswith("blk.") for name in self.tensors):
            raise CannotRun(f"hubconv cannot give the layers of {part.weights.label} llama.cpp's names.")

    def saved_name(self, name: str) -> str:
        return self._saved[self._index_of(self._first_number(name, 0))].name

    def matrices(self, name: str) -> Iterator[Matrix]:
        """Yields the tensor's one matrix, or each expert's. They are all arranged alike."""
        tensor = self.tensors[name]
        first_row, first_column = _edges_of(tensor)
        count = tensor.shape[0] if len(tensor.shape) == 3 else 1
        stride = self._first_number(name, 1) - int(first_row[0]) if count > 1 else 0
        for number in range(count):
            index = self._index_of(int(first_row[0]) + number * stride)
            saved = self._saved[index]
            shift = number * stride - self._starts[index]
            expert = int(first_row[0] + shift) // (saved.shape[-2] * saved.shape[-1])
            down = np.unravel_index(first_column + shift, saved.shape)[-2:]
            across = np.unravel_index(first_row + shift, saved.shape)[-2:]
            if across[0].min() == across[0].max():
                rows = Side(are_saved_columns=False, places=down[0])
                columns = Side(are_saved_columns=True, places=across[1])
            else:
                rows = Side(are_saved_columns=True, places=down[1])
                columns = Side(are_saved_columns=False, places=across[0])
            yield Matrix(saved.name, expert, rows, columns)

    def _first_number(self, name: str, matrix: int) -> int:
        tensor = self.tensors[name]
        rows, columns = tensor.shape[-2:]
        start = matrix * rows * columns
        return int(tensor.read(Reader(), range(start, start + columns)).view(np.int64)[0])

    def _index_of(self, number: int) -> int:
        return bisect_right(self._starts, number) - 1


class _Counting(Computed):
    dtype = _NUMBERS

    def __init__(self, start: int) -> None:
        self._start = start

    def settings(self) -> Sequence[object]:
        return "counting", self._start

    def inputs(self, elements: range) -> Iterable[tuple[Tensor, range]]:
        return ()

    def read(self, reader: Reader, elements: range) -> Bytes:
        numbers = np.arange(self._start + elements.start, self._start + elements.stop, dtype=np.int64)
        return numbers.view(np.uint8)


def _edges_of(tensor: Tensor) -> tuple[Numbers, Numbers]:
    """Gives the first row and the first column of the tensor's first matrix."""
    rows, columns = tensor.shape[-2:]
    reader = Reader()
    step = max(CHUNK_ELEMENTS // columns, 1) * columns
    firsts = []
    for start in range(0, rows * columns, step):
        numbers = tensor.read(reader, range(start, min(start + step, rows * columns))).view(np.int64)
        if not start:
            first_row = numbers[:columns].copy()
        firsts.append(numbers[::columns].copy())
    return first_row, np.concatenate(firsts)


def _as_llama_cpp_has_them(part: Part, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    with suppress(HubconvError):
        config = ModelConfig(part.config)
        architecture = architecture_for(config).from_config(config)
        own = own_tensors(tensors, architecture)
        take_prediction_layers(own, architecture)
        named = with_gguf_names(
            architecture.prepared(own.body), architecture.known_names(), architecture.kind
        )
        return only_moved(named.values(), architecture)
    return _by_usual_names(part, tensors)


def _by_usual_names(part: Part, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Names the matrices of a model that hubconv does not write as GGUF. Other formats find them so."""
    blocks = language_blocks_of(part)
    if blocks is None:
        return {}
    found: dict[str, dict[int | None, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        place = blocks.layer_of(name)
        roles = own_entries_for(place.layer) if place and tensor.dtype == _NUMBERS else ()
        if place is None or not roles:
            continue
        cycled = CYCLED_HEADS.get(place.layer)
        # Its entry would be read in llama.cpp's order of heads.
        if cycled and blocks.has_layer(place.block, cycled.beside):
            continue
        if len(tensor.shape) == 3 and part.has_transposed_experts:
            tensor = with_transposed_matrices(tensor)
        found[f"blk.{place.block}.{roles[0]}.weight"].setdefault(place.expert, tensor)
    named = {name: each.get(None) or _stacked(name, each) for name, each in found.items()}
    return named | ({EMBEDDING_ENTRY: tensors[blocks.embedding]} if blocks.embedding else {})


def _stacked(name: str, experts: Mapping[int | None, Tensor]) -> Tensor:
    return stack_of(name, [experts[number] for number in range(len(experts))])
