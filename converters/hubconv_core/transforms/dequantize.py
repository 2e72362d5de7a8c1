"""Recognises quantized layers, so that they are read as the values that their loader computes with."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

from hubconv_core.blob import MemoryBlob
from hubconv_core.dtypes import FULL_PRECISION, is_in_blocks
from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file
from hubconv_core.schemes.scaled import Codes, Scaled, Scales, StoredLayer
from hubconv_core.source.model import Part, quantization_settings, without_quantization_settings
from hubconv_core.source.tree import join
from hubconv_core.tables.containers import Container
from hubconv_core.tables.schemes import SCHEMES
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Checkpoint, Tensor
from hubconv_core.tensor_views import stored_as
from hubconv_core.transforms.experts import with_transposed_stacks

_FP8 = ("F8_E4M3", "F8_E5M2")
# ComfyUI and compressed-tensors; ComfyUI's older form; block-wise. All three multiply.
_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv")
_OVERALL_SCALES = ("weight_scale_2", "weight_global_scale")
_LOW_RANK = ("svdquant_lora_b", "svdquant_lora_a")
# They say how to run a quantized layer, and mean nothing once it is not.
_RUNTIME = (
    "comfy_quant",
    "input_scale",
    "scale_input",
    "activation_scale",
    "output_scale",
    "input_global_scale",
    "weight_shape",
)
_MODEL_WIDE = ("scaled_fp8", "k_scale", "v_scale", "q_scale", "_amax")
# With these, codes times scales are not the weights.
_NOT_UNDERSTOOD = ("weight_zero_point", "weight_g_idx", "weight_offset")
QUANTIZER_SUFFIXES = (*_SCALES, *_OVERALL_SCALES, *_LOW_RANK, *_RUNTIME, *_NOT_UNDERSTOOD, "pre_quant_scale")
MODEL_OPTIMIZER_METHOD = "modelopt"
QUANTIZATION_METADATA = "_quantization_metadata"
_MAX_MARKER_BYTES = 10_000


# Each scheme's test of whether a layer is stored in it.
_RECOGNISERS: list[Callable[[StoredLayer], Codes | None]] = [
    import_module(f"hubconv_core.schemes.{module}").codes_of
    for module in dict.fromkeys(scheme.scaled_in for scheme in SCHEMES.values())
    if module
]


def dequantized(part: Part) -> Part:
    """Gives the part with its quantized tensors read as floats. A second call changes nothing."""
    if part.was_quantized:
        return part
    if part.weights.container is Container.GGUF:
        tensors = part.checkpoint.tensors
        widened = {
            name: stored_as(each, "BF16") for name, each in tensors.items() if is_in_blocks(each.dtype)
        }
        checkpoint = Checkpoint({**tensors, **widened}, part.checkpoint.metadata)
        return replace(part, checkpoint=checkpoint, was_quantized=bool(widened))
    decoded = dequantize(part.checkpoint, _with_quantizer_settings(part))
    if decoded is None:
        return _with_unscaled_fp8_widened(part)
    config = without_quantization_settings(part.config)
    result = replace(part, checkpoint=decoded, config=config, was_quantized=True)
    # transformers reads such experts one by one only in a quantized model.
    if result.has_transposed_experts:
        result = result.with_tensors(with_transposed_stacks(decoded.tensors, result.expert_names))
    return _without_added_biases(result, part)


def _with_unscaled_fp8_widened(part: Part) -> Part:
    """Reads fp8 weights as transformers does when no scales come with them."""
    tensors = part.checkpoint.tensors
    narrow = [tensor for tensor in tensors.values() if tensor.dtype in _FP8]
    if not narrow or not part.placement or quantization_settings(part.config):
        return part
    # A tensor that the model has no place for could be a scale under a name that is not known.
    if part.placement.unplaced or part.has_own_code:
        return part
    widened = {tensor.name: stored_as(tensor, _stated_dtype(part.config)) for tensor in narrow}
    return replace(part.with_tensors({**tensors, **widened}), was_quantized=True)


def _stated_dtype(config: Mapping[str, Any]) -> str:
    stated = str(config.get("dtype") or config.get("torch_dtype"))
    return {"float16": "F16", "float32": "F32"}.get(stated, "BF16")


def _with_quantizer_settings(part: Part) -> Mapping[str, Any]:
    """Gives the config, with the settings that the first GPTQ and AWQ models have in a file of their own."""
    files = part.weights.tree.files
    paths = [join(part.weights.folder, name) for name in ("quantize_config.json", "quant_config.json")]
    blob = next((files[path] for path in paths if path in files), None)
    if quantization_settings(part.config) or not blob:
        return part.config
    return {**part.config, "quantization_config": json_file.read_object(blob)}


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


def dequantize(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint | None:
    """Applies each layer's scales, or returns None if no layer has any. Forms that are not known stay."""
    if all(tensor.dtype in FULL_PRECISION for tensor in checkpoint.tensors.values()):
        return None
    # Most sources are not quantized, and need not pay for importing these decoders.
    from hubconv_core.schemes.imported import decoded_layers

    settings = quantization_settings(config)
    if settings.get("transform_config"):
        # The weights were rotated first, so codes times scales are not the weights.
        return None
    dtype = _stated_dtype(config)
    markers = {} if is_model_optimizers(config) else _markers_in_header(checkpoint.metadata)
    tensors = dict(checkpoint.tensors)
    for name, stored in checkpoint.tensors.items():
        layer, dot, kind = name.rpartition(".")
        if stored.dtype in FULL_PRECISION or kind not in ("weight", "weight_packed"):
            continue
        names = {suffix: layer + dot + suffix for suffix in QUANTIZER_SUFFIXES}
        beside = {suffix: tensors[name] for suffix, name in names.items() if name in tensors}
        marker = markers.get(layer) or beside.get("comfy_quant")
        if scaled := _scaled(stored, beside, marker, settings):
            for used in (stored, *beside.values()):
                del tensors[used.name]
            weight = f"{layer}{dot}weight"
            tensors[weight] = Tensor(weight, dtype, scaled.codes.shape, stored.extent, scaled)
    for decoded in list(decoded_layers(tensors, settings, dtype)):
        for used in decoded.replaces:
            del tensors[used.name]
        tensors[decoded.weight.name] = decoded.weight
    if tensors.keys() == checkpoint.tensors.keys():
        return None
    metadata = {key: value for key, value in checkpoint.metadata.items() if key != QUANTIZATION_METADATA}
    return Checkpoint(_without_leftovers(tensors, dtype), metadata)


