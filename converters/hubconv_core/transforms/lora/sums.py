"""Adds plain LoRAs and differences to weights in float32 as they stream, so that the sum is rounded once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hubconv_core.dtypes import FULL_PRECISION, Bytes, Floats
from hubconv_core.errors import HubconvError
from hubconv_core.tensor import Computed, Reader, Tensor
from hubconv_core.tensor_views import Run, covering_rows
from hubconv_core.transforms.lora.layer import Layer
from hubconv_core.transforms.lora.slots import Slot, row_count


@dataclass(frozen=True)
class Term:
    """One addition to a tensor: `left @ right`, or `left` alone, times a factor and an optional alpha."""

    adapter: str
    slot: Slot
    factor: float
    left: Tensor
    right: Tensor | None = None
    alpha: Tensor | None = None
    # GPT-2's Conv1D stores [in, out].
    transposed: bool = False

    def settings(self) -> Sequence[object]:
        place = self.slot.weight_rows, self.slot.first_lora_row
        return place, self.factor, self.left, self.right, self.alpha, self.transposed

    @property
    def wholes(self) -> list[Tensor]:
        """Lists what it holds in memory. A difference may be as large as its weight, so that is streamed."""
        pair = [self.left, self.right] if self.right else []
        return [*pair, self.alpha] if self.alpha else pair

    def overlap(self, elements: range, columns: int) -> tuple[range, range]:
        """Gives those of a weight's elements that it changes, and their places in its own result."""
        rows = self.slot.weight_rows
        touched = range(max(elements.start, rows.start * columns), min(elements.stop, rows.stop * columns))
        shift = (self.slot.first_lora_row - rows.start) * columns
        return touched, range(touched.start + shift, touched.stop + shift)

    def values(self, reader: Reader, elements: range, columns: int) -> Floats:
        if self.right is None:
            product = self.left.values(reader, elements)
        else:
            needed, within = covering_rows(elements, columns)
            rows = slice(needed.start, needed.stop)
            left = reader.whole_values(self.left).reshape(self.left.shape[0], -1)
            right = reader.whole_values(self.right).reshape(self.right.shape[0], -1)
            product = (right.T[rows] @ left.T if self.transposed else left[rows] @ right).ravel()[within]
        factor = self.factor * (float(reader.whole_values(self.alpha)[0]) if self.alpha else 1)
        result: Floats = product * np.float32(factor)
        if not np.isfinite(result).all():
            raise HubconvError(
                f"{self.left.name} in {self.adapter} gives NaN or infinity.", "That LoRA is damaged."
            )
        return result


class _Baked(Computed):
    dtype = "F32"

    def __init__(self, base: Tensor, terms: Sequence[Term]) -> None:
        self._base = base
        self._terms = terms
        self._columns = base.count // base.shape[0]
        self.wholes = [tensor for term in terms for tensor in term.wholes]

    def settings(self) -> Sequence[object]:
        return "baked", self._base, [term.settings() for term in self._terms]

    def inputs(self, elements: range) -> Iterator[Run]:
        yield self._base, elements
        for term in self._terms:
            _, own = term.overlap(elements, self._columns)
            if own and term.right is None:
                yield term.left, own

    def read(self, reader: Reader, elements: range) -> Bytes:
        values = np.array(self._base.values(reader, elements))
        for tensor in self.wholes:
            reader.whole(tensor)  # Declared, so read even where no row of this chunk needs it.
        for term in self._terms:
            touched, own = term.overlap(elements, self._columns)
            if touched:
                with np.errstate(over="ignore", invalid="ignore"):
                    delta = term.values(reader, own, self._columns)
                values[touched.start - elements.start : touched.stop - elements.start] += delta
        return values.view(np.uint8)


def with_terms(tensor: Tensor, terms: Sequence[Term]) -> Tensor:
    return replace(tensor, dtype=tensor.dtype.replace("F64", "F32"), computed=_Baked(tensor, terms))


def terms_of(layer: Layer, roles: Sequence[str]) -> Iterator[tuple[Tensor, Term]]:
    """Yields what these of the layer's tensors add, each with the weight or bias that it is added to."""
    adapter = layer.adapter
    given = layer.change.tensors
    for slot in layer.slots:
        weight = slot.weight
        for role in [role for role in roles if role in given]:
            term = Term(adapter.name, slot, adapter.strength, given[role])
            if role.startswith("up"):
                term = replace(term, factor=adapter.strength * _factor(layer), alpha=given.get("alpha"))
            if role == "up":
                term = replace(term, right=given["down"], transposed=layer.is_transposed)
            target = weight if role in ("up", "diff") else slot.bias
            if target is None or not _fits(term, target, row_count(layer.slots)):
                raise HubconvError(
                    f"{term.left.name} in {adapter.name} does not fit {weight.name} {list(weight.shape)}.",
                    "Check that the LoRA is for this model and size.",
                )
            yield target, term


def _factor(layer: Layer) -> float:
    change = layer.change
    stated = layer.adapter.settings.scaling(change.module, change.rank)
    # An alpha tensor takes the place of the stated alpha, and is applied when it is read.
    return 1 / change.rank if "alpha" in change.tensors else stated


def _fits(term: Term, target: Tensor, rows: int) -> bool:
    if target.dtype not in FULL_PRECISION or target.shape[:1] != term.slot.weight.shape[:1]:
        return False
    if not (target.count and term.left.count and term.left.shape):
        return False
    if term.slot.is_transposed and not term.transposed:
        return False
    is_whole = len(term.slot.weight_rows) == target.shape[0] == rows
    # A table may be flat in one naming and have rows in the other.
    is_only_reshaped = term.left.count == target.count and (_is_vector(term.left) or _is_vector(target))
    if term.right is None and is_whole and is_only_reshaped:
        return True
    last = term.right or term.left
    shape = (term.left.shape[0], last.count // last.shape[0])
    return (shape[::-1] if term.transposed else shape) == (rows, target.count // target.shape[0])


def _is_vector(tensor: Tensor) -> bool:
    return max(tensor.shape) == tensor.count
