"""Finds the components of a diffusers pipeline that ComfyUI keeps inside the denoiser."""

from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Part
from hubconv_core.source.weight_sets import STANDARD_STEMS, WeightSet, find_weight_sets
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.comfy_settings import Settings, component_folder


def absorbed_tensors(part: Part) -> dict[str, Tensor]:
    """Gives their tensors, each under the prefix that the family's name table knows it by."""
    tensors: dict[str, Tensor] = {}
    for component, prefix in part.family.absorbs.items():
        if weights := _weights_of(part, component):
            tensors |= {prefix + name: tensor for name, tensor in weights.checkpoint.tensors.items()}
    return tensors


def check_absorbed(part: Part) -> list[str]:
    """Refuses a diffusers denoiser that ComfyUI cannot run alone, and notes any other missing part."""
    if not part.is_diffusers:
        return []
    family = part.family
    settings = Settings(part)
    needed = {name for each in family.assumptions if settings.have(each.when) for name in each.needs}
    notes = []
    for component in family.absorbs:
        if _weights_of(part, component):
            continue
        lack = f"ComfyUI's {family.title} includes the pipeline's {component}, which the source lacks."
        if component in needed:
            raise HubconvError(
                lack, Phrase("Convert the whole pipeline, or give ComfyUI's single file to --onto.")
            )
        if component not in (family.optional or ()):
            notes.append(f"{lack} ComfyUI must get those weights from another file.")
    return notes


def _weights_of(part: Part, component: str) -> WeightSet | None:
    folder = component_folder(part, component)
    sets = find_weight_sets(part.weights.tree)
    found = [weights for weights in sets if weights.folder == folder and weights.stem in STANDARD_STEMS]
    # The set with no variant in its name is the most precise.
    return min(found, key=lambda weights: weights.variant, default=None)
