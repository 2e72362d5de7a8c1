"""Bakes PEFT's LoRAs on a layer's fused experts, whether the checkpoint holds them fused or one by one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import Floats
from hubconv_core.errors import HubconvError
from hubconv_core.models.blueprint import EXPERT_PIECES, numbers_in
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import edited
from hubconv_core.transforms.lora.adapter import Adapter, Change
from hubconv_core.transforms.lora.loaded_names import LoadedNames


@dataclass(frozen=True)
class _Fused:
    """A tensor of the loaded model, [experts, rows, columns], and the checkpoint's tensors that make it."""

    name: str
    shape: tuple[int, ...]
    # Each with the first of its rows, counted through all experts.
    pieces: Sequence[tuple[Tensor, int]]


def with_expert_changes(part: Part, adapter: Adapter, names: LoadedNames) -> tuple[Part, list[Change]]:
    """Bakes the changes that are to fused experts, and gives back the others."""
    changed: dict[str, Tensor] = {}
    others = []
    for change in adapter.changes:
        # PEFT wraps the module once for each of its tensors, so only the shapes tell which one is meant.
        module = change.module.replace(".base_layer", "")
        found = {kind: _fused(part, names, f"{module}.{kind}") for kind in EXPERT_PIECES}
        candidates = {kind: fused for kind, fused in found.items() if fused}
        if not candidates or change.tensors.keys() != {"up", "down"}:
            others.append(change)
            continue
        up = change.tensors["up"]
        down = change.tensors["down"]
        sides = sorted((up.shape[0], down.shape[-1]))
        fitting = [each for each in candidates.values() if sorted(each.shape[1:]) == sides]
        if len(fitting) != 1 or change.rank % fitting[0].shape[0] or len(up.shape) + len(down.shape) != 4:
            raise HubconvError(
                f"{change.module} in {adapter.name} does not fit exactly one tensor of those experts.",
                "Check that the LoRA is for this model and size.",
            )
        is_transposed = _is_transposed(fitting[0], up, candidates, adapter)
        changed.update(
            {each.name: each for each in _baked(fitting[0], adapter, change, is_transposed=is_transposed)}
        )
    return (part.with_tensors({**part.checkpoint.tensors, **changed}) if changed else part), others


def _fused(part: Part, names: LoadedNames, name: str) -> _Fused | None:
    sources = names.sources_of(name)
    if len(sources) == 1 and len(sources[0].shape) == 3:
        return _Fused(name, sources[0].shape, [(sources[0], 0)])
    if not sources or not part.expert_names or any(len(each.shape) != 2 for each in sources):
        return None
    order = [part.expert_names[position] for position in EXPERT_PIECES[name.rpartition(".")[2]]]
    rows, columns = sources[0].shape
    pieces = [
        (each, (numbers_in(each.name)[-1] * len(order) + order.index(each.name.split(".")[-2])) * rows)
        for each in sources
    ]
    return _Fused(name, (len(sources) // len(order), rows * len(order), columns), pieces)


def _is_transposed(fused: _Fused, up: Tensor, layer: dict[str, _Fused], adapter: Adapter) -> bool:
    """Tells whether each expert's change is `(up @ down).T`. Its shape shows that, unless it is square."""
    if fused.shape[1] != fused.shape[2]:
        return up.shape[0] != fused.shape[1]
    # Before 0.19, peft took every model's experts for [in, out].
    version = numbers_in(str(adapter.settings.values.get("peft_version")))
    if version[:2] < (0, 19):
        return True
    if {"gate_up_proj", "down_proj"} <= layer.keys():
        return layer["gate_up_proj"].shape[2] == 2 * layer["down_proj"].shape[1]
    return False


def _baked(fused: _Fused, adapter: Adapter, change: Change, *, is_transposed: bool) -> Iterator[Tensor]:
    experts, height, columns = fused.shape
    rank = change.rank // experts
    factor = adapter.strength * adapter.settings.scaling(fused.name, rank)
    wholes = [change.tensors["up"], change.tensors["down"]]
    for tensor, first_row in fused.pieces:

        def added(
            values: Floats, rows: slice, up: Floats, down: Floats, first_row: int = first_row
        ) -> Floats:
            owners, within = np.divmod(np.arange(rows.start, rows.stop) + first_row, height)
            for expert in np.unique(owners):
                left = up[:, expert::experts]
                right = down[expert * rank : (expert + 1) * rank]
                if is_transposed:
                    left, right = right.T, left.T
                values[owners == expert] += factor * (left[within[owners == expert]] @ right)
            return values

        label = ("experts", factor, fused.shape, first_row, is_transposed)
        yield edited(tensor, label, wholes, added, columns=columns)
