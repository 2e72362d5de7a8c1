"""Gives a denoiser the names and the shapes that it has in a diffusers base."""

from collections.abc import Mapping

from hubconv_core.errors import HubconvError
from hubconv_core.globs import Globs
from hubconv_core.models.family import Family
from hubconv_core.models.prefixes import USUAL_PREFIX
from hubconv_core.models.recognition import recognise
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.comfy_names import (
    as_comfyui_denoiser,
    denoiser_tensors,
    under_prefix,
    with_markers,
)
from hubconv_core.transforms.name_table import NameTable
from hubconv_core.transforms.onto_pipeline.filling import CHECK_THE_BASE
from hubconv_core.transforms.renaming import to_diffusers_names


def bare_tensors(source: Part, family: Family) -> dict[str, Tensor]:
    """Gives the denoiser's tensors and markers without any prefix, in the naming that the source has."""
    if source.match.has_diffusers_names and not source.match.has_comfyui_names:
        return denoiser_tensors(with_markers(source))
    tensors = as_comfyui_denoiser(source).checkpoint.tensors
    bare = under_prefix(tensors)
    # ComfyUI keeps a few of the layers that it absorbs beside the denoiser, as it does some markers.
    table = NameTable(family)
    for name, tensor in tensors.items():
        is_absorbed = family.absorbs and not name.startswith(USUAL_PREFIX) and table.read(name)
        if is_absorbed or name in family.outer_markers:
            bare[name] = tensor
    return bare


def in_diffusers_names(
    bare: Mapping[str, Tensor], source: Part, family: Family, like: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Renames the tensors and cuts the fused ones by the shapes in `like`, which are the base's."""
    no_weights = Globs([*family.only_in_comfyui, *family.dropped])
    weights = {name: tensor for name, tensor in bare.items() if name in like or not no_weights.match(name)}
    if _has_diffusers_names(weights, source, like) or not family.has_name_table:
        return weights
    try:
        return to_diffusers_names(weights, family, like)
    except HubconvError as misfit:
        raise HubconvError(misfit.cause, CHECK_THE_BASE) from None


def _has_diffusers_names(weights: Mapping[str, Tensor], source: Part, like: Mapping[str, Tensor]) -> bool:
    match = source.match
    if match.has_diffusers_names and not match.has_comfyui_names:
        return True
    if not like:
        return recognise(weights, {}).has_diffusers_names
    if not weights.keys() <= like.keys():
        return False
    # Nothing identifies a few fine-tuned layers but their names, and some models have only one naming.
    return not match.is_denoiser or recognise(like, {}).has_comfyui_names
