"""LFM2: short convolutions between attention layers."""

from collections.abc import Mapping
from typing import ClassVar

from gguf import ExpertGatingFuncType, Keys

from hubconv_core.loaders.llama_cpp.architecture import Assumptions, Changes
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import EXPERTS, SLIDING, LlamaLike
from hubconv_core.loaders.llama_cpp.changes import Reshaped
from hubconv_core.loaders.llama_cpp.name_table import inside, weights
from hubconv_core.loaders.llama_cpp.stated import Count, ModelKeys, Setting, Settings, StoredModel
from hubconv_core.loaders.llama_cpp.tokenizer.vocabulary import TokenizerRules

_CONVOLUTION = "conv"
_MIXING = {
    **weights({"operator_norm": "attn_norm", "ffn_norm": "ffn_norm"}),
    **inside("conv", weights({"conv": "conv", "in_proj": "in_proj", "out_proj": "out_proj"}), "shortconv"),
    **inside("self_attn", names.PROJECTIONS),
    **inside(
        "self_attn",
        weights({"out_proj": "attn_output", "q_layernorm": "attn_q_norm", "k_layernorm": "attn_k_norm"}),
    ),
}
_EXPERTS = names.ROUTER | names.NUMBERED_EXPERTS | {"expert_bias": "exp_probs_b.bias"}


class Lfm2(LlamaLike):
    kind = "lfm2"
    outer_names = names.EMBEDDING | weights({"embedding_norm": "token_embd_norm"})
    block_names = _MIXING | inside("feed_forward", names.GATED_AND_NUMBERED)
    dense_layers = 1
    dense_has_bias = True
    own_setting_names = {
        "rms_norm_eps": ("norm_eps",),
        "intermediate_size": ("block_ff_dim", "intermediate_size"),
        "tie_word_embeddings": ("tie_word_embeddings", "tie_embedding"),
    }
    defaults = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "conv_L_cache": 3,
        "tie_word_embeddings": True,
    }
    assumes: ClassVar[Assumptions] = {"conv_bias": False}
    stated: ClassVar[Mapping[str, Setting]] = {Keys.ShortConv.L_CACHE: Count("conv_L_cache")}
    has_free_head_size = False
    tokenizer_rules = TokenizerRules(pre_tokenizer_names={"llama-bpe": "lfm2"})

    def keys(self) -> ModelKeys:
        attending = self.settings.counts("full_attn_idxs", list(range(self.layers)))
        listed = ["full_attention" if layer in attending else _CONVOLUTION for layer in range(self.layers)]
        types = self.layer_types(_CONVOLUTION, "full_attention", SLIDING, default=listed)
        keys = super().keys()
        keys[Keys.Attention.HEAD_COUNT_KV] = [0 if kind == _CONVOLUTION else self.key_heads for kind in types]
        if SLIDING in types:
            keys[Keys.Attention.SLIDING_WINDOW] = self.settings.count("sliding_window")
        return keys

    def feed_forward_length(self) -> int:
        settings = self.settings
        size = settings.count("intermediate_size")
        if not settings.values.get("block_auto_adjust_ff_dim", True):
            return size
        size = int(min(settings.number("block_ffn_dim_multiplier", 1) * (2 * size // 3), 1 << 30))
        return size + -size % settings.count("block_multiple_of", 256)

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        key_heads = stored.for_each_layer(Keys.Attention.HEAD_COUNT_KV, settings["num_hidden_layers"])
        types = ["full_attention" if heads else _CONVOLUTION for heads in key_heads]
        return settings | {"layer_types": types, "block_auto_adjust_ff_dim": False}

    def changes(self) -> Changes:
        return {"shortconv.conv": [Reshaped(saved=(self.width, 1, -1), in_gguf=(self.width, -1))]}


class Lfm2Moe(Lfm2):
    kind = "lfm2moe"
    block_names = _MIXING | inside("feed_forward", names.GATED_AND_NUMBERED | _EXPERTS)
    dense_layers = 0
    own_setting_names = {"rms_norm_eps": ("norm_eps",)}
    assumes = {**Lfm2.assumes, "use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0}
    stated = {
        **Lfm2.stated,
        **EXPERTS,
        Keys.LLM.LEADING_DENSE_BLOCK_COUNT: Count("num_dense_layers", least=0, absent=0),
    }
    fixed_keys = {Keys.LLM.EXPERT_GATING_FUNC: int(ExpertGatingFuncType.SIGMOID)}

    def feed_forward_length(self) -> int:
        return self.settings.count("intermediate_size")
