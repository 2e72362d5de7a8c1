"""The transforms that make a model one that ComfyUI detects."""

import json
from dataclasses import replace

from hubconv_core.loaders.comfyui.text_encoders import as_comfyui_text_encoder, is_text_encoder
from hubconv_core.source.model import Model, Part
from hubconv_core.tensor import Checkpoint
from hubconv_core.transforms.chain import dequantize_primary_parts
from hubconv_core.transforms.comfy_names import as_comfyui_denoiser, needs_renaming, without_prefix
from hubconv_core.transforms.dequantize import QUANTIZATION_METADATA


def can_be_renamed(part: Part) -> bool:
    return needs_renaming(part) or is_text_encoder(part) or part.match.wrapped_comfyui


def with_detectable_names(model: Model) -> Model:
    """Renames only the parts that ComfyUI would not detect as they are."""
    parts = []
    for part in _ready_for_renaming(model).parts:
        if is_text_encoder(part):
            part = as_comfyui_text_encoder(part)
        elif part.match.is_denoiser and not part.match.has_comfyui_names:
            part = as_comfyui_denoiser(part)
        parts.append(part)
    return model.with_parts(parts)


def with_prefix_and_names(model: Model) -> Model:
    """Puts every denoiser under ComfyUI's usual prefix, whether or not hubconv knows it."""
    return model.with_parts(
        as_comfyui_text_encoder(part) if is_text_encoder(part) else as_comfyui_denoiser(part)
        for part in _ready_for_renaming(model).parts
    )


def _ready_for_renaming(model: Model) -> Model:
    """Dequantizes if renaming would part a weight from its scales, or from its marker in the header."""
    for part in model.parts:
        if needs_renaming(part) or is_text_encoder(part) or QUANTIZATION_METADATA in part.checkpoint.metadata:
            return dequantize_primary_parts(model)
    return model


def with_sizes_in_metadata(model: Model) -> Model:
    """Stores the sizes that shapes do not tell in the `config` metadata, where ComfyUI looks for them."""
    parts = []
    for part in model.parts:
        if sizes := {key: part.config[key] for key in part.family.comfyui_config if key in part.config}:
            metadata = {"config": json.dumps({"transformer": sizes}), **part.checkpoint.metadata}
            part = replace(part, checkpoint=Checkpoint(part.checkpoint.tensors, metadata))
        parts.append(part)
    return model.with_parts(parts)


def with_bare_names(model: Model) -> Model:
    return model.with_parts(map(without_prefix, model.parts))
