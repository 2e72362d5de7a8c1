"""Turns a model into its quantized simulation, by a calibration."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import nn

from hubconv.calibration.simulation.attention import quantize_attention
from hubconv.calibration.simulation.layers import install, modules_by_name, unwrapped
from hubconv.calibration.simulation.numerics import Stored, scale_for, stored_weight
from hubconv_core.formats.calibration_file import (
    DOWN,
    FORMAT_RULES,
    SMOOTHING,
    UP,
    CalibrationRecord,
    tensor_name,
)


@torch.no_grad()
def quantize_model(
    model: nn.Module,
    component: str,
    record: CalibrationRecord,
    tensors: Mapping[str, torch.Tensor],
    *,
    compress: bool,
) -> None:
    modules = modules_by_name(model)
    layers = record.components[component].layers
    groups: dict[str, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        groups[layer.group].append(name)
    for group in groups.values():
        names = {
            name: {kind: tensor_name(component, name, kind) for kind in (SMOOTHING, UP, DOWN)}
            for name in group
        }
        extras = {
            name: {kind: tensors[key] for kind, key in keys.items() if key in tensors}
            for name, keys in names.items()
        }
        weights = {name: _residual(modules[unwrapped(name)].weight.float(), extras[name]) for name in group}
        shared = torch.stack([weight.abs().max() for weight in weights.values()]).max()
        for name, weight in weights.items():
            peak = shared if FORMAT_RULES[record.format].has_blocks else weight.abs().max()
            stored = stored_weight(weight, peak, record.format, record.block_size) | extras[name]
            stored["input_scale"] = scale_for(layers[name].input_peak, record.format)
            install(modules[unwrapped(name)], name, stored, compress=compress)
    quantize_attention(model, record.components[component].attention)


def _residual(weight: torch.Tensor, extras: Stored) -> torch.Tensor:
    if SMOOTHING in extras:
        weight = weight / extras[SMOOTHING].to(weight)
    return weight - extras[UP].to(weight) @ extras[DOWN].to(weight) if UP in extras else weight
