"""Bakes adapters into a model, one after another, with all that a PEFT folder brings along."""

from collections.abc import Sequence
from dataclasses import replace

from hubconv_core.errors import HubconvError
from hubconv_core.source.checking import check_adapted
from hubconv_core.source.model import Model, Part
from hubconv_core.transforms.lora.adapter import Adapter, Change
from hubconv_core.transforms.lora.baking import bake
from hubconv_core.transforms.lora.components import components_of
from hubconv_core.transforms.lora.fused_experts import with_expert_changes
from hubconv_core.transforms.lora.loaded_names import LoadedNames
from hubconv_core.transforms.lora.matching import match, notes_on_expert, notes_on_skipped, refuse_unmatched
from hubconv_core.transforms.lora.peft_files import with_adapters_files
from hubconv_core.transforms.lora.settings import MERGE_IT_YOURSELF
from hubconv_core.transforms.lora.whole_modules import (
    as_trained_class,
    with_replicated_layers,
    with_whole_modules,
)
from hubconv_core.units import counted


def baked_into(model: Model, adapters: Sequence[Adapter], *, denoisers_only: bool = False) -> Model:
    """With `denoisers_only`, the output will not hold the other components of an all-in-one file."""
    for adapter in adapters:
        main, *others = model.parts
        had_faults = main.differences.are_faults
        main, changes = _prepared(main, adapter)
        model = model.with_parts([main, *others])
        components = components_of(model, denoisers_only=denoisers_only)
        matches = match(components, replace(adapter, changes=changes))
        skipped = {each.module for each in changes} - {layer.change.module for layer in matches.layers}
        layers = {each.module for each in adapter.changes} - skipped
        layers.update(name.rpartition(".")[0] for name in adapter.saved)
        refuse_unmatched(matches, adapter, len(layers))
        place = f" of {adapter.usage.component}" if adapter.usage.component else ""
        changed = counted(len(layers), "layer")
        report = f"Baked {adapter.name} into {changed}{place} at strength {adapter.strength:g}."
        notes = [report, *notes_on_skipped(matches, adapter), *adapter.notes]
        notes += notes_on_expert(components, matches, adapter)
        model = model.with_parts(bake(model.parts, matches.layers), *notes)
        if adapter.peft_folder is not None and main.is_transformers:
            model = with_adapters_files(model, adapter.side_files, adapter.peft_folder, adapter.name)
        if adapter.saved and not had_faults:
            check_adapted(model.parts[0], adapter.name)
    return model


def _prepared(part: Part, adapter: Adapter) -> tuple[Part, list[Change]]:
    """Makes the changes that are not to one matrix, and gives the rest under the checkpoint's names."""
    if adapter.settings.values.get("layer_replication") and not part.placement:
        raise HubconvError(
            f"{adapter.name} repeats layers of a model that hubconv does not know.", MERGE_IT_YOURSELF
        )
    part = as_trained_class(with_replicated_layers(part, adapter), adapter)
    part, changes = with_whole_modules(part, adapter)
    if not part.placement:
        return part, changes
    names = LoadedNames(part)
    part, changes = with_expert_changes(part, replace(adapter, changes=changes), names)
    return part, [_as_saved(change, names) for change in changes]


def _as_saved(change: Change, names: LoadedNames) -> Change:
    weight = names.tensor_for(f"{change.module}.weight")
    return replace(change, saved_as=weight.name.removesuffix(".weight")) if weight else change
