"""Llama, and the models that differ from it in little more than their settings."""

from typing import ClassVar

from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import Assumptions
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import EXPERT_COUNTS, LOCAL_EXPERTS, LlamaLike
from hubconv_core.loaders.llama_cpp.model_config import unsupported
from hubconv_core.loaders.llama_cpp.name_table import inside, weights
from hubconv_core.loaders.llama_cpp.stated import ModelKeys, Settings, StoredModel


class Llama(LlamaLike):
    kind = "llama"
    block_names = names.NORMS | names.ATTENTION_WITH_BIASES | names.FEED_FORWARD_WITH_BIASES
    defaults = {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    }
    assumes: ClassVar[Assumptions] = {"hidden_act": "silu"}
    implied = {"attention_bias": "attn_q.bias", "mlp_bias": "ffn_up.bias"}
    rope_types = (*LlamaLike.rope_types, "llama3", "longrope")
    rotates_neighbours = True


class Mistral(Llama):
    defaults = {
        **Llama.defaults,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }
    implied = {}
    has_ignored_window = True


class Mixtral(Mistral):
    block_names = (
        names.NORMS | names.ATTENTION | inside("block_sparse_moe", names.ROUTER | names.NUMBERED_EXPERTS)
    )
    own_setting_names = LOCAL_EXPERTS
    defaults = {**Mistral.defaults, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    stated = EXPERT_COUNTS

    def keys(self) -> ModelKeys:
        return super().keys() | {Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: self.feed_forward_length()}


class Ministral3(Mistral):
    kind = "mistral3"
    defaults = {**Mistral.defaults, "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5}
    rope_types = ("yarn",)

    def keys(self) -> ModelKeys:
        scale = self.rope.parameters.number("llama_4_scaling_beta")
        return super().keys() | {Keys.Attention.TEMPERATURE_SCALE: scale}

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        rope = settings["rope_parameters"]
        rope["llama_4_scaling_beta"] = stored.get(Keys.Attention.TEMPERATURE_SCALE)
        if strength := stored.get(Keys.Rope.SCALING_YARN_LOG_MUL, 0):
            rope |= {"mscale": 1.0, "mscale_all_dim": strength}
        return settings


class SmolLm3(LlamaLike):
    kind = "smollm3"
    defaults = {
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "use_sliding_window": False,
        "tie_word_embeddings": True,
    }
    rotates_neighbours = True
    has_ignored_window = True

    def keys(self) -> ModelKeys:
        require_no_rope_in_every_fourth_layer(self)
        return super().keys()

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        return super().restored_settings(stored) | restored_rope_pattern(stored)


class Arcee(LlamaLike):
    kind = "arcee"
    block_names = (
        names.NORMS | names.ATTENTION | weights({"mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"})
    )
    defaults = {"rms_norm_eps": 1e-5}
    assumes = {**LlamaLike.assumes, "hidden_act": "relu2"}
    rotates_neighbours = True


class SeedOss(LlamaLike):
    kind = "seed_oss"
    block_names = names.POST_ATTENTION_NORMS | names.ATTENTION | names.FEED_FORWARD
    defaults = {"num_key_value_heads": 8, "head_dim": 128}
    assumes = {"hidden_act": "silu"}
    implied = {"attention_bias": "attn_q.bias"}


class Ernie45(LlamaLike):
    kind = "ernie4_5"
    defaults = {
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
    }
    assumes = {"hidden_act": "silu", "use_bias": False}


class HunyuanDense(LlamaLike):
    kind = "hunyuan-dense"
    block_names = {
        **LlamaLike.block_names,
        **weights({"self_attn.query_layernorm": "attn_q_norm", "self_attn.key_layernorm": "attn_k_norm"}),
    }
    defaults = {"rms_norm_eps": 1e-5}

    def keys(self) -> ModelKeys:
        keys = super().keys()
        rope = self.rope
        if rope.kind == "dynamic" and rope.parameters.values.get("alpha") and self.head_size > 2:
            # Its dynamic rope is a plain one with a larger base.
            stretch = rope.parameters.number("alpha") ** (self.head_size / (self.head_size - 2))
            keys[Keys.Rope.FREQ_BASE] = rope.theta * stretch
        return keys


def require_no_rope_in_every_fourth_layer(model: LlamaLike) -> None:
    """Refuses any other pattern of layers without rope, since llama.cpp has this one built in."""

    def pattern(period: int) -> list[int]:
        return [int((layer + 1) % period != 0) for layer in range(model.layers)]

    stated = model.settings.counts("no_rope_layers", []) or pattern(
        model.settings.count("no_rope_layer_interval", 4)
    )
    if stated[: model.layers] != pattern(4):
        raise unsupported("no_rope_layers other than every fourth")


def restored_rope_pattern(stored: StoredModel) -> Settings:
    listed = stored.get("{arch}.attention.rope_pattern", [])
    return {"no_rope_layers": list(map(int, listed))} if listed else {}
