"""What a family file says about a model that ComfyUI loads as a text encoder."""

from collections.abc import Mapping
from typing import Any, Literal

from hubconv_core.models.entry import Entry
from hubconv_core.models.settings import sub_config

# For each setting, the values with which ComfyUI computes what transformers does.
AllowedValues = dict[str, tuple[bool | int | float | str, ...]]
# These leave the positions of a short prompt alone, whatever their factor.
_UNSCALED_ROPE_TYPES = ("default", "mrope", "dynamic")


class EncoderSize(Entry):
    """One size of the model. ComfyUI reads no config for a text encoder, and has each size in its code."""

    title: str
    width: int
    feed_forward: int
    layers: tuple[int, ...]
    vocabulary: tuple[int, ...]
    # These are added to the family's.
    settings: AllowedValues = {}
    # These are tried before the family's.
    prefixes: tuple[tuple[str, str], ...] = ()
    # ComfyUI runs only this many layers, so the later ones are left out.
    used_layers: int | None = None
    applies_scales: bool = True
    # ComfyUI ships this size's tokenizer, and does not read the family's.
    has_own_tokenizer: bool = False


class TextEncoderNames(Entry):
    """How a transformers model's tensors become those of a text encoder in ComfyUI."""

    # Regular expressions with their replacements. The first that matches the start of a name is used.
    prefixes: tuple[tuple[str, str], ...] = ()
    # Tensors whose names start with one of these are left out.
    unused: tuple[str, ...] = ()
    # A file to store in the weights file, and the name of the tensor that holds it.
    tokenizer: str | None = None
    tokenizer_tensor: Literal["spiece_model", "tekken_model", "tokenizer_json"] = "spiece_model"
    sizes: tuple[EncoderSize, ...] = ()
    # A model of another size is no text encoder at all. Without this it gets a warning.
    only_these_sizes: bool = False
    settings: AllowedValues = {}
    # Without this, ComfyUI would compute with the codes of a scaled layer as if they were its weights.
    applies_scales: bool = True
    # The label under which ComfyUI-GGUF loads it. There is no GGUF without one.
    gguf_architecture: Literal["t5encoder", "qwen2vl", "qwen3", "qwen3vl"] | None = None
    # ComfyUI multiplies by the head's weight itself, so ComfyUI-GGUF gets no chance to unpack it.
    reads_head_directly: bool = False


def stated_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the language model's settings, with those of rope alike for transformers 4 and 5."""
    settings = {**config, **sub_config(config, "text_config")}
    rope = sub_config(settings, "rope_scaling") or sub_config(settings, "rope_parameters")
    if "full_attention" in rope:
        local_theta = sub_config(rope, "sliding_attention").get("rope_theta")
        settings["rope_local_base_freq"] = local_theta or settings.get("rope_local_base_freq")
        rope = sub_config(rope, "full_attention")
    settings["rope_theta"] = rope.get("rope_theta", settings.get("rope_theta"))
    is_scaled = rope.get("rope_type", rope.get("type", "default")) not in _UNSCALED_ROPE_TYPES
    settings["rope_scaling_factor"] = rope.get("factor", 1) if is_scaled else 1
    return {key: value for key, value in settings.items() if value is not None}
