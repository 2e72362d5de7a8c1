"""The components of a model that a LoRA can change, and what people and trainers call each."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from hubconv_core.models import all_in_one
from hubconv_core.models.all_in_one import DENOISER_NAMES, Kind
from hubconv_core.models.noise_levels import NoiseLevel, noise_level_in
from hubconv_core.source.components import ComponentWeights
from hubconv_core.source.model import Model, Part
from hubconv_core.source.weight_sets import STANDARD_STEMS
from hubconv_core.transforms.lora.namings import Naming, clip_naming, denoiser_namings, own_naming

_ENCODER_FOLDER = re.compile(r"text_encoder(_\d+)?")
_LANGUAGE_MODEL = "language_model."
_CLIP_LAYER = re.compile(r"(?:text_model\.)?encoder\.layers\.(\d{1,3})\.mlp\.fc1\.weight")
# ComfyUI tells the largest CLIP by its depth (detect_te_model in comfy/sd.py, 0.29).
_LAYER_OF_CLIP_G = 30


@dataclass(frozen=True, eq=False)
class Component:
    part: Part
    # What it is called, in lower case. The first is the one for messages.
    names: tuple[str, ...]
    # What stands before its tensors' own names.
    prefix: str
    # Whether it is what is being converted, so that keys without a component's name may be for it.
    is_main: bool = False
    is_text_encoder: bool = False
    # Other parts that the original model holds inside this one, each with the prefix that it has there.
    absorbed: tuple[tuple[Part, str], ...] = ()

    @cached_property
    def namings(self) -> tuple[Naming, Naming]:
        """Gives its weights in its own naming, and in the other one."""
        own = own_naming(self.part, self.prefix)
        if self.is_text_encoder:
            # A multimodal model's language model has had two places among its modules.
            unwrapped = {
                name.replace(_LANGUAGE_MODEL, ""): own[name] for name in own if _LANGUAGE_MODEL in name
            }
            is_clip = any(name.startswith("clip_") for name in self.names)
            return (clip_naming(own) if is_clip else own), unwrapped
        if not self.is_main:
            return own, {}
        for part, prefix in self.absorbed:
            own |= {prefix + name: slots for name, slots in own_naming(part, "").items()}
        own, other = denoiser_namings(own, self.part.family)
        for folder, prefix in self.part.family.absorbs.items():
            inside = (name for name in other if name.startswith(prefix))
            other |= {f"{folder}.{name.removeprefix(prefix)}": other[name] for name in inside}
        return own, other


def components_of(model: Model, *, denoisers_only: bool = False) -> list[Component]:
    """Lists what is being written. With `denoisers_only`, that is not the rest of an all-in-one file."""
    components = []
    for part in model.parts:
        components.append(_whole(part, model))
        if not denoisers_only and not part.is_transformers:
            components += _inside(part)
    return components


def _inside(part: Part) -> Iterator[Component]:
    for each in all_in_one.components_in(part.checkpoint.tensors):
        prefix = "" if each.keeps_prefixes else each.prefixes[0]
        yield Component(part, each.names, prefix, is_text_encoder=each.kind is Kind.TEXT_ENCODER)


def _whole(part: Part, model: Model) -> Component:
    names = _given_names(part, model)
    in_encoder_folder = any(map(_ENCODER_FOLDER.fullmatch, names))
    # A model that is converted by itself may be some pipeline's text encoder.
    could_be_encoder = part.primary and not (part.match.is_denoiser or part.is_diffusers)
    is_text_encoder = in_encoder_folder or (could_be_encoder and not part.family.has_name_table)
    if is_text_encoder:
        names += _encoder_names(part, names)
    if part.primary and not in_encoder_folder:
        names += _denoiser_names(part, names, model)
    absorbs = part.family.absorbs
    return Component(
        part=part,
        names=tuple(dict.fromkeys(names)),
        prefix=part.match.prefix,
        is_main=part.primary,
        is_text_encoder=is_text_encoder,
        absorbed=tuple((each, absorbs[each.folder]) for each in model.parts if each.folder in absorbs),
    )


def _given_names(part: Part, model: Model) -> list[str]:
    """Gives the names of its folder and its file, the one that tells it from the others first."""
    weights = part.weights
    if isinstance(weights, ComponentWeights):
        return [*weights.component.names, weights.stem.lower()]
    folder = [posixpath.basename(weights.folder), weights.folder]
    file = [weights.stem, posixpath.basename(weights.label)] if weights.stem not in STANDARD_STEMS else []
    shares_folder = any(each.weights.folder == weights.folder for each in model.parts if each is not part)
    names = [*file, *folder] if shares_folder else [*folder, *file]
    names.append(weights.label)
    if len(model.parts) == 1 and not weights.folder:
        names.insert(0, model.short_name)
    return [name.lower() for name in names if name]


def _denoiser_names(part: Part, given: Sequence[str], model: Model) -> tuple[str, ...]:
    if level := next(filter(None, map(noise_level_in, given)), None):
        return level.names
    if NoiseLevel.LOW.folder in given:
        return NoiseLevel.LOW.names
    first = NoiseLevel.HIGH.names if NoiseLevel.HIGH.folder in given else ()
    return (*first, *DENOISER_NAMES) if len(model.primary_parts) == 1 else first


def _encoder_names(part: Part, given: Sequence[str]) -> tuple[str, ...]:
    """Gives ComfyUI's names for a CLIP, and a folder's name for an encoder that has none."""
    has_folder = any(map(_ENCODER_FOLDER.fullmatch, given))
    layers = {int(found[1]) for name in part.checkpoint.tensors if (found := _CLIP_LAYER.fullmatch(name))}
    if not layers:
        return () if has_folder else ("text_encoder",)
    # HunyuanVideo's second encoder is the small CLIP, which has no projection.
    is_second = "text_encoder_2" in given and "text_projection.weight" in part.checkpoint.tensors
    if is_second or _LAYER_OF_CLIP_G in layers or any("clip_g" in name for name in given):
        return ("clip_g",) if has_folder else ("clip_g", "text_encoder_2")
    return ("clip_l", "clip_h") if has_folder else ("clip_l", "clip_h", "text_encoder")
