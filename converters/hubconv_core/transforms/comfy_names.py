"""Gives a denoiser the names, the prefix and the markers by which ComfyUI detects it."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from hubconv_core.globs import Globs
from hubconv_core.models.family import Family
from hubconv_core.models.prefixes import OTHER_COMPONENTS, USUAL_PREFIX
from hubconv_core.models.recognition import Match, recognise
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import by_new_name, constant
from hubconv_core.transforms.absorbing import absorbed_tensors
from hubconv_core.transforms.comfy_settings import markers_for
from hubconv_core.transforms.frequencies import frequency_tables
from hubconv_core.transforms.head_order import has_interleaved_heads, with_stacked_heads
from hubconv_core.transforms.renaming import needs_repair, repaired, to_original_names

_COMPILER_WRAPPER = re.compile(r"(^|(?<=\.))_orig_mod\.")
_PARALLEL_WRAPPER = re.compile(r"^(module\.)+")
_WRAPPERS = re.compile(r"(model\.){0,2}(module\.)?(diffusion_model\.)*")
# These could also be a layer of the model, so they count as wrappers only around every name.
_OUTER_WRAPPERS = ("net.", "transformer.", "unet.")


def needs_renaming(part: Part) -> bool:
    """Tells whether it has diffusers' names, or its authors', and a table that turns them into ComfyUI's."""
    return part.family.has_name_table and part.match.is_denoiser and not _has_original_names(part.match)


def needs_other_names(part: Part) -> bool:
    """Tells whether ComfyUI reads some of its tensors only under another name, or in another order."""
    if needs_renaming(part) or has_interleaved_heads(part):
        return True
    return _has_original_names(part.match) and needs_repair(denoiser_tensors(part), part.family)


def _has_original_names(match: Match) -> bool:
    return match.has_comfyui_names or match.wrapped_comfyui


def denoiser_tensors(part: Part) -> dict[str, Tensor]:
    """Gives the tensors under the denoiser's prefix, by their bare names."""
    prefix = part.match.prefix
    tensors = part.checkpoint.tensors
    if not prefix:
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(OTHER_COMPONENTS)}
    return under_prefix(tensors, prefix)


def under_prefix(tensors: Mapping[str, Tensor], prefix: str = USUAL_PREFIX) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def as_comfyui_denoiser(part: Part) -> Part:
    """Gives the denoiser ComfyUI's names, prefix and markers. A second call changes nothing."""
    part = with_stacked_heads(part)
    chosen = None if part.match.guessed else part.family
    names = _with_prefix(part.checkpoint.tensors, chosen)
    tensors = by_new_name((names[name], tensor) for name, tensor in part.checkpoint.tensors.items())
    bare = under_prefix(tensors)
    beside = [(name, tensor) for name, tensor in tensors.items() if not name.startswith(USUAL_PREFIX)]
    part = replace(part, match=recognise(bare, {}, chosen))
    if needs_renaming(part):
        renamed = to_original_names(bare | absorbed_tensors(part), part.family)
        renamed |= _constants(part.family, renamed)
        renamed |= frequency_tables(part.family.frequencies, part.config)
        inside = [(_place_of(name), tensor) for name, tensor in renamed.items()]
    else:
        inside = [(USUAL_PREFIX + name, tensor) for name, tensor in repaired(bare, part.family).items()]
    tensors = by_new_name([*inside, *beside])
    return with_markers(replace(part.with_tensors(tensors), match=recognise(tensors, {}, chosen)))


def _constants(family: Family, weights: Collection[str]) -> dict[str, Tensor]:
    """Gives the constants of those of the model's top-level modules that it has."""
    modules = {name.partition(".")[0] for name in weights}
    return {
        name: constant(name, entry.rows)
        for entry in family.constants
        for name in entry.tensors
        if name.partition(".")[0] in modules
    }


def _place_of(name: str) -> str:
    return name if name.startswith(OTHER_COMPONENTS) else USUAL_PREFIX + name


def _with_prefix(names: Collection[str], chosen: Family | None) -> dict[str, str]:
    """Gives each name its new one. Those of other components, such as a VAE, get no prefix."""
    plain = {name: _PARALLEL_WRAPPER.sub("", _COMPILER_WRAPPER.sub("", name)) for name in names}
    match = recognise(set(plain.values()), {}, chosen)
    wrapper = match.prefix if match.is_denoiser else _wrapper_around_all(plain.values())
    if wrapper is None:
        inner = {name: _WRAPPERS.sub("", bare, count=1) for name, bare in plain.items()}
    else:
        inner = {name: bare.removeprefix(wrapper) for name, bare in plain.items()}
    if inner == plain:
        return {name: _place_of(bare) for name, bare in plain.items()}
    # Once some names have the denoiser's wrapper, those without it belong to something else.
    return {name: bare if inner[name] == bare else USUAL_PREFIX + inner[name] for name, bare in plain.items()}


def _wrapper_around_all(names: Iterable[str]) -> str | None:
    """Finds the wrapper of a model that no signature identifies, such as a few fine-tuned layers."""
    own = [name for name in names if not name.startswith(OTHER_COMPONENTS)]
    return next((each for each in _OUTER_WRAPPERS if all(name.startswith(each) for name in own)), None)


def with_markers(part: Part) -> Part:
    """Adds the markers that the config calls for, and puts each wherever one of ComfyUI's nodes looks.

    Load Checkpoint looks for `v_pred` beside the denoiser, and Load Diffusion Model under its prefix.
    """
    prefix = part.match.prefix
    tensors = part.checkpoint.tensors
    markers = markers_for(part)
    added = {prefix + name: marker for name, marker in markers.items()}
    for name in part.family.outer_markers:
        if marker := tensors.get(name) or tensors.get(prefix + name) or markers.get(name):
            added |= {name: marker, prefix + name: marker}
    return _with_further_tensors(part, added)


def _with_further_tensors(part: Part, further: Mapping[str, Tensor]) -> Part:
    tensors = part.checkpoint.tensors
    new = by_new_name((name, tensor) for name, tensor in further.items() if name not in tensors)
    return part.with_tensors({**tensors, **new}) if new else part


def without_prefix(part: Part) -> Part:
    """Gives the denoiser's tensors alone, under their bare names, as a GGUF holds them."""
    tensors = part.checkpoint.tensors
    prefix = part.match.prefix
    if not prefix and any(name.startswith(USUAL_PREFIX) for name in tensors):
        prefix = USUAL_PREFIX
    bare = part.with_tensors(by_new_name(under_prefix(tensors, prefix).items()))
    needed = Globs([*part.family.outer_markers, *part.family.needed_in_gguf])
    return _with_further_tensors(bare, {name: tensors[name] for name in tensors if needed.match(name)})
