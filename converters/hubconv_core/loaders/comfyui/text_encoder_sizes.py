"""Compares a text encoder with the sizes and settings that ComfyUI has in its code."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from hubconv_core.errors import HubconvError
from hubconv_core.models.text_encoders import EncoderSize, TextEncoderNames, stated_settings
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.units import counted

# These are ComfyUI's names for T5, and for the decoders.
EMBEDDINGS = ("shared.weight", "model.embed_tokens.weight", "model.language_model.embed_tokens.weight")
LAYER = re.compile(r"(?:encoder\.block|model\.(?:language_model\.)?layers)\.(\d{1,4})\.")
_FEED_FORWARD = re.compile(r"\.0\.(mlp\.up_proj|layer\.1\.DenseReluDense\.wi(_1)?)\.weight(_packed)?$")


@dataclass(frozen=True)
class Measurements:
    """A model's sizes, as far as its tensors show them. Packing a weight changes none of them."""

    layers: int
    width: int | None = None
    vocabulary: int | None = None
    feed_forward: int | None = None

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        in_layers = {name: int(found[1]) for name in tensors if (found := LAYER.match(name))}
        layers = max(in_layers.values(), default=-1) + 1
        embedding = next((tensors[name].shape for name in EMBEDDINGS if name in tensors), ())
        if len(embedding) != 2:
            return cls(layers)
        up = next((tensors[name].shape for name in in_layers if _FEED_FORWARD.search(name)), ())
        return cls(layers, width=embedding[1], vocabulary=embedding[0], feed_forward=up[0] if up else None)

    def size_among(self, names: TextEncoderNames) -> EncoderSize | None:
        for size in names.sizes:
            has_widths = self.width == size.width and self.feed_forward in (size.feed_forward, None)
            if has_widths and self.layers in size.layers and self.vocabulary in size.vocabulary:
                return size
        return None


def check_settings(part: Part, names: TextEncoderNames, size: EncoderSize) -> None:
    """Refuses a model that ComfyUI would load, and then run with other settings than its own."""
    if differences := _differences(part.config, {**names.settings, **size.settings}):
        raise HubconvError(
            f"ComfyUI would run {part.weights.label} as {size.title}, whose settings it has in its code, and "
            f"so compute something else: {differences}.",
            "To convert it all the same, put ComfyUI's values in config.json.",
        )


def note_on_other_size(part: Part, names: TextEncoderNames, measured: Measurements) -> str:
    note = (
        f"ComfyUI may not load {part.weights.label}, which has {counted(measured.layers, 'layer')} "
        "of width "
        f"{measured.width} and {measured.vocabulary} tokens. Of this family it is known to build only: "
        f"{', '.join(size.title for size in names.sizes)}."
    )
    if differences := _differences(part.config, names.settings):
        note += f" It would also compute with other settings: {differences}."
    return note


def _differences(config: Mapping[str, Any], allowed: Mapping[str, tuple[object, ...]]) -> str:
    stated = stated_settings(config) if config else {}
    return "; ".join(
        f"{key} is {str(stated[key])[:50]}, where ComfyUI has {values[0]}"
        for key, values in allowed.items()
        if values and key in stated and stated[key] not in values
    )
