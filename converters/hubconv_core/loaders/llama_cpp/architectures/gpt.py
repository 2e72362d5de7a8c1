"""GPT-2, and the decoders after it that still have layer norms and biases."""

import numpy as np
from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import GELUS, Changes, Head
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import LAYER_NORM, LlamaLike
from hubconv_core.loaders.llama_cpp.changes import RowOrder, Transposed
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.name_table import weights, with_biases
from hubconv_core.loaders.llama_cpp.stated import Flag, Settings, StoredModel


class GptBigCode(LlamaLike):
    kind = "starcoder"
    body = "transformer"
    blocks = "h"
    outer_names = weights({"wte": "token_embd", "wpe": "position_embd"}) | with_biases(
        {"ln_f": "output_norm"}
    )
    block_names = with_biases(
        {
            "ln_1": "attn_norm",
            "attn.c_attn": "attn_qkv",
            "attn.c_proj": "attn_output",
            "ln_2": "ffn_norm",
            "mlp.c_fc": "ffn_up",
            "mlp.c_proj": "ffn_down",
        }
    )
    unused = r"(h\.\d+\.attn\.)?(masked_)?bias"
    own_setting_names = {
        "num_hidden_layers": ("n_layer", "num_hidden_layers"),
        "hidden_size": ("n_embd", "hidden_size"),
        "num_attention_heads": ("n_head", "num_attention_heads"),
        "max_position_embeddings": ("n_positions", "max_position_embeddings"),
        "intermediate_size": ("n_inner",),
        "layer_norm_eps": ("layer_norm_epsilon",),
        "num_key_value_heads": (),
        "head_dim": (),
    }
    defaults = {"multi_query": True, "tie_word_embeddings": True}
    assumes = {
        "activation_function": ("gelu_pytorch_tanh", *GELUS),
        "scale_attn_weights": True,
        "add_cross_attention": False,
    }
    norm = LAYER_NORM
    rope_types = ()

    def __init__(self, settings: ModelConfig) -> None:
        super().__init__(settings)
        if self.settings.values.get("multi_query"):
            self.key_heads = 1

    def feed_forward_length(self) -> int:
        return self.settings.count("intermediate_size", 4 * self.width)

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        return settings | {"multi_query": settings["num_key_value_heads"] == 1}

    def changes(self) -> Changes:
        return {"attn_qkv": [_queries_first(self)]} if self.key_heads > 1 else {}


class Gpt2(GptBigCode):
    kind = "gpt2"
    own_setting_names = {**GptBigCode.own_setting_names, "multi_query": ()}
    defaults = {"tie_word_embeddings": True}
    assumes = {
        **GptBigCode.assumes,
        "activation_function": ("gelu_new", *GELUS),
        "scale_attn_by_inverse_layer_idx": False,
    }

    def changes(self) -> Changes:
        # Its Conv1D layers are Linear ones, saved with their sides swapped.
        return {
            f"{role}.weight": [Transposed()] for role in ("attn_qkv", "attn_output", "ffn_up", "ffn_down")
        }


class GptNeoX(LlamaLike):
    kind = "gptneox"
    body = "gpt_neox"
    outer_names = weights({"embed_in": "token_embd"}) | with_biases({"final_layer_norm": "output_norm"})
    block_names = names.NORMS_WITH_BIASES | with_biases(
        {
            "attention.query_key_value": "attn_qkv",
            "attention.dense": "attn_output",
            "mlp.dense_h_to_4h": "ffn_up",
            "mlp.dense_4h_to_h": "ffn_down",
        }
    )
    head_names = weights({"embed_out": "output"}) | names.LM_HEAD
    unused = r"layers\.\d+\.attention\.(bias|masked_bias|rotary_emb\.inv_freq)"
    head = Head.OWN
    own_setting_names = {
        "rope_theta": ("rotary_emb_base",),
        "partial_rotary_factor": ("rotary_pct",),
        "num_key_value_heads": (),
    }
    defaults = {"partial_rotary_factor": 0.25, "use_parallel_residual": True}
    assumes = {"hidden_act": GELUS, "attention_bias": True}
    stated = {Keys.LLM.USE_PARALLEL_RESIDUAL: Flag("use_parallel_residual")}
    norm = LAYER_NORM
    has_free_head_size = False
    rotates_part = True

    def changes(self) -> Changes:
        return {"attn_qkv": [_queries_first(self)]}


class StarCoder2(LlamaLike):
    kind = "starcoder2"
    outer_names = names.EMBEDDING | with_biases({"norm": "output_norm"})
    block_names = {
        **names.NORMS_WITH_BIASES,
        **names.ATTENTION_WITH_BIASES,
        **with_biases({"mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}),
    }
    own_setting_names = {"layer_norm_eps": ("norm_epsilon",)}
    defaults = {"num_key_value_heads": 2, "tie_word_embeddings": True}
    assumes = {"hidden_act": ("gelu_pytorch_tanh", *GELUS), "use_bias": True}
    norm = LAYER_NORM
    has_free_head_size = False
    has_ignored_window = True


class StableLm(LlamaLike):
    kind = "stablelm"
    outer_names = StarCoder2.outer_names
    block_names = {
        **names.NORMS_WITH_BIASES,
        **names.ATTENTION,
        **weights(
            {"self_attn.q_layernorm.norms.*": "attn_q_norm", "self_attn.k_layernorm.norms.*": "attn_k_norm"}
        ),
        **names.FEED_FORWARD,
    }
    head = Head.OWN
    own_setting_names = {"head_dim": ()}
    defaults = {"num_key_value_heads": 32, "partial_rotary_factor": 0.25}
    assumes = {"hidden_act": "silu"}
    stated = {Keys.LLM.USE_PARALLEL_RESIDUAL: Flag("use_parallel_residual", absent=False)}
    implied = {"use_qkv_bias": "attn_q.bias", "qk_layernorm": "attn_q_norm.weight"}
    norm = LAYER_NORM
    rotates_part = True


def _queries_first(model: LlamaLike) -> RowOrder:
    """Reorders a matrix that has each head's query, key and value together."""
    by_head = np.arange(3 * model.heads * model.head_size).reshape(model.heads, 3, model.head_size)
    return RowOrder(by_head.swapaxes(0, 1).ravel())
