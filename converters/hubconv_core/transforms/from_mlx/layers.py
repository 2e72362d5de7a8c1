"""Decodes an MLX source's quantized layers, also those that its config.json says nothing about."""

from dataclasses import asdict, replace

from hubconv_core.models.blueprint import Role
from hubconv_core.models.mlx_types import MlxType
from hubconv_core.models.placement import Placement
from hubconv_core.schemes.imported.mlx_layers import stored_layers
from hubconv_core.source.model import Part, quantization_settings, without_quantization_settings
from hubconv_core.transforms.dequantize import dequantized
from hubconv_core.transforms.from_mlx.names import as_one_matrix


def decoded(part: Part, rules: MlxType | None) -> Part:
    """Reads each layer as mlx-lm 0.32.2 does: by its own entry, or else by its shapes and its true width."""
    layers = list(stored_layers(part.checkpoint.tensors))
    if not layers:
        return _without_stale_settings(part)
    settings = dict(quantization_settings(part.config))
    blueprint = part.match.blueprint
    placement = Placement(blueprint, part.config, ()) if blueprint else None
    for layer in layers:
        if settings.get(layer.path, True) is not True:
            continue
        name = as_one_matrix(layer.weight.name, rules) if rules else layer.weight.name
        if form := layer.evident_form(_width_of(name, placement) if placement else None):
            settings[layer.path] = asdict(form)
    config = {
        **without_quantization_settings(part.config),
        "quantization_config": settings,
    }
    return dequantized(replace(part, config=config))


def _width_of(name: str, placement: Placement) -> int | None:
    """Gives the number of a layer's inputs, if the config implies it."""
    place = placement.place_for(name)
    if place is None or len(place.slot.shape) != 2:
        return None
    outputs, inputs = place.slot.shape
    return place.placed.settings.size(outputs if place.slot.role is Role.CONV1D else inputs)


def _without_stale_settings(part: Part) -> Part:
    """Drops the settings that stay in the config of a model that was dequantized, or fused with a LoRA."""
    plain = replace(part, config=without_quantization_settings(part.config))
    if "quant_method" in quantization_settings(part.config) or plain.sign_of_quantization:
        return part
    return plain
