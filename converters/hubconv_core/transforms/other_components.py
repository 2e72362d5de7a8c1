"""Decodes the quantized components beside a denoiser, for the few jobs that change them too."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from hubconv_core.source.model import Model, Part, sign_of_quantization
from hubconv_core.tensor import Checkpoint, Tensor
from hubconv_core.transforms.all_in_one import component_of, other_component_names
from hubconv_core.transforms.dequantize import dequantized, with_layers_decoded
from hubconv_core.transforms.scaled_layers import QUANTIZER_SUFFIXES


def with_access_to_all(model: Model, transform: Callable[[Model], Model]) -> Model:
    """Runs a transform on every component as floats. What it does not change stays as it is stored."""
    stored = {part.weights: part for part in model.parts}
    opened = {part.weights: _opened(part) for part in model.parts}
    # The transform may drop parts, as an adapter does that brings its own.
    result = transform(model.with_parts(opened.values()))
    return result.with_parts(
        _with_only_changes(stored[part.weights], opened[part.weights], part) for part in result.parts
    )


def _opened(part: Part) -> Part:
    if not part.sign_of_quantization:
        return part
    if not part.primary:
        return dequantized(part)
    return with_layers_decoded(part, other_component_names(part))


def _with_only_changes(stored: Part, opened: Part, result: Part) -> Part:
    if opened is stored:
        return result
    before = opened.checkpoint.tensors
    changed = {name: each for name, each in result.checkpoint.tensors.items() if each is not before.get(name)}
    if not stored.primary:
        # A component with a folder of its own has one config for all its layers.
        return result if changed else stored
    kept = with_layers_decoded(stored, changed.keys() & other_component_names(stored)).checkpoint
    return replace(result, checkpoint=Checkpoint({**kept.tensors, **changed}, kept.metadata))


def in_quantized_components(part: Part, tensors: Iterable[Tensor]) -> set[str]:
    """Names those of `tensors` whose component is beside the denoiser, and is quantized."""
    others = other_component_names(part)
    components: dict[str, dict[str, Tensor]] = {}
    for tensor in tensors:
        if tensor.name in others:
            components.setdefault(component_of(tensor.name), {})[tensor.name] = tensor
    return {name for component in components.values() if _is_quantized(component) for name in component}


def _is_quantized(tensors: dict[str, Tensor]) -> bool:
    has_scales = any(name.rpartition(".")[2] in QUANTIZER_SUFFIXES for name in tensors)
    return has_scales or sign_of_quantization(Checkpoint(tensors, {}), {}) is not None
