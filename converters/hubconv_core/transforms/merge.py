"""Lays a fine-tune over its base."""

from collections.abc import Container, Iterable
from dataclasses import replace

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.models.prefixes import (
    USUAL_PREFIX,
)
from hubconv_core.models.recognition import recognise
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model, Part
from hubconv_core.tensor import Checkpoint
from hubconv_core.tensor_views import by_new_name, stored_as
from hubconv_core.transforms.all_in_one import other_component_names
from hubconv_core.transforms.comfy_names import as_comfyui_denoiser, under_prefix, with_markers
from hubconv_core.transforms.comfy_settings import check_settings, markers_ruled_out, with_config_metadata
from hubconv_core.transforms.completeness import check_completeness
from hubconv_core.transforms.dequantize import QUANTIZER_SUFFIXES, dequantized
from hubconv_core.transforms.fused_copies import without_fused_copies
from hubconv_core.transforms.name_table import NameTable
from hubconv_core.transforms.renaming import repaired, to_original_names
from hubconv_core.units import counted

_RESTORED = ("F32", "F16", "BF16")


def merged_onto(model: Model, base: Model) -> Model:
    """Gives the fine-tune's denoiser under ComfyUI's names, with the base's tensors where it has none."""
    if len(model.primary_parts) > 1 or len(base.primary_parts) > 1:
        raise HubconvError(
            Phrase("--onto merges one denoiser onto one."),
            Phrase("Choose them with --component, and with the base's URL."),
        )
    (tuned,) = model.primary_parts
    (old,) = base.primary_parts
    if tuned.is_transformers or old.is_transformers:
        raise HubconvError(
            Phrase("--onto is for a denoiser and its checkpoint, not for a transformers model."),
            "Leave it out.",
        )
    if old.match.is_text_encoder:
        return _merged_text_encoder(model, tuned, dequantized(old), base.name)
    notes = [*check_settings(tuned), *check_settings(old)]
    old = without_fused_copies(dequantized(old), notes)
    old = with_config_metadata(as_comfyui_denoiser(old))
    tuned = _spelled_like(as_comfyui_denoiser(without_fused_copies(tuned, notes)), old)
    old = _without_markers(old, markers_ruled_out(tuned))
    checkpoint, report = _merge(tuned.checkpoint, old, base.name)
    match = recognise(checkpoint.tensors, {}, None if tuned.match.guessed else tuned.family)
    was_quantized = tuned.was_quantized or old.was_quantized
    merged = with_markers(replace(tuned, checkpoint=checkpoint, match=match, was_quantized=was_quantized))
    notes += check_completeness(merged, is_merged=True)
    return model.with_parts([merged], report, *notes)


def _merged_text_encoder(model: Model, tuned: Part, old: Part, base_name: str) -> Model:
    """Merges under the names that the two have, since ComfyUI finds no text encoder behind a prefix."""
    checkpoint, report = _merge(tuned.checkpoint, old, base_name)
    was_quantized = tuned.was_quantized or old.was_quantized
    merged = replace(tuned, checkpoint=checkpoint, match=old.match, was_quantized=was_quantized)
    return model.with_parts([merged], report)


def _spelled_like(tuned: Part, base: Part) -> Part:
    """Gives the fine-tune's tensors the base's names, wherever the two are names of one tensor."""
    family = tuned.family if base.match.guessed else base.family
    tensors = tuned.checkpoint.tensors
    bare = under_prefix(tensors)
    beside = [(name, tensor) for name, tensor in tensors.items() if not name.startswith(USUAL_PREFIX)]
    base_names = {family.as_comfyui_spells(name): name for name in under_prefix(base.checkpoint.tensors)}

    def base_has(names: Iterable[str]) -> bool:
        return all(family.as_comfyui_spells(name) in base_names for name in names)

    # A few layers have no signature to tell their naming, so the base's table must.
    if not tuned.match.is_denoiser and family.has_name_table:
        table = NameTable(family, [*bare, *base_names])
        if not base_has(bare) and base_has(table.original(name) or "" for name in bare):
            bare = to_original_names(bare, family, table)
    inside = [
        (USUAL_PREFIX + base_names.get(family.as_comfyui_spells(name), name), tensor)
        for name, tensor in repaired(bare, family).items()
    ]
    return tuned.with_tensors(by_new_name([*inside, *beside]))


def _without_markers(base: Part, markers: Container[str]) -> Part:
    tensors = base.checkpoint.tensors
    return base.with_tensors(
        {name: tensor for name, tensor in tensors.items() if name.removeprefix(USUAL_PREFIX) not in markers}
    )


def _merge(tuned: Checkpoint, base_part: Part, base_name: str) -> tuple[Checkpoint, str]:
    """Returns the result, and a report of what came from where."""
    base = base_part.checkpoint
    shared = [name for name in tuned.tensors if name in base.tensors]
    if not shared:
        examples = " and ".join(next(iter(side.tensors), "none") for side in (tuned, base))
        raise HubconvError(
            f"The fine-tune shares no tensor names with {base_name}; theirs look like {examples}.",
            Phrase("Check that --onto is the model that it was trained from."),
        )
    tensors = dict(tuned.tensors)
    restored = 0
    for name in shared:
        new = tuned.tensors[name]
        old = base.tensors[name]
        if new.shape != old.shape:
            raise HubconvError(
                f"{name} has shape {list(new.shape)} in the fine-tune and {list(old.shape)} in {base_name}.",
                Phrase("Check that --onto is the model that it was trained from, and is not packed."),
            )
        # A quantized base does not say what the layer's dtype was.
        if (
            new.dtype != old.dtype
            and old.dtype in _RESTORED
            and new.dtype in (*_RESTORED, "F64")
            and not old.computed
        ):
            tensors[name] = stored_as(new, old.dtype)
            restored += 1
    # The base's scales for a replaced weight would be applied to the new one.
    stale = {
        name.removesuffix("weight") + suffix
        for name in shared
        if name.endswith("weight")
        for suffix in QUANTIZER_SUFFIXES
    }
    copied = {
        name: tensor for name, tensor in base.tensors.items() if name not in tensors and name not in stale
    }
    # An all-in-one file's text encoder keeps its scales.
    inside = copied.keys() - other_component_names(base_part)
    if undecoded := [name for name in sorted(inside) if name.rpartition(".")[2] in QUANTIZER_SUFFIXES]:
        raise HubconvError(
            f"{base_name} is quantized in a form that hubconv cannot read ({some_of(undecoded)}).",
            "Merge onto the full-precision base.",
        )
    new_names = [name for name in tuned.tensors if name not in base.tensors]
    report = (
        f"Merged onto {base_name}: {counted(len(shared), 'tensor')} replaced "
        f"({restored:,} given the base's dtype), {len(copied):,} copied, {len(new_names):,} new"
        + (f" ({some_of(new_names)})." if new_names else ".")
    )
    config = {"config": base.metadata["config"]} if "config" in base.metadata else {}
    return Checkpoint({**tensors, **copied}, {**config, **tuned.metadata}), report
