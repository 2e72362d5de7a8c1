"""LFM2: short convolutions between attention layers."""

from dataclasses import replace

from hubconv_core.llama_cpp.architectures.base import Architecture, Keys, check_length
from hubconv_core.tensor import Tensor


class Lfm2(Architecture):
    name = "lfm2"
    defaults = {"max_position_embeddings": 128000, "rope_theta": 1e6, "tie_word_embeddings": True}
    assumes = {"conv_bias": False}

    def keys(self) -> Keys:
        attending = self.settings.values.get("full_attn_idxs")
        listed = [
            "conv" if isinstance(attending, list) and layer not in attending else "full_attention"
            for layer in range(self.layers)
        ]
        types = self.layer_types("conv", "full_attention", "sliding_attention", default=listed)
        keys: Keys = {
            **super().keys(),
            "attention.head_count_kv": [0 if kind == "conv" else self.key_heads for kind in types],
            "attention.layer_norm_rms_epsilon": self.settings.number("norm_eps", 1e-5),
            "shortconv.l_cache": self.settings.count("conv_L_cache", 3),
        }
        if "sliding_attention" in types:
            keys["attention.sliding_window"] = self.settings.count("sliding_window")
        return keys

    def feed_forward_length(self) -> int:
        settings = self.settings
        size = settings.count("block_ff_dim" if "block_ff_dim" in settings.values else "intermediate_size")
        if not settings.values.get("block_auto_adjust_ff_dim", True):
            return size
        size = int(min(settings.number("block_ffn_dim_multiplier", 1) * (2 * size // 3), 1 << 30))
        return size + -size % settings.count("block_multiple_of", 256)

    def adapt(self, tensor: Tensor) -> Tensor:
        if not tensor.name.endswith("shortconv.conv.weight"):
            return tensor
        check_length(tensor, 0, self.width)
        return replace(tensor, shape=(self.width, tensor.count // self.width))
