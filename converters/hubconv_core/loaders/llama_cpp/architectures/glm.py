"""GLM 4 to 5."""

from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.deepseek import DeepseekV3, DeepseekV32
from hubconv_core.loaders.llama_cpp.architectures.llama_like import LlamaLike
from hubconv_core.loaders.llama_cpp.architectures.routed import ROUTED_NAMES, ROUTING_DEFAULTS, Routed
from hubconv_core.loaders.llama_cpp.model_config import invalid
from hubconv_core.loaders.llama_cpp.name_table import weights
from hubconv_core.loaders.llama_cpp.stated import ModelKeys, Settings, StoredModel

_INDEXER_TYPES = "{arch}.attention.indexer.types"


class Glm(LlamaLike):
    kind = "chatglm"
    block_names = names.NORMS | names.ATTENTION | names.FUSED_FEED_FORWARD
    defaults = {
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1.5625e-7,
        "partial_rotary_factor": 0.5,
    }
    assumes = {"hidden_act": "silu"}
    implied = {"attention_bias": "attn_q.bias"}
    has_free_head_size = False
    rotates_part = True


class Glm4(Glm):
    kind = "glm4"
    block_names = {
        **Glm.block_names,
        **weights({"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}),
    }
    has_free_head_size = True


class Glm4Moe(Routed):
    kind = "glm4moe"
    block_names = names.POST_ATTENTION_NORMS | names.ATTENTION | names.QUERY_AND_KEY_NORMS | ROUTED_NAMES
    prediction_names = names.PREDICTION
    defaults = {
        **ROUTING_DEFAULTS,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
    }
    assumes = {"hidden_act": "silu"}
    implied = {"attention_bias": "attn_q.bias", "use_qk_norm": "attn_q_norm.weight"}
    rotates_part = True


class SolarOpen(Glm4Moe):
    defaults = {**Glm4Moe.defaults, "head_dim": 128, "rope_theta": 1e6, "partial_rotary_factor": 1.0}

    def feed_forward_length(self) -> int:
        return self.settings.count("moe_intermediate_size")

    def count_dense_layers(self) -> int:
        return 0


class Glm4MoeLite(DeepseekV3):
    own_setting_names = {**DeepseekV3.own_setting_names, "first_k_dense_replace": ()}
    defaults = {
        **ROUTING_DEFAULTS,
        "q_lora_rank": 768,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 1.8,
        "first_k_dense_replace": 1,
    }


class GlmMoeDsa(DeepseekV32):
    kind = "glm-dsa"
    defaults = {
        **ROUTING_DEFAULTS,
        "q_lora_rank": 2048,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
    }
    rope_types = ("default",)

    def keys(self) -> ModelKeys:
        return super().keys() | {_INDEXER_TYPES: self._own_indexers()}

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        layers = range(settings["num_hidden_layers"])
        own = stored.get(_INDEXER_TYPES, [f"blk.{n}.indexer.attn_k.weight" in stored.tensors for n in layers])
        return settings | {"indexer_types": ["full" if own[layer] else "shared" for layer in layers]}

    def _own_indexers(self) -> list[bool]:
        """Tells of each layer whether it chooses the tokens to attend to, or reuses an earlier choice."""
        settings = self.settings
        listed = settings.values.get("indexer_types", settings.values.get("index_topk_pattern"))
        if listed is None:
            period = max(settings.count("index_topk_freq", 1, least=0), 1)
            offset = settings.count("index_skip_topk_offset", 2, least=0)
            return [max(layer - offset + 1, 0) % period == 0 for layer in range(self.layers)]
        if not isinstance(listed, list | str) or len(listed) != self.layers:
            raise invalid("indexer_types")
        return [kind in ("full", "F") for kind in listed]
