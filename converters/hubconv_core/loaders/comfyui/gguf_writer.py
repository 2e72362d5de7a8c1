"""GGUF files for the ComfyUI-GGUF extension."""

from dataclasses import replace

from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.errors import HubconvError
from hubconv_core.globs import Globs
from hubconv_core.loaders.comfyui.text_encoder_gguf import (
    MAX_NAME_BYTES,
    TextEncoderGgufWriter,
    as_text_encoder_gguf,
)
from hubconv_core.loaders.gguf_kinds import IMAGE_ARCHITECTURES
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model, Part
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import constant
from hubconv_core.writers.gguf import GgufWriter
from hubconv_core.writers.gguf_denoiser import DenoiserGgufWriter
from hubconv_core.writers.order import Order


def as_comfyui_gguf_reads_it(model: Model) -> Model:
    """Makes the last changes to a model that already has ComfyUI's names."""
    return as_text_encoder_gguf(model.with_parts(map(_with_loadable_shapes, model.parts)))


def _with_loadable_shapes(part: Part) -> Part:
    unused = Globs(part.family.dropped)
    tensors = {}
    for name, tensor in part.checkpoint.tensors.items():
        # A trainer's state is stored as bytes, for which GGUF has no type.
        if tensor.dtype != "U8" or not unused.match(name):
            tensors[name] = _loadable(tensor)
    return part.with_tensors(tensors)


def _loadable(tensor: Tensor) -> Tensor:
    # ComfyUI-GGUF fails on a tensor with no axes. ComfyUI takes a vector of one element in its place.
    if not tensor.shape:
        tensor = replace(tensor, shape=(1,))
    # Only the name of an empty marker counts, and GGUF lacks some of the types that people give it.
    if not tensor.count and tensor.dtype not in FULL_PRECISION:
        return constant(tensor.name, [])
    # A mask has the same bytes as integers, and torch casts them back as it loads them.
    if tensor.dtype == "BOOL":
        return replace(tensor, dtype="I8")
    return tensor


def comfyui_gguf_writer(order: Order) -> GgufWriter:
    if order.model.primary_parts[0].match.is_text_encoder:
        return TextEncoderGgufWriter(order)
    return ComfyGgufWriter(order)


class ComfyGgufWriter(DenoiserGgufWriter):
    max_name_bytes = MAX_NAME_BYTES

    def architecture_label(self, part: Part) -> str:
        label = self.known_label(part)
        if label and label in IMAGE_ARCHITECTURES:
            return label
        if label:
            cause = f"ComfyUI-GGUF refuses the architecture {label}."
        else:
            cause = f"hubconv knows no GGUF architecture for {part.weights.label}."
        raise HubconvError(
            cause,
            Phrase(
                "If it is a denoiser that ComfyUI detects, label it with --arch and one of: {}.",
                ", ".join(IMAGE_ARCHITECTURES),
            ),
        )
