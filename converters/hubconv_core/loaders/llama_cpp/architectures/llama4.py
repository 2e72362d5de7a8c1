"""Llama 4's language model."""

from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import Changes
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama import (
    require_no_rope_in_every_fourth_layer,
    restored_rope_pattern,
)
from hubconv_core.loaders.llama_cpp.architectures.llama_like import EXPERTS, LOCAL_EXPERTS, LlamaLike
from hubconv_core.loaders.llama_cpp.changes import Cut, Transposed
from hubconv_core.loaders.llama_cpp.model_config import unsupported
from hubconv_core.loaders.llama_cpp.name_table import inside, weights
from hubconv_core.loaders.llama_cpp.stated import Count, ModelKeys, Settings, StoredModel

# llama.cpp tells Maverick, which has no norm of queries and keys, by this number.
_EXPERTS_WITHOUT_NORM = 128
_FEED_FORWARD = {
    **names.GATED,
    **weights({"router": "ffn_gate_inp"}),
    "experts.gate_up_proj": "gate_up_transposed.weight",
    "experts.down_proj": "down_transposed.weight",
    **inside("shared_expert", names.SHARED_EXPERT),
}


class Llama4(LlamaLike):
    kind = "llama4"
    block_names = names.NORMS | names.ATTENTION | inside("feed_forward", _FEED_FORWARD)
    own_setting_names = {
        **LOCAL_EXPERTS,
        "intermediate_size": ("intermediate_size_mlp",),
        "moe_intermediate_size": ("intermediate_size",),
    }
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "interleave_moe_layer_step": 1,
        "use_qk_norm": True,
    }
    assumes = {**LlamaLike.assumes, "attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1}
    stated = {**EXPERTS, Keys.LLM.INTERLEAVE_MOE_LAYER_STEP: Count("interleave_moe_layer_step")}
    rope_types = (*LlamaLike.rope_types, "llama3")

    def keys(self) -> ModelKeys:
        settings = self.settings
        if not settings.values.get("attn_temperature_tuning", True):
            raise unsupported("attn_temperature_tuning = False")
        require_no_rope_in_every_fourth_layer(self)
        if self.full_attention_period("chunked_attention", 4) != 4:
            raise unsupported("full attention in other layers than every fourth")
        settings.require("use_qk_norm", settings.count("num_experts") != _EXPERTS_WITHOUT_NORM)
        keys = super().keys()
        settings.require(
            "moe_layers", [layer for layer in range(self.layers) if self.has_experts(layer, keys)]
        )
        return keys

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        has_norm = stored.get(Keys.LLM.EXPERT_COUNT) != _EXPERTS_WITHOUT_NORM
        return super().restored_settings(stored) | restored_rope_pattern(stored) | {"use_qk_norm": has_norm}

    def has_experts(self, layer: int, keys: ModelKeys) -> bool:
        return (layer + 1) % self.settings.count("interleave_moe_layer_step") == 0

    def changes(self) -> Changes:
        return {role: [Transposed()] for role in ("gate_transposed", "up_transposed", "down_transposed")}

    def cuts(self) -> dict[str, Cut]:
        # Cutting first halves the matrix that a transposition holds in memory.
        return {
            "gate_up_transposed": Cut({"gate_transposed": 1, "up_transposed": 1}, axis=2),
            **{f"{role}_transposed": Cut({f"ffn_{role}_exps": 1}) for role in ("gate", "up", "down")},
        }
