"""LFM2: short convolutions between attention layers."""

from dataclasses import replace

from gguf import MODEL_ARCH, Keys

from hubconv_core.loaders.llama_cpp.architecture import ModelKeys, check_length
from hubconv_core.loaders.llama_cpp.architectures.llama_like import LlamaLike
from hubconv_core.loaders.llama_cpp.tokenizer.vocabulary import TokenizerRules
from hubconv_core.tensor import Tensor


class Lfm2(LlamaLike):
    kind = MODEL_ARCH.LFM2
    defaults = {"max_position_embeddings": 128000, "rope_theta": 1e6, "tie_word_embeddings": True}
    assumes = {"conv_bias": False}
    tokenizer_rules = TokenizerRules(pre_tokenizer_names={"llama-bpe": "lfm2"})

    def keys(self) -> ModelKeys:
        attending = self.settings.values.get("full_attn_idxs")
        listed = [
            "conv" if isinstance(attending, list) and layer not in attending else "full_attention"
            for layer in range(self.layers)
        ]
        types = self.layer_types("conv", "full_attention", "sliding_attention", default=listed)
        keys: ModelKeys = {
            **super().keys(),
            Keys.Attention.HEAD_COUNT_KV: [0 if kind == "conv" else self.key_heads for kind in types],
            Keys.Attention.LAYERNORM_RMS_EPS: self.settings.number("norm_eps", 1e-5),
            Keys.ShortConv.L_CACHE: self.settings.count("conv_L_cache", 3),
        }
        if "sliding_attention" in types:
            keys[Keys.Attention.SLIDING_WINDOW] = self.settings.count("sliding_window")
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
