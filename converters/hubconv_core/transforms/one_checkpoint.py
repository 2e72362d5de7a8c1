"""Joins a Stable Diffusion pipeline's UNet, VAE and text encoders into one all-in-one checkpoint.

The prefixes and the fixed settings are those of comfy/supported_models.py, comfy/latent_formats.py and the
CLIP configs in ComfyUI v0.29.0.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.models.clip_names import PROJECTION
from hubconv_core.models.vae_names import is_attention_weight, original_vae_names
from hubconv_core.phrases import Phrase
from hubconv_core.source.clip_tensors import in_open_clip_layout, in_transformers_layout
from hubconv_core.source.model import Model, Part
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import by_new_name
from hubconv_core.transforms.full_precision import in_full_precision
from hubconv_core.transforms.fused_copies import without_fused_copies

_VAE_FOLDER = "vae"
_VAE_PREFIX = "first_stage_model."
_UNET_ALONE = Phrase("Convert the UNet alone, with --component=unet.")


@dataclass(frozen=True, kw_only=True)
class _Encoder:
    prefix: str
    is_open_clip: bool

    @property
    def activation(self) -> str:
        return "gelu" if self.is_open_clip else "quick_gelu"


@dataclass(frozen=True)
class _Layout:
    # By the pipeline's folder.
    encoders: Mapping[str, _Encoder]
    # The factors that ComfyUI scales latents by. It reads none from the file.
    scaling_factors: tuple[float, ...]


_SD1 = _Layout(
    {"text_encoder": _Encoder(prefix="cond_stage_model.transformer.", is_open_clip=False)}, (0.18215,)
)
# The second factor is the x4 upscaler's.
_SD2 = _Layout(
    {"text_encoder": _Encoder(prefix="cond_stage_model.model.", is_open_clip=True)}, (0.18215, 0.08333)
)
# The second factor is Playground v2.5's.
_SDXL = _Layout(
    {
        "text_encoder": _Encoder(prefix="conditioner.embedders.0.transformer.", is_open_clip=False),
        "text_encoder_2": _Encoder(prefix="conditioner.embedders.1.model.", is_open_clip=True),
    },
    (0.13025, 0.5),
)
_REFINER = _Layout(
    {"text_encoder_2": _Encoder(prefix="conditioner.embedders.0.model.", is_open_clip=True)}, (0.13025,)
)


def as_one_checkpoint(model: Model) -> Model:
    """Adds a pipeline's other parts to its UNet, which already has ComfyUI's names. Other models stay."""
    unet, *further = model.primary_parts
    if further or not (model.is_pipeline and unet.family.has_unet_names):
        return model
    others = {part.folder: part for part in model.set_aside}
    layout = _layout(unet, others)
    places = [_VAE_FOLDER, *layout.encoders]
    taken = {folder: in_full_precision(others[folder]) for folder in places if folder in others}
    if not taken:
        return model
    notes = list(_notes_on_settings(taken, layout))
    taken = {folder: without_fused_copies(part, notes) for folder, part in taken.items()}
    tensors = by_new_name([*unet.checkpoint.tensors.items(), *_prefixed_tensors(taken, layout)])
    # The file is named for the whole model, and not for the UNet's folder.
    name = re.sub(r"[^\w.-]+", "-", model.short_name).lstrip(".") or unet.weights.name
    checkpoint = replace(unet.with_tensors(tensors), weights=replace(unet.weights, name=name))
    if lacking := [folder for folder in places if folder not in taken]:
        notes.append(f"The pipeline has no {some_of(lacking)}, so the checkpoint has none.")
    if unused := [folder for folder in others if folder not in taken]:
        notes.append(f"A checkpoint has no place for the pipeline's {some_of(unused)}.")
    return model.with_parts([checkpoint], *notes)


def _layout(unet: Part, others: Mapping[str, Part]) -> _Layout:
    if not unet.config.get("addition_embed_type"):
        return _SD2 if unet.config.get("use_linear_projection") else _SD1
    # The refiner attends to its one text encoder, and the base model to two side by side.
    second = others.get("text_encoder_2")
    if second and "text_encoder" not in others:
        is_refiner = second.config.get("hidden_size") == unet.config.get("cross_attention_dim")
        return _REFINER if is_refiner else _SDXL
    return _SDXL


def _prefixed_tensors(parts: Mapping[str, Part], layout: _Layout) -> Iterator[tuple[str, Tensor]]:
    for folder, part in parts.items():
        if folder == _VAE_FOLDER:
            prefix = _VAE_PREFIX
            tensors = _original_vae(part)
        else:
            prefix = layout.encoders[folder].prefix
            tensors = _original_encoder(part, layout.encoders[folder])
        for name, tensor in tensors.items():
            yield prefix + name, tensor


def _original_vae(vae: Part) -> dict[str, Tensor]:
    tensors = vae.checkpoint.tensors
    originals = original_vae_names(tensors)
    if unknown := [name for name in tensors if name not in originals]:
        raise HubconvError(
            f"A checkpoint's VAE has no place for {some_of(unknown)} of {vae.weights.label}.", _UNET_ALONE
        )
    renamed = []
    for name, tensor in tensors.items():
        if is_attention_weight(originals[name]) and len(tensor.shape) == 2:
            tensor = replace(tensor, shape=(*tensor.shape, 1, 1))
        renamed.append((originals[name], tensor))
    return by_new_name(renamed)


def _original_encoder(part: Part, encoder: _Encoder) -> dict[str, Tensor]:
    tensors = in_transformers_layout(part.checkpoint.tensors)
    if "text_model.embeddings.position_embedding.weight" not in tensors:
        raise HubconvError(f"{part.weights.label} is not a CLIP text model.", _UNET_ALONE)
    if encoder.is_open_clip:
        return in_open_clip_layout(tensors)
    # Stable Diffusion takes no pooled output from this one.
    return {name: tensor for name, tensor in tensors.items() if name != PROJECTION}


def _notes_on_settings(parts: Mapping[str, Part], layout: _Layout) -> Iterator[str]:
    """Names each setting of these parts that a checkpoint cannot hold, and that ComfyUI has otherwise."""
    for folder, part in parts.items():
        allowed: tuple[object, ...]
        if folder == _VAE_FOLDER:
            key = "scaling_factor"
            allowed = layout.scaling_factors
        else:
            key = "hidden_act"
            allowed = (layout.encoders[folder].activation,)
        if key in part.config and part.config[key] not in allowed:
            yield (
                f"{folder}/config.json has {key} {str(part.config[key])[:40]}, and ComfyUI always uses "
                f"{allowed[0]}, so its pictures will differ."
            )
