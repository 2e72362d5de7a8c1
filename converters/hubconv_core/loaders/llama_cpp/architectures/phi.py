"""Phi 1 to 4."""

from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import GELUS, Head
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import LAYER_NORM, LlamaLike
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.name_table import inside, weights, with_biases
from hubconv_core.loaders.llama_cpp.stated import Settings, StoredModel


class Phi(LlamaLike):
    kind = "phi2"
    outer_names = names.EMBEDDING | with_biases({"final_layernorm": "output_norm"})
    block_names = {
        **inside("self_attn", names.PROJECTIONS),
        **with_biases({"input_layernorm": "attn_norm", "self_attn.dense": "attn_output"}),
        **with_biases({"mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"}),
    }
    head_names = with_biases({"lm_head": "output"})
    head = Head.OWN
    defaults = {"partial_rotary_factor": 0.5}
    assumes = {"hidden_act": ("gelu_new", *GELUS), "qk_layernorm": False}
    norm = LAYER_NORM
    has_free_head_size = False
    rotates_part = True


class Phi3(LlamaLike):
    kind = "phi3"
    block_names = {
        **names.NORMS,
        **weights({"self_attn.qkv_proj": "attn_qkv", "self_attn.o_proj": "attn_output"}),
        **names.FUSED_FEED_FORWARD,
    }
    defaults = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    assumes = {"hidden_act": "silu"}
    has_free_head_size = False
    rope_types = ("default", "longrope")
    rotates_part = True
    has_ignored_window = True

    def stated_rope(self) -> ModelConfig:
        given = super().stated_rope()
        # Its first releases had other names for LongRoPE.
        if given.values.get("rope_type", given.values.get("type")) in ("su", "yarn"):
            return ModelConfig(given.values | {"rope_type": "longrope"})
        return given

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        original = stored.get(Keys.Rope.SCALING_ORIG_CTX_LEN, settings["max_position_embeddings"])
        return settings | {"original_max_position_embeddings": original}
