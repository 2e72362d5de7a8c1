"""Layers in ComfyUI's quantized forms, as comfy-kitchen itself writes and reads them."""

import json

import torch
from comfy_kitchen import tensor as kitchen

_ROTATED = {"convrot": True, "convrot_groupsize": 256}
# Each form's layout, the arguments of its quantizer, and its marker.
FORMS = {
    "fp8": (kitchen.TensorCoreFP8Layout, {}, {"format": "float8_e4m3fn"}),
    "mxfp8": (kitchen.TensorCoreMXFP8Layout, {}, {"format": "mxfp8"}),
    "nvfp4": (kitchen.TensorCoreNVFP4Layout, {}, {"format": "nvfp4"}),
    "convrot": (
        kitchen.TensorWiseINT8Layout,
        {"per_channel": True, **_ROTATED},
        {"format": "int8_tensorwise", **_ROTATED},
    ),
    "convrot-64": (
        kitchen.TensorWiseINT8Layout,
        {"per_channel": True, "convrot": True, "convrot_groupsize": 64},
        {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 64}},
    ),
    "w4a4": (kitchen.TensorCoreConvRotW4A4Layout, {}, {"format": "convrot_w4a4"}),
    "w4a8": (kitchen.AsymW4A8Int8Layout, {}, {"format": "asym_w4a8_int8"}),
    "w4a8-even-levels": (
        kitchen.AsymW4A8Int8Layout,
        {"codebook": False, "group_size": 32, "convrot_groupsize": 64, "scale_dtype": torch.float32},
        {"format": "asym_w4a8_int8", "group_size": 32, "convrot_groupsize": 64},
    ),
    "w6a8": (kitchen.AsymW4A8Int8Layout, {"bits": 6}, {"format": "w6a8_int8", "group_size": 16}),
}


def quantized(tensors, form, names):
    """Gives the stored tensors, each layer's marker, and the values that comfy-kitchen decodes them to."""
    layout, options, marker = FORMS[form]
    stored, values = dict(tensors), dict(tensors)
    for name in names:
        codes, parameters = layout.quantize(tensors[name].float(), **options)
        for ending, tensor in layout.state_dict_tensors(codes, parameters).items():
            is_exponent = tensor.dtype == torch.float8_e8m0fnu
            stored[name + ending] = (tensor.view(torch.uint8) if is_exponent else tensor).contiguous()
        values[name] = layout.dequantize(codes, parameters)
    return stored, {name.removesuffix(".weight"): marker for name in names}, values


def marker_tensors(markers):
    return {
        f"{layer}.comfy_quant": torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
        for layer, marker in markers.items()
    }


def header(markers, without_prefix=""):
    layers = {layer.removeprefix(without_prefix): marker for layer, marker in markers.items()}
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
