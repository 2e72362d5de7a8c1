"""Gives a pipeline the VAE and the text encoders that a Stable Diffusion checkpoint was saved with."""

from collections.abc import Mapping

from hubconv_core.errors import some_of
from hubconv_core.models.all_in_one import Component, Kind, components_in
from hubconv_core.models.clip_names import transformers_names
from hubconv_core.models.vae_names import original_vae_names
from hubconv_core.source.components import component_part
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.full_precision import in_full_precision
from hubconv_core.transforms.onto_pipeline.filling import filled


def with_own_companions(
    source: Part, parts: Mapping[str, Part], *, is_stable_diffusion: bool
) -> tuple[dict[str, Part], list[str]]:
    """Gives the base's parts that the file's components replace, by folder, and notes on each.

    Only Stable Diffusion's are replaced. Its fine-tunes often change them, and other models' files hold the
    published ones, at best as precise as the base's.
    """
    replaced = {}
    notes = []
    unused = []
    for component in components_in(source.checkpoint.tensors):
        folder = next((name for name in component.names if name in parts), None)
        if not folder or not is_stable_diffusion:
            unused.append(component.name)
            continue
        own = in_full_precision(component_part(source, component))
        base = in_full_precision(parts[folder])
        replaced[folder], report = filled(base, _under_names_of(base, own, component), source)
        notes.append(report)
    if unused:
        notes.append(f"These components of {source.weights.label} were not used: {some_of(unused, 10)}.")
    return replaced, notes


def _under_names_of(base: Part, own: Part, component: Component) -> dict[str, Tensor]:
    """Gives the tensors that the base has a place for.

    The rest do not affect a picture: the VAE's training loss, CLIP's `logit_scale`, and SD 2's last layer.
    """
    if component.kind is Kind.VAE:
        names = original_vae_names(base.checkpoint.tensors)
    else:
        names = {name: transformers_names(name)[0] for name in base.checkpoint.tensors}
    tensors = own.checkpoint.tensors
    return {name: tensors[stored] for name, stored in names.items() if stored in tensors}
