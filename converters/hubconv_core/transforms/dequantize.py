"""Recognises quantized layers, so that they are read as the values that their loader computes with."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hubconv_core.dtypes import FULL_PRECISION, is_in_blocks, to_float32
from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file
from hubconv_core.formats.safetensors import QUANTIZATION_METADATA
from hubconv_core.phrases import Phrase
from hubconv_core.schemes.marker import MAX_MARKER_BYTES, Marker, UnreadableLayer
from hubconv_core.source.mlx_signs import is_saved_by_mlx, with_mark
from hubconv_core.source.model import (
    Part,
    quantization_settings,
    refuse_quantized,
    without_quantization_settings,
)
from hubconv_core.source.tree import join
from hubconv_core.tables.containers import Container
from hubconv_core.tensor import Checkpoint, Tensor
from hubconv_core.tensor_views import stored_as
from hubconv_core.transforms.all_in_one import other_component_names
from hubconv_core.transforms.experts import with_transposed_stacks
from hubconv_core.transforms.markers import MARKER, contents_of, with_marker_tensors
from hubconv_core.transforms.scaled_layers import COMFYUI_METHOD, scaled_weight, tensors_beside
from hubconv_core.transforms.scaled_layers import QUANTIZER_SUFFIXES as QUANTIZER_SUFFIXES
from hubconv_core.transforms.unscaled_fp8 import FP8_TYPES, OLDER_MARKER, possible_scales

MODEL_OPTIMIZER_METHOD = "modelopt"
# They say how to quantize attention while it runs.
_MODEL_WIDE = ("k_scale", "v_scale", "q_scale", "_amax")
_OLDER_SCALES = ("scale_weight", "scale_input")


@dataclass(frozen=True)
class Decoding:
    checkpoint: Checkpoint
    has_decoded: bool
    # Why each of the layers that stay as they are stored cannot be read, where there is a reason to give.
    faults: Mapping[str, HubconvError]


def dequantized(part: Part) -> Part:
    """Gives the part with its quantized tensors read as floats. A second call changes nothing.

    An all-in-one file's other components stay as they are stored. So does a layer that cannot be read, since
    it may be excluded. `refuse_unread` gives the reason.
    """
    if part.was_quantized:
        return part
    if part.weights.container is Container.GGUF:
        tensors = part.checkpoint.tensors
        widened = {
            name: stored_as(each, "BF16") for name, each in tensors.items() if is_in_blocks(each.dtype)
        }
        checkpoint = Checkpoint({**tensors, **widened}, part.checkpoint.metadata)
        return replace(part, checkpoint=checkpoint, was_quantized=bool(widened))
    part = _with_marker_tensors(part)
    result = with_layers_decoded(part, part.checkpoint.tensors.keys() - other_component_names(part))
    if result is part:
        return part
    if is_saved_by_mlx(part.checkpoint):
        result = replace(result, checkpoint=with_mark(result.checkpoint))
    result = replace(result, config=without_quantization_settings(part.config), was_quantized=True)
    # transformers reads such experts one by one only in a quantized model.
    if quantization_settings(part.config) and result.has_transposed_experts:
        result = result.with_tensors(with_transposed_stacks(result.checkpoint.tensors, result.expert_names))
    return _without_added_biases(result, part)


def without_scales(part: Part) -> Part:
    """Readies a part for a copy that joins or splits tensors. Unscaled fp8 survives that, and so stays."""
    result = dequantized(part)
    if not part.was_quantized and result.checkpoint.tensors.keys() == part.checkpoint.tensors.keys():
        refuse_unread(result, other_component_names(result))
        return _with_marker_tensors(part)
    return result


def is_in_another_librarys_form(part: Part) -> bool:
    """Tells whether its config names a quantizer whose layers ComfyUI does not read."""
    settings = quantization_settings(_with_quantizer_settings(part))
    if not settings or settings.get("quant_method") == COMFYUI_METHOD:
        return False
    # A model that was saved again in full precision often keeps the old settings.
    return any(tensor.dtype not in FULL_PRECISION for tensor in part.checkpoint.tensors.values())


def with_layers_decoded(part: Part, names: Collection[str]) -> Part:
    """Reads those of the named tensors as floats that can be. It gives the same part if none is."""
    if all(part.checkpoint.tensors[name].dtype in FULL_PRECISION for name in names):
        return part
    config = _with_quantizer_settings(part)
    decoding = dequantize(part.checkpoint, config, names)
    result = replace(part, checkpoint=decoding.checkpoint) if decoding.has_decoded else part
    if quantization_settings(config):
        return result
    return _with_unscaled_fp8_widened(result, part, set(names))


def refuse_unread(part: Part, ignored: Collection[str] = ()) -> None:
    """Refuses a part that is still quantized after `dequantized`, in any tensor that is not `ignored`."""
    if ignored:
        tensors = part.checkpoint.tensors
        part = part.with_tensors({name: each for name, each in tensors.items() if name not in ignored})
    tensors = part.checkpoint.tensors
    config = _with_quantizer_settings(replace(part, config=part.weights.config))
    for fault in dequantize(part.checkpoint, config, tensors).faults.values():
        raise fault
    if not quantization_settings(config):
        for name, scale in possible_scales(part, tensors).items():
            if scale and scale.rpartition(".")[2] not in QUANTIZER_SUFFIXES:
                raise HubconvError(
                    f"{part.weights.label} is already quantized ({name} is {tensors[name].dtype}), and "
                    f"{scale} could hold its scale, in a form that hubconv cannot read.",
                    Phrase("Convert the full-precision original, or --exclude that if it is no scale."),
                )
    refuse_quantized(part)
    for name, tensor in tensors.items():
        if tensor.dtype not in FULL_PRECISION and tensors_beside(name, tensors):
            raise UnreadableLayer(tensor, "is already quantized, in a form that hubconv cannot read")


def _with_marker_tensors(part: Part) -> Part:
    # Model-Optimizer can list its layers in the header too, and stores them in its own way all the same.
    if is_model_optimizers(part.config):
        return part
    checkpoint = with_marker_tensors(part.checkpoint)
    return part if checkpoint is part.checkpoint else replace(part, checkpoint=checkpoint)


def _with_unscaled_fp8_widened(part: Part, original: Part, names: set[str]) -> Part:
    """Reads fp8 as loaders do when no scales come with it. `original` still has all its tensors."""
    tensors = part.checkpoint.tensors
    dtype = _stated_dtype(part.config)
    scales = possible_scales(original, original.checkpoint.tensors.keys() & _same_side(original, names))
    unscaled = [name for name, scale in scales.items() if not scale and name in names and name in tensors]
    widened = {name: stored_as(tensors[name], dtype) for name in unscaled if tensors[name].dtype in FP8_TYPES}
    spent = {each.name for name in widened for each in tensors_beside(name, tensors).values()}
    spent |= _spent_older_markers(tensors, original.checkpoint.tensors, names)
    if not widened and not spent:
        return part
    return part.with_tensors(
        {name: each for name, each in {**tensors, **widened}.items() if name not in spent}
    )


def _same_side(part: Part, names: set[str]) -> Collection[str]:
    """Gives the tensors that could be scales of these: the denoiser's, the other components', or all."""
    others = other_component_names(part)
    if names <= others:
        return others
    return part.checkpoint.tensors.keys() - others if names.isdisjoint(others) else part.checkpoint.tensors


def _spent_older_markers(
    left: Mapping[str, Tensor], original: Mapping[str, Tensor], names: set[str]
) -> set[str]:
    """Names each `scaled_fp8` tensor that no longer has a scaled layer under it."""
    markers = sorted((name for name in left if name.endswith(OLDER_MARKER)), key=len, reverse=True)

    def in_use(tensors: Mapping[str, Tensor]) -> set[str | None]:
        return {
            next((marker for marker in markers if name.startswith(marker.removesuffix(OLDER_MARKER))), None)
            for name in tensors
            if name.endswith("scale_weight")
        }

    if not markers:
        return set()
    return (set(markers) & (names | in_use(original))) - in_use(left)


def _stated_dtype(config: Mapping[str, Any]) -> str:
    stated = str(config.get("dtype") or config.get("torch_dtype"))
    return {"float16": "F16", "float32": "F32"}.get(stated, "BF16")


def _with_quantizer_settings(part: Part) -> Mapping[str, Any]:
    """Gives the config, with the settings that early quantizers put in a file of their own."""
    if quantization_settings(part.config):
        return part.config
    files = part.weights.tree.files
    for name in ("quantize_config.json", "quant_config.json"):
        if blob := files.get(join(part.weights.folder, name)):
            return {**part.config, "quantization_config": json_file.read_object(blob)}
    has_markers = QUANTIZATION_METADATA in part.weights.checkpoint.metadata
    if join(part.weights.folder, "hf_quant_config.json") in files and not has_markers:
        return {**part.config, "quantization_config": {"quant_method": MODEL_OPTIMIZER_METHOD}}
    return part.config


def _without_added_biases(part: Part, quantized: Part) -> Part:
    """Drops the biases of zeros that GPTQ tools give to layers that have none."""
    stored = quantized.checkpoint.tensors
    layers = {name.removesuffix("qweight") for name in stored if name.endswith(".qweight")}
    if not layers:
        return part
    added = {name for name in part.differences.unused if name.removesuffix("bias") in layers}
    return part.with_tensors(
        {name: each for name, each in part.checkpoint.tensors.items() if name not in added}
    )


def dequantize(checkpoint: Checkpoint, config: Mapping[str, Any], names: Collection[str]) -> Decoding:
    """Applies the scales of the named weights. Unscaled fp8, and forms that are not known, stay."""
    settings = quantization_settings(config)
    is_plain = all(checkpoint.tensors[name].dtype in FULL_PRECISION for name in names)
    # With a transform_config the weights were rotated first, so codes times scales are not the weights.
    if is_plain or settings.get("transform_config"):
        return Decoding(checkpoint, has_decoded=False, faults={})
    # Most sources are not quantized, and need not pay for importing these decoders.
    from hubconv_core.schemes.imported import decoded_layers

    chosen = set(names)
    dtype = _stated_dtype(config)
    marked = with_marker_tensors(checkpoint)
    tensors = dict((checkpoint if is_model_optimizers(config) else marked).tensors)
    before = set(tensors)
    faults = _apply_scales(tensors, chosen, settings, dtype)
    named = {name: each for name, each in tensors.items() if name in chosen}
    for decoded in list(decoded_layers(named, settings, dtype)):
        for used in decoded.replaces:
            del tensors[used.name]
        tensors[decoded.weight.name] = decoded.weight
    if tensors.keys() == before:
        return Decoding(checkpoint, has_decoded=False, faults=faults)
    leftovers = {name for name in chosen if name.rpartition(".")[2] in _MODEL_WIDE}
    kept = {name: each for name, each in tensors.items() if name not in leftovers}
    return Decoding(Checkpoint(kept, marked.metadata), has_decoded=True, faults=faults)


def is_model_optimizers(config: Mapping[str, Any]) -> bool:
    """Tells whether the config says that the weights are in the layout of NVIDIA Model-Optimizer."""
    settings = config.get("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == MODEL_OPTIMIZER_METHOD


def _apply_scales(
    tensors: dict[str, Tensor], chosen: set[str], settings: Mapping[str, Any], dtype: str
) -> dict[str, HubconvError]:
    """Replaces each chosen layer that has scales by its weight, and gives the faults of the others."""
    modules = {name.rpartition(".")[0] for name in tensors if name.endswith(QUANTIZER_SUFFIXES)}
    layers = {
        weight: beside
        for name, weight in tensors.items()
        if name in chosen and name.rpartition(".")[0] in modules and (beside := tensors_beside(name, tensors))
    }
    texts = contents_of([each for weight, beside in layers.items() for each in _to_read(weight, beside)])
    faults: dict[str, HubconvError] = {}
    for weight, beside in layers.items():
        try:
            decoded = _decoded(weight, beside, texts, settings, dtype)
        except HubconvError as fault:
            faults[weight.name] = fault
            continue
        if decoded:
            for used in (weight, *beside.values()):
                del tensors[used.name]
            tensors[decoded.name] = decoded
    return faults


def _to_read(weight: Tensor, beside: Mapping[str, Tensor]) -> list[Tensor]:
    """Lists the few bytes of a layer that planning cannot do without."""
    suffixes = (MARKER, "scale_weight") if weight.dtype in FULL_PRECISION else (MARKER,)
    return [beside[each] for each in suffixes if each in beside and beside[each].size <= MAX_MARKER_BYTES]


def _decoded(
    weight: Tensor,
    beside: Mapping[str, Tensor],
    texts: Mapping[Tensor, bytes],
    settings: Mapping[str, Any],
    dtype: str,
) -> Tensor | None:
    stored_marker = beside.get(MARKER)
    marker = Marker.parsed(weight, stored_marker, texts.get(stored_marker, b"")) if stored_marker else None
    if weight.dtype in FULL_PRECISION and not marker:
        return _without_idle_scale(weight, beside, texts)
    scaled = scaled_weight(weight, beside, marker, settings)
    if scaled is None:
        return None
    return Tensor(weight.name.removesuffix("_packed"), dtype, scaled.codes.shape, weight.extent, scaled)


def _without_idle_scale(
    weight: Tensor, beside: Mapping[str, Tensor], texts: Mapping[Tensor, bytes]
) -> Tensor | None:
    """Accepts the scale of 1 that some files in ComfyUI's older form give to the layers that they keep."""
    scale = beside.get("scale_weight")
    if not scale or not beside.keys() <= set(_OLDER_SCALES):
        return None
    is_readable = scale in texts and scale.dtype in FULL_PRECISION
    if not is_readable or (to_float32(np.frombuffer(texts[scale], np.uint8), scale.dtype) != 1).any():
        raise UnreadableLayer(weight, f"is {weight.dtype}, and yet has the scale of a quantized weight")
    return weight
