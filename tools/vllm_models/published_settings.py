"""Settings that vLLM needs, which published configs have and transformers' default configs lack."""

from typing import Any

_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_GEMMA_EXPERTS = {"enable_moe_block": True}
_GEMMA_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
}

# By the type of the model or sub-model.
PUBLISHED_SETTINGS: dict[str, dict[str, Any]] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v2": {"n_group": 1, "topk_group": 1},
    "deepseek_v3": _ROUTING,
    "deepseek_v32": _ROUTING,
    "falcon": {"ffn_hidden_size": 256},
    "gemma4": {"vision_config": _GEMMA_TOWER},
    "gemma4_text": _GEMMA_EXPERTS,
    "glm4_moe": {"head_dim": 16},
    "glm4_moe_lite": _ROUTING | {"first_k_dense_replace": 1},
    "glm4v_moe_text": {"head_dim": 16, "use_qk_norm": False},
    "glm_moe_dsa": _ROUTING,
    "hy_v3": {"first_k_dense_replace": 1},
    "lfm2": {"conv_dim": 64, "block_dim": 64, "block_ff_dim": 128},
    "llama4_text": {"moe_layers": [1], "interleave_moe_layer_step": 2},
    "minimax_m2": {"rotary_dim": 8, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nomic_bert": {"activation_function": "swiglu"},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "roberta": {"position_embedding_type": "absolute"},
    "xlm-roberta": {"position_embedding_type": "absolute"},
}


def as_published(config: dict[str, Any]) -> dict[str, Any]:
    result = {key: as_published(value) if isinstance(value, dict) else value for key, value in config.items()}
    return result | PUBLISHED_SETTINGS.get(config.get("model_type", ""), {})
