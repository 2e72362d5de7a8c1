"""Pairs each of an adapter's layers with its weight, and reports or refuses those that have none."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.models.noise_levels import NoiseLevel
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Part
from hubconv_core.transforms.head_order import has_interleaved_heads
from hubconv_core.transforms.lora.adapter import Adapter, Change
from hubconv_core.transforms.lora.addresses import Address, Addresses
from hubconv_core.transforms.lora.components import Component
from hubconv_core.transforms.lora.layer import Layer

_MAX_LISTED = 40
_BLOCK_NUMBER = re.compile(r"(?<=[._])\d+(?=[._])")
_SKIP = Phrase("To bake the rest, add --skip-unmatched.")


@dataclass(frozen=True)
class Matches:
    layers: list[Layer]
    # The modules that the model lacks.
    unmatched: list[str]
    # The keys for a bias that a module of the model lacks.
    without_bias: list[str]


def match(components: Sequence[Component], adapter: Adapter) -> Matches:
    modules = [change.saved_as or change.module for change in adapter.changes]
    addresses = Addresses(components, _main_components(components, adapter), modules)
    matches = Matches([], [], [])
    for module, change in zip(modules, adapter.changes, strict=True):
        found = addresses.find(module)
        if not found:
            matches.unmatched.append(change.module)
            continue
        layer = Layer(adapter, change, _only(found, adapter, change).slots)
        if "diff_b" in change.tensors and not all(slot.bias for slot in layer.slots):
            matches.without_bias.append(change.tensors["diff_b"].name)
            rest = {role: tensor for role, tensor in change.tensors.items() if role != "diff_b"}
            layer = replace(layer, change=replace(change, tensors=rest))
        if layer.change.tensors:
            matches.layers.append(layer)
    for part in {slot.part for layer in matches.layers for slot in layer.slots}:
        _refuse_interleaved_heads(part, adapter)
    return matches


def _refuse_interleaved_heads(part: Part, adapter: Adapter) -> None:
    if has_interleaved_heads(part):
        raise HubconvError(
            f"{part.weights.label} has q, k and v in the order of their heads, and {adapter.name} may not.",
            Phrase("Convert it --for=comfyui, which stacks them as LoRAs expect."),
        )


def refuse_unmatched(matches: Matches, adapter: Adapter, layers_baked: int) -> None:
    """Refuses a LoRA that would be baked in part, unless the user allows it, or would not be baked at all."""
    if layers_baked and adapter.skips_unmatched:
        return
    remedy = _SKIP if layers_baked else Phrase("--skip-unmatched would leave nothing to bake.")
    if matches.unmatched:
        layers = "the one layer"
        if len(adapter.changes) > 1:
            layers = f"{len(matches.unmatched):,} of the {len(adapter.changes):,} layers"
        raise HubconvError(
            f"For {layers} of {adapter.name}, the keys match no weight that is being converted: "
            f"{some_of(matches.unmatched)}.",
            "Check that it is for this model, and convert every component that it changes.",
            remedy,
        )
    if matches.without_bias:
        raise HubconvError(
            f"{some_of(matches.without_bias)} in {adapter.name} does not fit: the layer has no bias.",
            "Check that it is for this model.",
            remedy,
        )


def notes_on_skipped(matches: Matches, adapter: Adapter) -> list[str]:
    skipped = [*matches.unmatched, *matches.without_bias, *adapter.stray_keys]
    if not skipped:
        return []
    listed = skipped
    if len(skipped) > _MAX_LISTED:
        # A text encoder's hundreds of layers are a few names, repeated in each block.
        counts = Counter(_BLOCK_NUMBER.sub("*", name) for name in skipped)
        examples = {_BLOCK_NUMBER.sub("*", name): name for name in skipped}
        listed = [f"{kind} ({count:,})" if count > 1 else examples[kind] for kind, count in counts.items()]
    shown = some_of(listed, 2 * _MAX_LISTED)
    return [f"Skipped what matches no weight in {adapter.name} ({len(skipped):,} in all): {shown}."]


def notes_on_expert(components: Sequence[Component], matches: Matches, adapter: Adapter) -> list[str]:
    """Says which expert a LoRA's file name chose, or warns that it is named for the other one."""
    if adapter.noise_level is None or adapter.usage.component:
        return []
    changed = {slot.part for layer in matches.layers for slot in layer.slots}
    experts = [each for each in components if each.part in changed and set(each.names) & set(NoiseLevel)]
    if len(experts) != 1:
        return []
    name = experts[0].names[0]
    if adapter.noise_level not in experts[0].names:
        return [f"{adapter.name} is named for the {adapter.noise_level}-noise expert, but went into {name}."]
    if sum(each.is_main for each in components) > 1:
        return [f"{adapter.name} went into {name}, since it is named for that expert."]
    return []


def _main_components(components: Sequence[Component], adapter: Adapter) -> list[Component]:
    wanted = adapter.usage.component
    if wanted is None:
        return [each for each in components if each.is_main]
    spellings = {wanted.lower(), wanted.lower().replace("-", "_")}
    if named := [each for each in components if spellings.intersection(each.names)]:
        return named
    raise HubconvError(
        f"{adapter.name} is to go into {wanted}, which is not among what is being converted.",
        f"Choose among: {some_of((each.names[0] for each in components), 12)}.",
    )


def _only(found: Sequence[Address], adapter: Adapter, change: Change) -> Address:
    if len(found) > 1 and adapter.noise_level:
        found = [each for each in found if adapter.noise_level in each.component.names] or found
    if len(found) > 1 and adapter.usage.was_accepted:
        prefix = change.module.removeprefix("base_model.model.").replace(".", "_")
        found = [each for each in found if prefix.startswith(f"{each.component.names[0]}_")] or found
    if len(found) == 1:
        return found[0]
    names = list(dict.fromkeys(each.component.names[0] for each in found))
    if len(names) == 1:
        raise HubconvError(
            f"{change.module} in {adapter.name} fits {some_of(each.slots[0].weight.name for each in found)}.",
            "Remove all but one of them from the model.",
        )
    raise HubconvError(
        f"{adapter.name} does not say which component it is for: {change.module} fits {some_of(names)}.",
        Phrase(
            "Name the component after the LoRA, as in --lora={} or --lora={}.",
            f"SOURCE:{names[0]}",
            f"SOURCE:0.8:{names[1]}",
        ),
        Phrase("Or convert one at a time, with --component."),
    )