def is_model_optimizers(config: Mapping[str, Any]) -> bool:
    """Tells whether the config says that the weights are in the layout of NVIDIA Model-Optimizer."""
    settings = config.get("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == MODEL_OPTIMIZER_METHOD


def _without_leftovers(tensors: Mapping[str, Tensor], dtype: str) -> dict[str, Tensor]:
    # ComfyUI's older form leaves some fp8 tensors without a scale, and reads those as they are.
    unscaled = tuple(name.removesuffix("scaled_fp8") for name in tensors if name.endswith("scaled_fp8"))
    return {
        name: stored_as(tensor, dtype) if tensor.dtype in _FP8 and name.startswith(unscaled) else tensor
        for name, tensor in tensors.items()
        if name.rpartition(".")[2] not in _MODEL_WIDE
    }


def _markers_in_header(metadata: Mapping[str, str]) -> dict[str, Tensor]:
    """Gives the layer markers in the file's metadata, which ComfyUI reads in place of marker tensors."""
    text = metadata.get(QUANTIZATION_METADATA, "{}").encode()
    layers = json_file.read_object(MemoryBlob(QUANTIZATION_METADATA, memoryview(text))).get("layers")
    return {
        layer: Tensor.of_file(MemoryBlob(QUANTIZATION_METADATA, memoryview(json.dumps(marker).encode())))
        for layer, marker in (layers.items() if isinstance(layers, dict) else ())
    }


def _scaled(
    stored: Tensor, beside: Mapping[str, Tensor], marker: Tensor | None, settings: Mapping[str, Any]
) -> Scaled | None:
    """Gives the layer's weight as computed from its codes and scales, or None if its form is not known."""
    grid = next((beside[suffix] for suffix in _SCALES if suffix in beside), None)
    overall = next((beside[suffix] for suffix in _OVERALL_SCALES if suffix in beside), None)
    if not grid or not stored.shape or beside.keys() & set(_NOT_UNDERSTOOD):
        return None
    if marker and marker.size > _MAX_MARKER_BYTES:
        return None
    if overall and (overall.count != 1 or overall.dtype not in FULL_PRECISION):
        return None
    layer = StoredLayer(stored, grid, overall, marker, _stated_groups(settings))
    codes = next((found for recognise in _RECOGNISERS if (found := recognise(layer))), None)
    if codes is None:
        return None
    smoothing = beside.get("pre_quant_scale")
    factors = tuple(beside[name] for name in _LOW_RANK if name in beside)
    is_matrix = len(codes.shape) == 2 and codes.shape[1] <= MAX_ROW_ELEMENTS
    needs_rows = codes.packing or smoothing or factors or grid.dtype not in FULL_PRECISION
    if (needs_rows and not is_matrix) or not _corrections_fit(codes.shape, smoothing, factors):
        return None
    if marker and not layer.has_float_scales:
        scales = _swizzled(codes, grid)
    else:
        scales = Scales(grid, _block(codes, grid, settings))
    return Scaled(codes, replace(scales, overall=overall), marker, smoothing, factors)


def _corrections_fit(shape: tuple[int, ...], smoothing: Tensor | None, factors: Sequence[Tensor]) -> bool:
    if smoothing and smoothing.count != shape[-1]:
        return False
    if not factors:
        return True
    rank = factors[0].shape[1:]
    return [factor.shape for factor in factors] == [(shape[0], *rank), (*rank, shape[-1])]


def _swizzled(codes: Codes, grid: Tensor) -> Scales:
    rows, columns = codes.shape
    width = codes.scheme.block
    tiles = math.ceil(rows / 128) * math.ceil(columns / width / 4)
    if columns % width or grid.count != tiles * 512:
        raise _misfit(codes, grid)
    return Scales(grid, (1, width), swizzled=True)


def _block(codes: Codes, scale: Tensor, settings: Mapping[str, Any]) -> tuple[int, int]:
    """Gives the numbers of rows and of columns that share one scale."""
    if scale.count == 1:
        return 1, 1
    if len(codes.shape) == 2 and len(scale.shape) in (1, 2) and scale.count and codes.stored.count:
        rows, columns = codes.shape
        grid = (*scale.shape, 1)[:2]
        # A stated size comes first: edge blocks are partial, so the shapes alone can fit several.
        for block in [*_stated_blocks(settings), (1, columns), (128, 128)]:
            if (math.ceil(rows / block[0]), math.ceil(columns / block[1])) == grid:
                return block
        if rows % grid[0] == columns % grid[1] == 0:
            return rows // grid[0], columns // grid[1]
    raise _misfit(codes, scale)


def _misfit(codes: Codes, scale: Tensor) -> HubconvError:
    return HubconvError(
        f"{scale.name} {list(scale.shape)} does not fit {codes.stored.name} {list(codes.shape)}.",
        "Convert the full-precision original.",
    )


def _stated_groups(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups = settings.get("config_groups")
    if not isinstance(groups, dict):
        return []
    found = [group.get("weights") for group in groups.values() if isinstance(group, dict)]
    return [weights for weights in found if isinstance(weights, dict)]


def _stated_blocks(settings: Mapping[str, Any]) -> Iterator[tuple[int, int]]:
    for size in [
        settings.get("weight_block_size"),
        *(weights.get("block_structure") for weights in _stated_groups(settings)),
    ]:
        if (
            isinstance(size, list)
            and len(size) == 2
            and all(type(side) is int and 0 < side <= 65536 for side in size)
        ):
            yield size[0], size[1]
