"""Shrinks the default config of any denoiser of diffusers, and keeps every kind of layer that it has."""

import inspect
import re
from typing import Any

import diffusers

from benchmarks.census.special_denoisers import REQUIRED, TINY

Config = dict[str, Any]

CHANNELS = 4
# The width of every text or picture encoder that feeds a tiny denoiser.
CONTEXT = 32
HEAD_SIZE = 32
_DENOISER_MODULE = re.compile(r"(transformers|unets|controlnets)\.")
DEPTH = re.compile(r"(?!.*(_per_|text_layers))\w*(layers?|depth|blocks)")
# The first expression that matches a key gives the most that its value may be.
_SIZES = {
    DEPTH.pattern: 2,
    r".*layers_per_block": 1,
    r".*(vocab|codebook)_size": 160,
    r".*(head_dim|dim_head|d_kv)": HEAD_SIZE,
    r".*heads?": 2,
    r".*groups": 8,
    r"num_experts": 4,
    r"(audio_)?(in|out|latent|io)_channels|(in|out)_(visual_)?dim": CHANNELS,
    r"sample_(size|height|width)|pos_embed_max_size": 8,
    r".*(intermediate|ffn|ff_|d_ff).*(size|dim)|intermediate_size|d_ff": 128,
    r"hidden_size|(model_|dit_|d_|embed_)?(dim|model)|model_channels|caption_projection_dim": 64,
    r".*(_dim|_dim2|_t5|caption_channels|_in_channels|states_channels|encoder_hidden_size)": CONTEXT,
}
# These lists share a head's width out among the axes of its rotary embedding.
_ROTARY_AXES = re.compile(r"axes_dims?(_rope)?|rope_(axes_dim|dim|dim_list)")
_AXIS_SIZES = {2: [16, 16], 3: [8, 12, 12], 4: [8, 8, 8, 8]}


def denoiser_classes() -> list[str]:
    """Lists the transformers, UNets and ControlNets, less those that only hold others and have no config."""
    exports = diffusers.models._import_structure
    names = [name for module in exports if _DENOISER_MODULE.match(module) for name in exports[module]]
    return sorted(name for name in names if hasattr(class_named(name), "from_config") and "Multi" not in name)


def class_named(name: str) -> Any:
    return getattr(diffusers.models, name)


def default_config(name: str) -> Config:
    """Gives the class's own settings, with a value for each that has no usable default."""
    parameters = _parameters(class_named(name)).values()
    config = {each.name: _as_json(each.default) for each in parameters if each.default is not each.empty}
    return config | REQUIRED.get(name, {})


def tiny_config(name: str) -> Config:
    config = {key: _shrunk(key, value) for key, value in default_config(name).items()}
    if "down_block_types" in config:
        config |= _with_two_levels(config)
    return config | TINY.get(name, {})


def annotation_of(name: str, key: str) -> str:
    return str(_parameters(class_named(name))[key].annotation)


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(kind.__init__).parameters)


def _as_json(value: object) -> object:
    return [_as_json(each) for each in value] if isinstance(value, tuple | list) else value


def _shrunk(key: str, value: object) -> object:
    if isinstance(value, list) and _ROTARY_AXES.fullmatch(key):
        return _AXIS_SIZES[len(value)]
    if type(value) is not int:
        return value
    return min(value, next((most for pattern, most in _SIZES.items() if re.fullmatch(pattern, key)), value))


def _with_two_levels(config: Config) -> Config:
    """Keeps a UNet's first and last level, which between them have its kinds of block."""
    levels = len(config["down_block_types"])
    changes: Config = {}
    for key, value in config.items():
        if not isinstance(value, list) or len(value) != levels:
            continue
        if key.endswith("block_out_channels"):
            changes[key] = [64, 64] if value[0] > 8 else [8, 8]
        elif key.endswith("embedding_out_channels"):
            changes[key] = [8]
        else:
            changes[key] = [_shrunk(key, value[0]), _shrunk(key, value[-1])]
    return changes
