"""Builds the output of `--onto BASE --for diffusers`: the base's folders, with the source's weights."""

import re
from collections.abc import Iterator
from dataclasses import replace

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.models.all_in_one import Kind
from hubconv_core.models.noise_levels import noise_level_in
from hubconv_core.phrases import Phrase
from hubconv_core.source.components import kind_of
from hubconv_core.source.model import Model, Part
from hubconv_core.source.side_files import is_licence, licences_of
from hubconv_core.tensor_views import by_new_name
from hubconv_core.transforms.full_precision import in_full_precision
from hubconv_core.transforms.onto_pipeline.companions import with_own_companions
from hubconv_core.transforms.onto_pipeline.denoiser import bare_tensors, in_diffusers_names
from hubconv_core.transforms.onto_pipeline.filling import filled
from hubconv_core.transforms.onto_pipeline.markers import settings_from_markers

# hubconv names an expert's file for its folder and then for every LoRA, as in wan_transformer-low_noise_fp8.
# A noise level in such a name may be the LoRA's.
_FOLDER_BEFORE_LORAS = re.compile(r"[-_](transformer(?:_2)?)-")


def is_diffusers_base(base: Model) -> bool:
    part = base.primary_parts[0]
    return base.is_pipeline or (part.is_diffusers and not part.folder)


def onto_pipeline(model: Model, base: Model) -> Model:
    """Gives the base, with the model's denoiser in place of its own. Only the model's licences stay."""
    side_files = {path: blob for path, blob in base.side_files.items() if not is_licence(path)}
    result = replace(
        base,
        name=model.name,
        side_files=side_files | licences_of(model.side_files),
        notes=(*model.notes, *base.notes),
        suffix=model.suffix,
    )
    for source, folder in _places(model, base):
        result = _with_denoiser(result, in_full_precision(source), folder)
    if unused := [part.weights.label for part in model.set_aside]:
        note = f"Only the denoiser of {model.name} was used, and not {some_of(unused)}."
        result = result.with_parts(result.parts, note)
    return result


def _places(model: Model, base: Model) -> Iterator[tuple[Part, str]]:
    """Pairs each of the model's denoisers with the folder of the one that it replaces."""
    folders = [part.folder for part in base.primary_parts]
    sources = model.primary_parts
    if any(part.is_transformers for part in sources):
        raise HubconvError(
            Phrase("--onto is for a denoiser and its checkpoint, not for a transformers model."),
            "Leave it out.",
        )
    if any(kind_of(part) in (Kind.VAE, Kind.TEXT_ENCODER) for part in sources):
        raise HubconvError(
            Phrase("--onto is for a denoiser or a whole checkpoint, not for its VAE or text encoder alone."),
            Phrase("Leave --component out, and give --onto the whole pipeline."),
        )
    places = folders if len(folders) == len(sources) == 1 else [_stated_folder(part) for part in sources]
    if not set(places) <= set(folders) or len(set(places)) < len(places):
        raise HubconvError(
            f"It is not clear which denoiser of {base.name} ({some_of(folders)}) "
            f"{some_of(part.weights.label for part in sources)} replaces.",
            Phrase("Choose one with --component, and give --onto the folder of one."),
        )
    yield from zip(sources, places, strict=True)


def _stated_folder(source: Part) -> str:
    level = noise_level_in(source.weights.label)
    own = _FOLDER_BEFORE_LORAS.search(source.weights.name)
    if level and (not own or own[1] == level.folder):
        return level.folder
    return source.weights.folder


def _with_denoiser(pipeline: Model, source: Part, folder: str) -> Model:
    parts = {part.folder: part for part in pipeline.parts}
    base = in_full_precision(parts[folder])
    family = source.family if base.match.guessed else base.family
    siblings = {name: in_full_precision(parts[name]) for name in family.absorbs if name in parts}
    like = dict(base.checkpoint.tensors)
    for name, sibling in siblings.items():
        like |= {family.absorbs[name] + own: tensor for own, tensor in sibling.checkpoint.tensors.items()}

    bare = bare_tensors(source, family)
    tensors = in_diffusers_names(bare, source, family, like)
    notes = []
    for name, prefix in family.absorbs.items():
        absorbed = {own: tensors.pop(own) for own in list(tensors) if own.startswith(prefix)}
        if absorbed and name in siblings:
            own_names = by_new_name((own.removeprefix(prefix), each) for own, each in absorbed.items())
            parts[name], report = filled(siblings[name], own_names, source)
            notes.append(report)
        elif absorbed:
            notes.append(f"The {name} in {source.weights.label} were left out, since the base has none.")
    denoiser, report = filled(base, tensors, source)

    settings = settings_from_markers(source, bare, denoiser, pipeline.side_files)
    parts[folder] = replace(denoiser, config=settings.config)
    companions, on_companions = with_own_companions(source, parts, is_stable_diffusion=family.has_unet_names)
    pipeline = replace(pipeline, side_files={**pipeline.side_files, **settings.files})
    return pipeline.with_parts((parts | companions).values(), report, *notes, *settings.notes, *on_companions)
