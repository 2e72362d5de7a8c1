"""The rows of weights that one of a LoRA's layers stands for: a weight, a slice of one, or several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hubconv_core.dtypes import Bytes
from hubconv_core.source.model import Part
from hubconv_core.tensor import Computed, Reader, Tensor
from hubconv_core.tensor_views import Run, joined, stored_as


@dataclass(frozen=True)
class Slot:
    """Rows of a LoRA's result, and the rows of a weight that they are added to."""

    part: Part
    weight: Tensor
    weight_rows: range
    first_lora_row: int = 0
    # Whether the weight is stored as [in, out], although the LoRA's layer is a Linear.
    is_transposed: bool = False

    @property
    def lora_rows(self) -> range:
        return range(self.first_lora_row, self.first_lora_row + len(self.weight_rows))

    @property
    def bias(self) -> Tensor | None:
        if not self.weight.name.endswith("weight"):
            return None
        return self.part.checkpoint.tensors.get(self.weight.name.removesuffix("weight") + "bias")


def row_count(slots: Sequence[Slot]) -> int:
    return sum(len(slot.weight_rows) for slot in slots)


def is_whole_weight(slots: Sequence[Slot]) -> bool:
    return len(slots) == 1 and len(slots[0].weight_rows) == slots[0].weight.shape[0]


def cut(slots: Sequence[Slot], rows: range, first_lora_row: int = 0) -> list[Slot]:
    """Gives the slots for only these rows of the LoRA's layer, numbered from `first_lora_row`."""
    kept = []
    for slot in slots:
        start = max(rows.start, slot.lora_rows.start)
        stop = min(rows.stop, slot.lora_rows.stop)
        if start < stop:
            weight_rows = slot.weight_rows[start - slot.first_lora_row : stop - slot.first_lora_row]
            first = first_lora_row + start - rows.start
            kept.append(replace(slot, weight_rows=weight_rows, first_lora_row=first))
    return kept


def with_halves_swapped(slots: Sequence[Slot]) -> list[Slot]:
    rows = row_count(slots)
    half = rows // 2
    return [*cut(slots, range(half), rows - half), *cut(slots, range(half, rows))]


def run_of_rows(tensor: Tensor, rows: range) -> Run:
    columns = tensor.count // tensor.shape[0]
    return tensor, range(rows.start * columns, rows.stop * columns)


def gathered(slots: Sequence[Slot]) -> Tensor:
    """Gives the weight as the LoRA's trainer saw it."""
    first = slots[0].weight
    if is_whole_weight(slots):
        return first
    in_order = sorted(slots, key=lambda slot: slot.first_lora_row)
    runs = [run_of_rows(slot.weight, slot.weight_rows) for slot in in_order]
    return joined(first.name, (row_count(slots), *first.shape[1:]), runs)


def with_new_rows(weight: Tensor, new_rows: Sequence[tuple[range, Run]]) -> Tensor | None:
    """Gives the weight with each range of rows taken from its run. It is None if two ranges overlap."""
    dtype = weight.dtype.replace("F64", "F32")
    source, elements = new_rows[0][1]
    if len(new_rows) == 1 and len(elements) == source.count == weight.count:
        return replace(weight, dtype=dtype, computed=stored_as(source, dtype).computed)
    runs = []
    position = 0
    for rows, run in sorted(new_rows, key=lambda entry: entry[0].start):
        if rows.start < position:
            return None
        runs += [run_of_rows(weight, range(position, rows.start)), run]
        position = rows.stop
    runs.append(run_of_rows(weight, range(position, weight.shape[0])))
    result = joined(weight.name, weight.shape, [run for run in runs if run[1]])
    return replace(weight, dtype=dtype, computed=stored_as(result, dtype).computed)


class _Widened(Computed):
    dtype = "F32"

    def __init__(self, weight: Tensor, columns: int) -> None:
        self._weight = weight
        self._columns = columns
        self._old_columns = weight.count // weight.shape[0]

    def settings(self) -> Sequence[object]:
        return "widened", self._weight, self._columns

    def _old_position(self, position: int) -> int:
        row, column = divmod(position, self._columns)
        return row * self._old_columns + min(column, self._old_columns)

    def inputs(self, elements: range) -> Iterator[Run]:
        if old := range(self._old_position(elements.start), self._old_position(elements.stop)):
            yield self._weight, old

    def read(self, reader: Reader, elements: range) -> Bytes:
        values = np.zeros(len(elements), np.float32)
        is_old = np.arange(elements.start, elements.stop) % self._columns < self._old_columns
        for weight, run in self.inputs(elements):
            values[is_old] = weight.values(reader, run)
        return values.view(np.uint8)


def widened(weight: Tensor, inputs: int) -> Tensor:
    """Gives the weight that many input channels. The new ones are zeros."""
    wide = replace(weight, shape=(weight.shape[0], inputs, *weight.shape[2:]))
    computed = _Widened(weight, wide.count // wide.shape[0])
    return replace(wide, dtype=weight.dtype.replace("F64", "F32"), computed=computed)
