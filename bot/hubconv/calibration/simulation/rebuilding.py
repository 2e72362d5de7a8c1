"""Builds a model from its config and tensors, with only diffusers' and transformers' own classes."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hubconv.calibration.simulation.attention import quantize_attention
from hubconv.calibration.simulation.layers import STORED_KINDS, install, modules_by_name, unwrapped
from hubconv.calibration.simulation.numerics import Stored, decoded_weight
from hubconv_core.errors import HubconvError, some_of


def config_of(model: nn.Module) -> str:
    """Gives the model's config as JSON, without the folder that it was loaded from."""
    if hasattr(model, "to_json_string"):
        config = json.loads(model.to_json_string())
    else:
        config = json.loads(model.config.to_json_string(use_diff=False)) | {
            "architectures": [type(model).__name__]
        }
    return json.dumps({key: value for key, value in config.items() if key != "_name_or_path"})


def rebuild(
    config: Mapping[str, Any], tensors: Stored, dtype: torch.dtype | None, *, compress: bool
) -> nn.Module:
    """Builds the model, in which layers with a `weight_scale` are quantized. It uses `tensors` up."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    names = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
    layers = {
        name: {kind: tensors.pop(f"{name}.{kind}") for kind in STORED_KINDS if f"{name}.{kind}" in tensors}
        for name in names
    }
    peaks = {name: float(tensors.pop(name)) for name in list(tensors) if name.endswith("_quantizer._amax")}
    floats = [tensor for tensor in tensors.values() if tensor.is_floating_point()]
    usual = dtype or (max(floats, key=torch.numel).dtype if floats else torch.float32)
    if "_class_name" in config:
        model = _diffusers_model(config, tensors, list(layers), usual, casts=dtype is not None)
    else:
        dense = {f"{name}.weight": decoded_weight(stored).to(usual) for name, stored in layers.items()}
        model = _transformers_model(config, tensors | dense, usual)
    modules = modules_by_name(model)
    for name, stored in layers.items():
        install(modules[unwrapped(name)], name, stored, compress=compress)
    quantize_attention(model, peaks)
    return model.eval().requires_grad_(requires_grad=False)


def _class_in(library: Any, name: object, base: type) -> Any:
    found = getattr(library, str(name), None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise HubconvError(
            f"{library.__name__} has no model class {str(name)[:100]}, and hubconv runs no other code.",
            "Try upgrading it.",
        )
    return found


def _diffusers_model(
    config: Mapping[str, Any], tensors: Stored, quantized: list[str], dtype: torch.dtype, *, casts: bool
) -> nn.Module:
    import diffusers
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        model = _class_in(diffusers, config["_class_name"], diffusers.ModelMixin).from_config(config)
    wide = set(model._keep_in_fp32_modules or ())
    for name, tensor in tensors.items():
        if casts and tensor.is_floating_point():
            tensors[name] = tensor.to(torch.float32 if wide & set(name.split(".")) else dtype)
    absent = {f"{name}.weight": model.get_submodule(name).weight.to(dtype) for name in quantized}
    report = model.load_state_dict(tensors | absent, strict=False, assign=True)
    _check_complete(report.missing_keys)
    return model


def _transformers_model(config: Mapping[str, Any], tensors: Stored, dtype: torch.dtype) -> nn.Module:
    import transformers

    kind = _class_in(
        transformers, next(iter(config.get("architectures") or ()), None), transformers.PreTrainedModel
    )
    settings = kind.config_class.from_dict(without_kernel_choices(config))
    model, report = kind.from_pretrained(
        None, config=settings, state_dict=tensors, dtype=dtype, output_loading_info=True
    )
    _check_complete(sorted(report["missing_keys"]))
    return model


def without_kernel_choices(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the keys that can name a Hub repo, whose code transformers would fetch and run."""
    return {
        key: without_kernel_choices(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if "_implementation" not in key
    }


def _check_complete(missing: list[str]) -> None:
    if missing:
        raise HubconvError(f"The quantized model lacks {some_of(missing)}.", "Export it again.")
