"""Takes one component out of an all-in-one checkpoint, as the file that ComfyUI would load by itself."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from hubconv_core.blob import MemoryBlob
from hubconv_core.formats import json_file
from hubconv_core.formats.safetensors import QUANTIZATION_METADATA
from hubconv_core.globs import Globs
from hubconv_core.models.all_in_one import (
    DENOISER_NAMES,
    TOKENIZER_TENSORS,
    Component,
    Kind,
    components_in,
)
from hubconv_core.models.family import Family
from hubconv_core.models.prefixes import TEXT_ENCODERS_PREFIX, USUAL_PREFIX
from hubconv_core.models.recognition import Match, recognise
from hubconv_core.source.clip_tensors import in_transformers_layout
from hubconv_core.source.model import Part
from hubconv_core.source.weight_sets import WeightSet
from hubconv_core.tensor import Checkpoint, Tensor
from hubconv_core.tensor_views import by_new_name

# These entries describe the whole model to a catalogue or a loader, and would be false of a VAE.
_MODEL_DESCRIPTION = "modelspec."
_TERMS = ("modelspec.license", "modelspec.author")


@dataclass(frozen=True, eq=False)
class ComponentWeights(WeightSet):
    """One component's tensors, seen as a file of their own. Nothing else of the real file is read."""

    component: Component
    extracted: Checkpoint

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.extracted.tensors.values())

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self.extracted


def kind_of(part: Part) -> Kind | None:
    """Says what the part is, if it was taken out of an all-in-one checkpoint."""
    return part.weights.component.kind if isinstance(part.weights, ComponentWeights) else None


def components_of(part: Part) -> list[Component]:
    """Lists what `--component` can take from this part, the denoiser first."""
    names = part.checkpoint.tensors
    if part.is_transformers:
        return []
    if part.match.is_denoiser:
        return [Component(Kind.DENOISER, DENOISER_NAMES, (part.match.prefix,)), *components_in(names)]
    if any(name.startswith(USUAL_PREFIX) for name in names):
        return [Component(Kind.DENOISER, DENOISER_NAMES, (USUAL_PREFIX,)), *components_in(names)]
    return components_in(names)


def component_sizes(part: Part) -> dict[str, int]:
    """Gives the bytes of each component, if the part is an all-in-one checkpoint."""
    components = components_of(part)
    if len(components) < 2:
        return {}
    tensors = part.checkpoint.tensors
    return {each.name: sum(tensors[name].size for name in _own_names(part, each)) for each in components}


def component_part(whole: Part, component: Component, family: Family | None = None) -> Part:
    """Gives the component as a part of its own, recognised anew. `family` is the user's choice."""
    checkpoint = _checkpoint_of(whole, component)
    source = whole.weights
    weights = ComponentWeights(
        tree=source.tree,
        folder=source.folder,
        name=f"{source.stem}_{component.name}",
        files=source.files,
        index=source.index,
        container=source.container,
        component=component,
        extracted=checkpoint,
    )
    match = _match(checkpoint, component, family)
    return Part(weights=weights, folder="", match=match, primary=True, checkpoint=checkpoint, config={})


def _match(checkpoint: Checkpoint, component: Component, family: Family | None) -> Match:
    match = recognise(checkpoint.tensors, {}, family)
    if component.kind is Kind.DENOISER or not match.guessed:
        return match
    # ComfyUI loaded it from the checkpoint, whether or not hubconv knows its layers.
    return replace(match, has_comfyui_names=True)


def _checkpoint_of(whole: Part, component: Component) -> Checkpoint:
    """Gives the component's tensors and metadata, under the names that it has in a file of its own."""
    tensors = whole.checkpoint.tensors
    names = _own_names(whole, component)
    own = by_new_name((new, tensors[name]) for name, new in names.items())
    if component.is_clip:
        own = in_transformers_layout(own)
    elif component.kind is Kind.TEXT_ENCODER and not component.keeps_prefixes:
        own = by_new_name(_tokenizer(tensors, component).items()) | own
    return Checkpoint(own, _metadata(whole.checkpoint, component, names), whole.checkpoint.fields)


def _own_names(whole: Part, component: Component) -> dict[str, str]:
    """Gives each of the component's tensors the name that it has without the component's prefix."""
    tensors = whole.checkpoint.tensors
    if component.kind is not Kind.DENOISER:
        return {name: bare for name in tensors if (bare := component.bare_name(name))}
    # ComfyUI finds a denoiser under its prefix in any file, so it keeps that.
    (prefix,) = component.prefixes
    others = (TEXT_ENCODERS_PREFIX, *(each for other in components_in(tensors) for each in other.prefixes))
    inside = [name for name in tensors if name.startswith(prefix) and not name.startswith(others)]
    needed_beside = Globs([*whole.family.outer_markers, *whole.family.needed_in_gguf])
    return {name: name for name in (*inside, *filter(needed_beside.match, tensors))}


def _tokenizer(tensors: Mapping[str, Tensor], encoder: Component) -> dict[str, Tensor]:
    found = {}
    for kind in TOKENIZER_TENSORS:
        for name in (TEXT_ENCODERS_PREFIX + kind, f"{TEXT_ENCODERS_PREFIX}{encoder.name}.{kind}"):
            if name in tensors:
                found[kind] = tensors[name]
    return found


def _metadata(whole: Checkpoint, component: Component, names: Mapping[str, str]) -> dict[str, str]:
    metadata = {key: value for key, value in whole.metadata.items() if key != QUANTIZATION_METADATA}
    if component.kind is not Kind.DENOISER:
        metadata = {
            key: value
            for key, value in metadata.items()
            if key in _TERMS or not key.startswith(_MODEL_DESCRIPTION)
        }
    if QUANTIZATION_METADATA in whole.metadata and (markers := _layer_markers(whole, component, names)):
        metadata[QUANTIZATION_METADATA] = markers
    return metadata


def _layer_markers(whole: Checkpoint, component: Component, names: Mapping[str, str]) -> str | None:
    """Gives the header's list of quantized layers, with only the component's, under their new names."""
    text = whole.metadata[QUANTIZATION_METADATA].encode()
    listing = json_file.read_object(MemoryBlob(QUANTIZATION_METADATA, memoryview(text)))
    layers = listing.get("layers")
    own = {}
    for layer, marker in layers.items() if isinstance(layers, dict) else ():
        weight = f"{layer}.weight"
        # Many files list their layers without the prefix.
        if weight not in whole.tensors:
            weight = component.prefixes[0] + weight
        if weight in names:
            own[names[weight].removesuffix(".weight")] = marker
        elif weight not in whole.tensors and component.kind is Kind.DENOISER:
            # Dequantizing judges an entry that names no layer.
            own[layer] = marker
    return json.dumps({**listing, "layers": own}) if own else None
