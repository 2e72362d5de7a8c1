"""Recognises quantized layers, so that they are read as the values that their loader computes with."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from hubconv_core.blob import MemoryBlob
from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Checkpoint, Spec, Tensor
from hubconv_core.transforms.scaled import Codes, Scaled, Scales
from hubconv_core.transforms.views import stored_as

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
COMPANIONS = (*_SCALES, *_OVERALL_SCALES, *_LOW_RANK, *_RUNTIME, *_NOT_UNDERSTOOD, "pre_quant_scale")
QUANTIZATION_METADATA = "_quantization_metadata"
_MAX_MARKER_BYTES = 10_000


def dequantize(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint | None:
    """None if it holds no scaled layer. Layers in a form that is not understood stay as they are."""
    tensors, settings = dict(checkpoint.tensors), config.get("quantization_config")
    settings = settings if isinstance(settings, dict) else {}
    dtype = {"float16": "F16", "float32": "F32"}.get(
        str(config.get("dtype") or config.get("torch_dtype")), "BF16"
    )
    markers = {} if settings.get("quant_method") == "modelopt" else _markers_in_header(checkpoint.metadata)
    for name, stored in checkpoint.tensors.items():
        layer, dot, kind = name.rpartition(".")
        if (
            kind not in ("weight", "weight_packed")
            or stored.dtype in FULL_PRECISION
            or settings.get("transform_config")
        ):
            continue
        names = {suffix: layer + dot + suffix for suffix in COMPANIONS}
        beside = {suffix: tensors[name] for suffix, name in names.items() if name in tensors}
        if scaled := _scaled(
            stored, beside | ({"comfy_quant": markers[layer]} if layer in markers else {}), settings
        ):
            for used in (stored, *beside.values()):
                del tensors[used.name]
            weight = f"{layer}{dot}weight"
            tensors[weight] = Tensor(weight, dtype, scaled.codes.shape, stored.extent, scaled)
    if tensors.keys() == checkpoint.tensors.keys():
        return None
    # ComfyUI's older form leaves some fp8 tensors without a scale, and reads those as they are.
    unscaled = tuple(name.removesuffix("scaled_fp8") for name in tensors if name.endswith("scaled_fp8"))
    for name, tensor in list(tensors.items()):
        if name.rpartition(".")[2] in _MODEL_WIDE:
            del tensors[name]
        elif tensor.dtype in _FP8 and name.startswith(unscaled):
            tensors[name] = stored_as(tensor, dtype)
    metadata = {key: value for key, value in checkpoint.metadata.items() if key != QUANTIZATION_METADATA}
    return Checkpoint(tensors, metadata)


def _markers_in_header(metadata: Mapping[str, str]) -> dict[str, Tensor]:
    """ComfyUI reads these in place of the marker tensors."""
    text = metadata.get(QUANTIZATION_METADATA, "{}").encode()
    layers = json_file.read_object(MemoryBlob(QUANTIZATION_METADATA, memoryview(text))).get("layers")
    return {
        layer: Tensor.of_file(MemoryBlob(QUANTIZATION_METADATA, memoryview(json.dumps(marker).encode())))
        for layer, marker in (layers.items() if isinstance(layers, dict) else ())
    }


def _scaled(stored: Tensor, beside: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Scaled | None:
    grid = next((beside[suffix] for suffix in _SCALES if suffix in beside), None)
    overall = next((beside[suffix] for suffix in _OVERALL_SCALES if suffix in beside), None)
    marker = beside.get("comfy_quant")
    if (
        not grid
        or not stored.shape
        or beside.keys() & set(_NOT_UNDERSTOOD)
        or (marker and marker.size > _MAX_MARKER_BYTES)
    ):
        return None
    if overall and (overall.count != 1 or overall.dtype not in FULL_PRECISION):
        return None
    has_plain_scale = grid.dtype in FULL_PRECISION and not overall
    if (stored.dtype in (*_FP8, "I8") and has_plain_scale) or (
        stored.dtype == "F8_E4M3" and grid.dtype in ("U8", "F8_E8M0") and len(grid.shape) == 2 and not overall
    ):
        codes = Codes(stored)
    elif stored.dtype == "U8" and grid.dtype == "F8_E4M3" and overall:
        codes = Codes(stored, "high nibble first" if marker else "low nibble first")
    elif stored.dtype == "I32" and has_plain_scale and _is_packed_int8(settings):
        codes = Codes(stored, "plus 128")
    else:
        return None
    shape = codes.shape
    smoothing, factors = (
        beside.get("pre_quant_scale"),
        tuple(beside[name] for name in _LOW_RANK if name in beside),
    )
    is_matrix = len(shape) == 2 and shape[1] <= MAX_ROW_ELEMENTS
    if not is_matrix and (
        codes.packing != "plain" or smoothing or factors or grid.dtype not in FULL_PRECISION
    ):
        return None
    rank = factors[0].shape[1:] if factors else ()
    if (smoothing and smoothing.count != shape[-1]) or [f.shape for f in factors] not in (
        [],
        [(shape[0], *rank), (*rank, shape[-1])],
    ):
        return None
    if marker and not has_plain_scale:
        scales = _swizzled(Spec(stored.name, codes.dtype, shape), grid)
    else:
        scales = Scales(grid, _block(Spec(stored.name, codes.dtype, shape), grid, settings))
    return Scaled(codes, replace(scales, overall=overall), marker, smoothing, factors)


def _is_packed_int8(settings: Mapping[str, Any]) -> bool:
    return {(str(scheme.get("num_bits")), str(scheme.get("type"))) for scheme in _schemes(settings)} == {
        ("8", "int")
    }


def _swizzled(codes: Spec, grid: Tensor) -> Scales:
    width, (rows, columns) = 16 if codes.dtype == "F4" else 32, codes.shape
    if columns % width or grid.count != -(-rows // 128) * -(-columns // width // 4) * 512:
        raise _misfit(codes, grid)
    return Scales(grid, (1, width), swizzled=True)


def _block(codes: Spec, scale: Tensor, settings: Mapping[str, Any]) -> tuple[int, int]:
    if scale.count == 1:
        return 1, 1
    if len(codes.shape) == 2 and len(scale.shape) in (1, 2) and scale.count and codes.count:
        (rows, columns), grid = codes.shape, (*scale.shape, 1)[:2]
        # A stated size comes first: edge blocks are partial, so the shapes alone can fit several.
        for block in [*_stated_blocks(settings), (1, columns), (128, 128)]:
            if (-(-rows // block[0]), -(-columns // block[1])) == grid:
                return block
        if rows % grid[0] == columns % grid[1] == 0:
            return rows // grid[0], columns // grid[1]
    raise _misfit(codes, scale)


def _misfit(codes: Spec, scale: Tensor) -> HubconvError:
    return HubconvError(
        f"{scale.name} {list(scale.shape)} does not fit {codes.name} {list(codes.shape)}.",
        "Convert the full-precision original.",
    )


def _schemes(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups = settings.get("config_groups")
    found = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if isinstance(groups, dict)
        else []
    )
    return [scheme for scheme in found if isinstance(scheme, dict)]


def _stated_blocks(settings: Mapping[str, Any]) -> Iterator[tuple[int, int]]:
    for size in [
        settings.get("weight_block_size"),
        *(scheme.get("block_structure") for scheme in _schemes(settings)),
    ]:
        if (
            isinstance(size, list)
            and len(size) == 2
            and all(type(side) is int and 0 < side <= 65536 for side in size)
        ):
            yield size[0], size[1]
