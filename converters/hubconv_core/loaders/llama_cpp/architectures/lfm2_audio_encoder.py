"""LFM2-Audio's `mmproj`: the conformer that turns sound into the backbone's inputs.

Its names and keys follow convert_hf_to_gguf.py of llama.cpp b9222.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, GGUFType, Keys, VisionProjectorType, get_tensor_name_map

from hubconv_core.dtypes import Bytes
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import gguf
from hubconv_core.loaders.llama_cpp.model_config import MAX_LAYERS, ModelConfig
from hubconv_core.source.model import Part
from hubconv_core.tensor import Checkpoint, Computed, Reader, Tensor
from hubconv_core.tensor_views import Run, by_new_name

_EPSILON = 1e-5
# The last stage of subsampling is convolution 6, and gguf's name map numbers those as it does layers.
_LEAST_LAYERS_IN_MAP = 7
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def encoder_checkpoint(main: Part) -> Checkpoint:
    config = ModelConfig(main.config)
    encoder = config.section("encoder")
    layers = encoder.count("n_layers", most=MAX_LAYERS)
    encoder.require("conv_norm_type", "batch_norm")
    names = get_tensor_name_map(MODEL_ARCH.MMPROJ, max(layers, _LEAST_LAYERS_IN_MAP))
    source = main.checkpoint.tensors
    own = [
        _adapted(tensor, source)
        for name, tensor in source.items()
        if name.startswith(("conformer.", "audio_adapter.", "audio_embedding."))
        and not name.endswith(_STATISTICS)
    ]
    named = [(names.get_name(tensor.name, (".weight", ".bias")) or "", tensor) for tensor in own]
    if unknown := [tensor.name for name, tensor in named if not name]:
        raise HubconvError(
            f"llama.cpp's audio encoder has no place for {some_of(unknown)}.", "Use an LFM2-Audio release."
        )
    tensors = by_new_name(named)
    if missing := [layer for layer in range(layers) if f"a.blk.{layer}.conv_norm.weight" not in tensors]:
        raise HubconvError(f"The source lacks conformer.layers.{missing[0]}.", "Download it again.")
    keys: dict[str, gguf.Value] = {
        Keys.General.ARCHITECTURE: MODEL_ARCH_NAMES[MODEL_ARCH.MMPROJ],
        Keys.General.TYPE: GGUFType.MMPROJ,
        Keys.Clip.HAS_AUDIO_ENCODER: True,
        Keys.Clip.PROJECTOR_TYPE: VisionProjectorType.LFM2A,
        Keys.ClipAudio.PROJECTION_DIM: config.section("lfm").count("hidden_size"),
        Keys.ClipAudio.EMBEDDING_LENGTH: encoder.count("d_model"),
        Keys.ClipAudio.FEED_FORWARD_LENGTH: encoder.count("d_model"),
        Keys.ClipAudio.BLOCK_COUNT: layers,
        Keys.ClipAudio.Attention.HEAD_COUNT: encoder.count("n_heads"),
        Keys.ClipAudio.Attention.LAYERNORM_EPS: _EPSILON,
        Keys.ClipAudio.NUM_MEL_BINS: encoder.count("feat_in"),
    }
    return Checkpoint(tensors, {}, gguf.fields_of(keys))


def _adapted(tensor: Tensor, source: Mapping[str, Tensor]) -> Tensor:
    module, _, kind = tensor.name.rpartition(".")
    if module.endswith(".batch_norm"):
        inputs = [source.get(f"{module}.{name}") for name in ("weight", "bias", *_STATISTICS[:2])]
        sound = [each for each in inputs if each and each.shape == tensor.shape]
        if len(sound) < len(inputs):
            raise HubconvError(
                f"{module} lacks its weights or running statistics.", "Download the model again."
            )
        return replace(tensor, dtype="F32", computed=_FoldedNorm(sound, is_bias=kind == "bias"))
    if module.startswith("conformer.pre_encode.conv.") and kind == "bias":
        return replace(tensor, shape=(tensor.count, 1, 1))
    if "wise_conv" in module and len(tensor.shape) == 3:
        return replace(tensor, shape=(tensor.shape[0], tensor.shape[1] * tensor.shape[2]))
    return tensor


class _FoldedNorm(Computed):
    """A batch norm as the scale or the shift that it amounts to, which is all that llama.cpp applies."""

    dtype = "F32"

    def __init__(self, inputs: list[Tensor], *, is_bias: bool) -> None:
        self._inputs = inputs
        self._is_bias = is_bias

    def settings(self) -> Sequence[object]:
        return "folded norm", self._inputs, self._is_bias, _EPSILON

    def inputs(self, elements: range) -> Iterator[Run]:
        return ((tensor, elements) for tensor in self._inputs)

    def read(self, reader: Reader, elements: range) -> Bytes:
        weight, bias, mean, variance = (tensor.values(reader, elements) for tensor in self._inputs)
        scale = weight / np.sqrt(variance + np.float32(_EPSILON))
        return np.asarray(bias - mean * scale if self._is_bias else scale).view(np.uint8)
