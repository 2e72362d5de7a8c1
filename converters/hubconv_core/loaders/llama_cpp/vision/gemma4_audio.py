"""Gemma 4's towers for sound: a conformer, or in the unified model only a projection of the samples."""

import numpy as np

from hubconv_core.loaders.llama_cpp.model_config import MAX_LAYERS, invalid
from hubconv_core.loaders.llama_cpp.vision.gemma4 import clippable
from hubconv_core.loaders.llama_cpp.vision.slots import Slot, in_blocks, linear, norm, reshape, under
from hubconv_core.loaders.llama_cpp.vision.tower import Sizes, Tower, TowerKeys
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import mapped

_EPSILON = 1e-6
_KERNEL = 5
_MEL_BINS = 128
_SAMPLES_PER_TOKEN = 640
_SAMPLING_RATE = 16_000
# How llama.cpp makes the spectrogram.
_SPECTROGRAM = {
    "feature_size": _MEL_BINS,
    "fft_length": 512,
    "fft_overdrive": False,
    "frame_length": 320,
    "frame_length_ms": 20,
    "hop_length": 160,
    "hop_length_ms": 10,
    "input_scale_factor": 1,
    "max_frequency": 8000,
    "mel_floor": 0.001,
    "min_frequency": 0,
    "per_bin_mean": None,
    "per_bin_stddev": None,
    "preemphasis": 0,
}


def _softplus(tensor: Tensor) -> Tensor:
    return mapped(tensor, lambda values: np.logaddexp(values, np.float32(0)))


class _AudioTower(Tower):
    modality = "audio"
    preprocessor_section = "feature_extractor"
    shares_file = True

    def keys(self) -> TowerKeys:
        self.preprocessor.require("sampling_rate", _SAMPLING_RATE)
        return super().keys() | {"clip.audio.num_mel_bins": _MEL_BINS}

    def projection(self, width: int) -> list[Slot]:
        source = "embed_audio.embedding_projection"
        return linear(source, "mm.a.input_projection", self.text_width, width, bias=False)


class Gemma4Audio(_AudioTower):
    projector = "gemma4a"
    modules = ("audio_tower", "embed_audio")
    defaults = {
        "hidden_size": 1024,
        "num_attention_heads": 8,
        "num_hidden_layers": 12,
        "output_proj_dims": 1536,
        "subsampling_conv_channels": [128, 32],
        "use_clipped_linears": True,
    }
    assumes = {
        "attention_chunk_size": 12,
        "attention_context_left": 13,
        "attention_context_right": 0,
        "attention_logit_cap": 50,
        "conv_kernel_size": _KERNEL,
        "gradient_clipping": 1e10,
        "hidden_act": "silu",
        "residual_weight": 0.5,
        "rms_norm_eps": _EPSILON,
    }

    def read_sizes(self) -> Sizes:
        width = self.settings.count("hidden_size")
        layers = self.settings.count("num_hidden_layers", most=MAX_LAYERS)
        heads = self.settings.count("num_attention_heads")
        return Sizes(width=width, feed_forward=4 * width, layers=layers, heads=heads, epsilon=_EPSILON)

    def keys(self) -> TowerKeys:
        for key, value in _SPECTROGRAM.items():
            self.preprocessor.require(key, value)
        return super().keys()

    def slots(self) -> list[Slot]:
        width = self.sizes.width
        block = [
            *self._feed_forward("feed_forward1", ""),
            *self._attention(),
            *self._convolution(),
            *self._feed_forward("feed_forward2", "_1"),
            *norm("norm_out", "ln2", width, bias=False),
        ]
        output_width = self.settings.count("output_proj_dims")
        return [
            *under("audio_tower.subsample_conv_projection", "a", self._subsampling()),
            *in_blocks("audio_tower.layers", "a.blk", self.sizes.layers, block),
            *linear("audio_tower.output_proj", "a.pre_encode.out", output_width, width),
            *self.projection(output_width),
        ]

    def _subsampling(self) -> list[Slot]:
        channels = self.settings.counts("subsampling_conv_channels")
        if len(channels) != 2 or 0 in channels:
            raise invalid("subsampling_conv_channels")
        first, second = channels
        # Each convolution halves the number of bins.
        features = _MEL_BINS // 4 * second
        return [
            Slot("layer0.conv.weight", "conv1d.0.weight", (first, 1, 3, 3)),
            *norm("layer0.norm", "conv1d.0.norm", first, bias=False),
            Slot("layer1.conv.weight", "conv1d.1.weight", (second, first, 3, 3)),
            *norm("layer1.norm", "conv1d.1.norm", second, bias=False),
            *linear("input_proj_linear", "input_projection", self.sizes.width, features, bias=False),
        ]

    def _feed_forward(self, source: str, ending: str) -> list[Slot]:
        width = self.sizes.width
        inner = self.sizes.feed_forward
        return [
            *norm(f"{source}.pre_layer_norm", f"ffn_norm{ending}", width, bias=False),
            *clippable(self, f"{source}.ffw_layer_1", f"ffn_up{ending}", inner, width),
            *clippable(self, f"{source}.ffw_layer_2", f"ffn_down{ending}", width, inner),
            *norm(f"{source}.post_layer_norm", f"ffn_post_norm{ending}", width, bias=False),
        ]

    def _attention(self) -> list[Slot]:
        width = self.sizes.width
        return [
            *norm("norm_pre_attn", "attn_pre_norm", width, bias=False),
            *clippable(self, "self_attn.q_proj", "attn_q", width, width),
            *clippable(self, "self_attn.k_proj", "attn_k", width, width),
            *clippable(self, "self_attn.v_proj", "attn_v", width, width),
            *clippable(self, "self_attn.post", "attn_out", width, width),
            *linear("self_attn.relative_k_proj", "attn_k_rel", width, width, bias=False),
            Slot("self_attn.per_dim_scale", "per_dim_scale.weight", (self.head_width(),), _softplus),
            *norm("norm_post_attn", "attn_post_norm", width, bias=False),
        ]

    def _convolution(self) -> list[Slot]:
        width = self.sizes.width
        depthwise = (width, 1, _KERNEL)
        return [
            # llama.cpp has the names of these two norms crossed.
            *norm("lconv1d.pre_layer_norm", "conv_norm", width, bias=False),
            *norm("lconv1d.conv_norm", "norm_conv", width, bias=False),
            *clippable(self, "lconv1d.linear_start", "conv_pw1", 2 * width, width),
            Slot("lconv1d.depthwise_conv1d.weight", "conv_dw.weight", depthwise, reshape(width, _KERNEL)),
            *clippable(self, "lconv1d.linear_end", "conv_pw2", width, width),
        ]


class Gemma4UnifiedAudio(_AudioTower):
    projector = "gemma4ua"
    modules = ("embed_audio",)
    assumes = {"audio_embed_dim": _SAMPLES_PER_TOKEN, "rms_norm_eps": _EPSILON}

    def read_sizes(self) -> Sizes:
        return Sizes(width=_SAMPLES_PER_TOKEN, feed_forward=0, layers=0, heads=0, epsilon=_EPSILON)

    def slots(self) -> list[Slot]:
        return self.projection(_SAMPLES_PER_TOKEN)
