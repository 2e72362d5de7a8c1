"""The transforms that make a model one that ComfyUI detects."""

from collections.abc import Callable
from dataclasses import replace

from hubconv_core.errors import some_of
from hubconv_core.loaders.comfyui.all_in_one import is_plain_component
from hubconv_core.loaders.comfyui.text_encoders import is_text_encoder
from hubconv_core.source.model import Model, Part
from hubconv_core.transforms.absorbing import check_absorbed
from hubconv_core.transforms.comfy_names import (
    as_comfyui_denoiser,
    needs_other_names,
    needs_renaming,
    with_markers,
    without_prefix,
)
from hubconv_core.transforms.comfy_settings import check_settings, with_config_metadata
from hubconv_core.transforms.completeness import check_completeness
from hubconv_core.transforms.dequantize import is_in_another_librarys_form, without_scales
from hubconv_core.transforms.fused_copies import without_fused_copies
from hubconv_core.transforms.markers import unmarked_layers, with_marker_tensors


def can_be_renamed(part: Part) -> bool:
    return needs_renaming(part) or part.match.wrapped_comfyui


def with_detectable_names(model: Model) -> Model:
    """Renames only the parts that ComfyUI would not detect as they are."""
    return _for_comfyui(model, _renamed_if_needed)


def with_prefix_and_names(model: Model) -> Model:
    """Puts every denoiser under ComfyUI's usual prefix, whether or not hubconv knows it."""
    return _for_comfyui(model, as_comfyui_denoiser)


def _renamed_if_needed(part: Part) -> Part:
    if not part.match.is_denoiser:
        return part
    if part.match.has_comfyui_names and not needs_other_names(part) and not _seems_prefixed(part):
        return with_markers(part)
    return as_comfyui_denoiser(part)


def _seems_prefixed(part: Part) -> bool:
    """Tells whether ComfyUI would take a layer called `model` for the prefix, and lose all the others."""
    return not part.match.prefix and any(name.startswith("model.") for name in part.checkpoint.tensors)


def _for_comfyui(model: Model, rename_denoiser: Callable[[Part], Part]) -> Model:
    # A text encoder gets its names last, so that a LoRA can use those of the source.
    if all(is_text_encoder(part) or is_plain_component(part) for part in model.primary_parts):
        return model
    parts = []
    notes: list[str] = []
    for part in map(_ready_for_renaming, model.parts):
        notes += [*check_settings(part), *check_absorbed(part)]
        denoiser = rename_denoiser(without_fused_copies(part, notes))
        notes += check_completeness(denoiser, is_from_diffusers=part.is_diffusers)
        parts.append(denoiser)
    return model.with_parts(parts, *notes)


def _ready_for_renaming(part: Part) -> Part:
    """Dequantizes if a weight would lose its scales. Otherwise only its markers must follow."""
    if needs_other_names(part) or is_in_another_librarys_form(part):
        return without_scales(part)
    return replace(part, checkpoint=with_marker_tensors(part.checkpoint))


def with_settings_in_metadata(model: Model) -> Model:
    return model.with_parts(map(with_config_metadata, model.parts))


def with_note_on_ignored_scales(model: Model) -> Model:
    """Warns of scales that are copied as they are, and that ComfyUI would ignore."""
    notes = [
        f"ComfyUI will ignore the scales of {some_of(layers)}, and so compute garbage, since no marker names "
        "their format. Convert to a quantized target, or start from the full-precision original."
        for part in model.parts
        if (layers := unmarked_layers(part.checkpoint))
    ]
    return model.with_parts(model.parts, *notes)


def with_bare_names_if_needed(model: Model) -> Model:
    return model.with_parts(
        without_prefix(part) if part.family.needs_bare_names else part for part in model.parts
    )


def with_bare_names(model: Model) -> Model:
    return model.with_parts(map(without_prefix, model.parts))
