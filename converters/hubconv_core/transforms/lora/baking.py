"""Adds LoRAs to weights in float32 as they stream, so that a target rounds the sum once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hubconv_core.dtypes import FULL_PRECISION, Bytes, Floats
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Part
from hubconv_core.tensor import Computed, Reader, Tensor
from hubconv_core.tensor_views import Run, covering_rows
from hubconv_core.transforms.lora.adapter import Adapter, Change
from hubconv_core.transforms.lora.addresses import Addresses, Slot
from hubconv_core.transforms.lora.methods import changed_by_method, is_plain, is_transposed


@dataclass(frozen=True)
class _Term:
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

    def rows(self, reader: Reader, start: int, stop: int) -> Floats:
        left = reader.whole_values(self.left).reshape(self.left.shape[0], -1)
        if self.right is None:
            product = left[start:stop]
        else:
            right = reader.whole_values(self.right).reshape(self.right.shape[0], -1)
            product = right.T[start:stop] @ left.T if self.transposed else left[start:stop] @ right
        factor = self.factor * (float(reader.whole_values(self.alpha)[0]) if self.alpha else 1)
        result: Floats = product * np.float32(factor)
        if not np.isfinite(result).all():
            raise HubconvError(
                f"{self.left.name} in {self.adapter} gives NaN or infinity.", "That LoRA is damaged."
            )
        return result


class _Baked(Computed):
    dtype = "F32"

    def __init__(self, base: Tensor, terms: Sequence[_Term]) -> None:
        self._base = base
        self._terms = terms
        self.wholes = [tensor for term in terms for tensor in (term.left, term.right, term.alpha) if tensor]

    def settings(self) -> Sequence[object]:
        return "baked", self._base, [term.settings() for term in self._terms]

    def inputs(self, elements: range) -> Iterator[Run]:
        yield self._base, elements

    def read(self, reader: Reader, elements: range) -> Bytes:
        values = np.array(self._base.values(reader, elements))
        columns = self._base.count // self._base.shape[0]
        for tensor in self.wholes:
            reader.whole(tensor)  # Declared, so read even where no row of this chunk needs it.
        for term in self._terms:
            rows = term.slot.weight_rows
            touched = range(
                max(elements.start, rows.start * columns), min(elements.stop, rows.stop * columns)
            )
            if touched:
                needed, within = covering_rows(touched, columns)
                shift = term.slot.first_lora_row - rows.start
                with np.errstate(over="ignore", invalid="ignore"):
                    delta = term.rows(reader, needed.start + shift, needed.stop + shift)
                place = slice(touched.start - elements.start, touched.stop - elements.start)
                values[place] += delta.reshape(-1)[within]
        return values.view(np.uint8)


def bake(parts: Sequence[Part], adapter: Adapter) -> list[Part]:
    """Gives the parts with each of the adapter's changes made."""
    addresses = Addresses(parts)
    terms: dict[Part, dict[Tensor, list[_Term]]] = defaultdict(lambda: defaultdict(list))
    others: dict[Part, dict[str, Tensor]] = defaultdict(dict)
    readings = [(change, addresses.find(change.saved_as or change.module)) for change in adapter.changes]
    if unmatched := [change.module for change, found in readings if not found]:
        raise HubconvError(
            f"{len(unmatched):,} of the {len(readings):,} layers of {adapter.name} match no weight that "
            f"is being converted: {some_of(unmatched)}.",
            "Check that it is for this model, and convert every component that it changes.",
        )
    for change, found in readings:
        if len(found) > 1:
            raise HubconvError(
                f"{change.module} in {adapter.name} fits {some_of(s[0].part.weights.label for s in found)}.",
                Phrase("Convert one at a time, with --component."),
            )
        slots = found[0]
        if is_plain(adapter, change):
            for tensor, term in _terms(adapter, change, slots):
                terms[term.slot.part][tensor].append(term)
        else:
            others[slots[0].part].update(
                {each.name: each for each in changed_by_method(adapter, change, slots)}
            )
    changed = {*terms, *others}
    return [_with_changes(part, terms[part], others[part]) if part in changed else part for part in parts]


def _with_changes(part: Part, terms: dict[Tensor, list[_Term]], others: dict[str, Tensor]) -> Part:
    baked = {
        tensor.name: replace(tensor, dtype=tensor.dtype.replace("F64", "F32"), computed=_Baked(tensor, own))
        for tensor, own in terms.items()
    }
    return part.with_tensors({**part.checkpoint.tensors, **baked, **others})


def _terms(adapter: Adapter, change: Change, slots: Sequence[Slot]) -> Iterator[tuple[Tensor, _Term]]:
    given = change.tensors
    rows = sum(len(slot.weight_rows) for slot in slots)
    for slot in slots:
        weight = slot.weight
        bias = slot.part.checkpoint.tensors.get(weight.name.removesuffix("weight") + "bias")
        for role in [role for role in ("up", "up_bias", "diff", "diff_b") if role in given]:
            term = _Term(adapter.name, slot, adapter.strength, given[role])
            if role.startswith("up"):
                term = replace(
                    term, factor=adapter.strength * _factor(adapter, change), alpha=given.get("alpha")
                )
            if role == "up":
                term = replace(term, right=given["down"], transposed=is_transposed(adapter, change, slot))
            target = weight if role in ("up", "diff") else bias
            if target is None or not _fits(term, target, rows):
                raise HubconvError(
                    f"{term.left.name} in {adapter.name} does not fit {weight.name} {list(weight.shape)}.",
                    "Check that the LoRA is for this model and size.",
                )
            yield target, term


def _factor(adapter: Adapter, change: Change) -> float:
    stated = adapter.settings.scaling(change.module, change.rank)
    # An alpha tensor takes the place of the stated alpha, and is applied when it is read.
    return 1 / change.rank if "alpha" in change.tensors else stated


def _fits(term: _Term, target: Tensor, rows: int) -> bool:
    if target.dtype not in FULL_PRECISION or target.shape[:1] != term.slot.weight.shape[:1]:
        return False
    if not (target.count and term.left.count and term.left.shape):
        return False
    last = term.right or term.left
    shape = (term.left.shape[0], last.count // last.shape[0])
    return (shape[::-1] if term.transposed else shape) == (rows, target.count // target.shape[0])
