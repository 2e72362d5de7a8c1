"""Refuses a model whose tensors contradict its config, and notes what else makes it unusual."""

import re
from collections.abc import Iterator, Sequence

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.models.comparison import MAX_MISSING, Differences
from hubconv_core.models.denoiser_fit import DenoiserFit
from hubconv_core.models.placement import Placement, class_in
from hubconv_core.phrases import Phrase
from hubconv_core.source.mlx_signs import is_saved_by_mlx
from hubconv_core.source.model import Part

_AS_THEY_ARE = Phrase("To convert the tensors as they are, with no check, use --for=native.")
_ADAPTER_TENSOR = re.compile(r"\.lora_(embedding_)?[AB]\b")


def check_source(part: Part, *, needs_layers: bool, has_base: bool = False) -> list[str]:
    """Gives notes for the user.

    `needs_layers` says that the target depends on what each tensor is. With `has_base`, a merge supplies
    what a denoiser lacks.
    """
    if part.is_diffusers and part.denoiser_fit and not part.sign_of_quantization:
        return _check_denoiser(part, part.denoiser_fit, has_base=has_base)
    if not part.is_transformers:
        return []
    if part.sign_of_quantization:
        return []
    _check_has_no_adapter(part, part.placement)
    placement = part.placement
    if placement is None:
        return []
    if not part.differences.are_faults:
        return list(_notes(part, placement))
    if not part.has_own_code:
        fault = _fault(part, placement, part.differences)
        raise HubconvError(fault, *_remedies(part, placement, part.differences))
    if needs_layers:
        raise HubconvError(
            f"{_fault(part, placement, part.differences)} The repo's own code builds another model, and "
            "hubconv never runs it.",
            Phrase("Use --to=bf16, or describe its layers in a file for --family (see docs/families.md)."),
        )
    return ["The repo's own code builds another model than its model type does, so it was not checked."]


def check_adapted(part: Part, adapter_name: str) -> None:
    """Refuses a model that an adapter's saved modules have left at odds with itself."""
    if part.placement and part.differences.are_faults:
        raise HubconvError(
            f"With the modules that {adapter_name} saved, {_fault(part, part.placement, part.differences)}",
            "Check that it is for this model. If tokens were added, save it with "
            "`save_embedding_layers=True`.",
        )


def _check_denoiser(part: Part, fit: DenoiserFit, *, has_base: bool) -> list[str]:
    """Refuses only what diffusers is sure to fail on, and warns of the rest."""
    _check_has_no_adapter(part, fit.placement)
    found = fit.differences
    notes = []
    if found.misshapen or (found.missing and not has_base):
        fault = _fault(part, fit.placement, found)
        if fit.is_sure_of_faults and not part.has_own_code:
            raise HubconvError(fault, *_remedies(part, fit.placement, found))
        notes.append(f"{fault} It was converted as it is, and diffusers may not load it.")
    elif found.unused:
        notes.append(_unused_note("diffusers", found.unused))
    if fit.blueprint.is_exact and part.match.guessed:
        name = fit.blueprint.model_type
        notes.append(f"The installed diffusers told which layers this {name} has. Test the result.")
    return notes


def _notes_on_unexplained(placement: Placement, names: Sequence[str]) -> Iterator[str]:
    """Tells tensors that transformers skips from those that may belong to an optional tower."""
    sub_models = placement.undescribed_configs
    if not sub_models:
        yield _unused_note("transformers", names)
        return
    if unchecked := [name for name in names if not placement.place_of(name)]:
        yield (
            f"hubconv does not know this model's {some_of(sub_models)}, so it did not check "
            f"{some_of(unchecked)}."
        )
    if unused := [name for name in names if placement.place_of(name)]:
        yield _unused_note("transformers", unused)


def _unused_note(library: str, names: Sequence[str]) -> str:
    return (
        f"{library} does not use {some_of(names)} with this config.json. If the model needs them, it "
        "computes something else without them."
    )


def _check_has_no_adapter(part: Part, placement: Placement | None) -> None:
    names = placement.unplaced if placement else part.checkpoint.tensors
    if not part.has_own_code and (found := [name for name in names if _ADAPTER_TENSOR.search(name)]):
        raise HubconvError(
            f"{part.weights.label} holds a LoRA that was never merged ({some_of(found)}), and that loaders "
            "would ignore.",
            "Save the model after peft's `merge_and_unload()`, or save the adapter alone and convert that.",
        )


def _fault(part: Part, placement: Placement, found: Differences) -> str:
    label = part.weights.label
    name = placement.class_name if placement.knows_class else placement.blueprint.model_type
    if found.stray_prefix:
        return (
            f"{label} has its model under the prefix {found.stray_prefix[:200]}, where {name} does not look."
        )
    if found.misshapen:
        return f"{label} does not fit config.json: {some_of(found.misshapen)}."
    # The search stops early if the config asks for a huge number of blocks.
    is_complete = len(found.missing) < MAX_MISSING
    missing = some_of(found.missing, 5) if is_complete else f"{found.missing[0]} and many more"
    return f"{label} lacks {missing}, which {name} needs with this config.json."


def _remedies(part: Part, placement: Placement, found: Differences) -> Iterator[str | Phrase]:
    heads = [each for each in placement.sections if each.is_expected and each.section.is_head]
    headless = next(
        (name for name, kind in placement.blueprint.classes.items() if not kind.base_prefix), None
    )
    lacks_only_head = all(
        any(name.endswith(tuple(head.section.slots)) for head in heads) for name in found.missing
    )
    if is_saved_by_mlx(part.weights.checkpoint):
        yield "It was saved by MLX, which keeps only what it computes with. Convert the original model."
    elif found.stray_prefix:
        yield "Save the model inside the wrapper with its own `save_pretrained`."
    elif found.misshapen:
        yield "Correct config.json, or restore the one that belongs to these weights."
    elif unlisted := sorted(set(part.weights.files) - part.weights.paths):
        yield f"Its index does not list {some_of(unlisted)}: restore the index, or delete it."
    elif lacks_only_head and headless:
        yield f'If it was saved without its head, set "architectures" to ["{headless}"] in config.json.'
    else:
        yield "Download the model again, or save it again with `save_pretrained`."
    yield _AS_THEY_ARE


def _notes(part: Part, placement: Placement) -> Iterator[str]:
    found = part.differences
    model_type = placement.blueprint.model_type
    if part.has_own_code:
        yield (
            f"The repo has model code of its own, which was not run. It was converted as transformers' "
            f"{model_type}, and that code may compute something else."
        )
    elif placement.class_name and not placement.knows_class:
        yield (
            f"config.json names {placement.class_name}, which hubconv does not know as a class of "
            f"{model_type}. It was converted as a {model_type}."
        )
    if placement.class_name != class_in(part.config):
        yield (
            f"config.json names {class_in(part.config)}, but the weights are those of a "
            f"{placement.class_name}."
        )
    if found.absent_towers:
        yield f"The source has no weights for {some_of(found.absent_towers)}, so only text will work."
    if found.unused and placement.knows_class:
        yield from _notes_on_unexplained(placement, found.unused)
    if placement.blueprint.is_exact:
        yield f"The installed transformers told which layers this {model_type} has. Test the result."
