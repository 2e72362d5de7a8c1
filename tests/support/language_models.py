"""Tiny language models of every kind that hubconv writes as GGUF, and llama.cpp's error on them."""

import torch

from tests.support import transformers_models
from tests.support.files import relative_error
from tests.support.llama_cpp import VOCABULARY, last_logits

TEXT = "It was 1234, and the clocks struck."
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 16, "rope_theta": 100.0}
YARN = {"rope_type": "yarn", "factor": 4.0, **SHORT}
TOP_TWO = {"num_experts_per_tok": 2}
GEMMA3 = {"sliding_window": 4, "num_hidden_layers": 6}
GEMMA4 = {"sliding_window": 4, "global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
# All experts are used: llama.cpp's GELU is a table in fp16, which tips near ties in a random router.
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 32}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
QWEN35 = {"head_dim": 64}
MROPE = {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0]}
# Two layers of each kind, so that a pattern that is shifted by one shows.
FOUR_LAYERS = {"num_hidden_layers": 4}
WINDOW = {"sliding_window": 4, **FOUR_LAYERS}
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
GROUPED |= {"routed_scaling_factor": 2.5, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
LATENT = transformers_models.LATENT | GROUPED | {"v_head_dim": 24, "qk_nope_head_dim": 32}
INDEXER = {"index_n_heads": 4, "index_head_dim": 64, "index_topk": 64}
DEEPSEEK_YARN = {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5}
GRANITE |= {"attention_multiplier": 0.4}
GRANITE_HYBRID = GRANITE | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 48}
GRANITE_HYBRID |= {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
NEMOTRON_H = {
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
}
NEMOTRON_MOE = {"n_routed_experts": 4, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 48}
NEMOTRON_MOE |= {"routed_scaling_factor": 2.5, "moe_latent_size": 32}
LLAMA4 = FOUR_LAYERS | {"num_local_experts": 4, "intermediate_size_mlp": 80, "interleave_moe_layer_step": 2}
# llama.cpp has all of these sizes built in.
GEMMA3N = {"num_hidden_layers": 25, "num_kv_shared_layers": 5, "hidden_size_per_layer_input": 256}
GEMMA3N |= {"laurel_rank": 64, "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 5}
GEMMA3N |= {"activation_sparsity_pattern": [0.95] * 10 + [0.0] * 15, "sliding_window": 4}
GEMMA3N |= {
    "vocab_size_per_layer_input": VOCABULARY - 8,
    "initializer_range": 0.01,
    "intermediate_size": 1024,
}
KIMI_LINEAR = {"num_experts": 4, "num_experts_per_token": 2, "moe_intermediate_size": 32, "kv_lora_rank": 32}
KIMI_LINEAR |= {"num_key_value_heads": 4, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 24}
KIMI_LINEAR |= {"linear_head_dim": 16, "linear_num_heads": 4, "mlp_layer_types": ["dense", "sparse"]}
KIMI_LINEAR |= {"layer_types": ["linear_attention", "full_attention"]}
QWEN4 = transformers_models.SHARED | transformers_models.HYBRID | QWEN35 | TOP_TWO
QWEN4 |= {"hc_lowrank": 32, "ple_layer_ids": [1], "ple_embed_dim": 64, "heads_per_ngram": 2}
QWEN4 |= {"ngram_vocab_size_base": 100, "split_ngram_parts": 4, "indexer_n_heads": 2, "indexer_kv_heads": 1}
QWEN4 |= {"indexer_head_dim": 64, "indexer_budget": 8, "indexer_compress_ratio": 2}
QWEN4 |= {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}}
QWEN4 |= {"output_gate_type": "sigmoid"}
CASES = {
    "llama": ("llama", {}),
    "llama, tied, with biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama 3": ("llama", {"rope_parameters": LLAMA3 | SHORT}),
    "llama, linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llava": ("llava", {}),
    "mistral": ("mistral", {"head_dim": 32}),
    "mistral3": ("mistral3", {}),
    "ministral": ("ministral", {}),
    "ministral3": (
        "ministral3",
        {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "mixtral": ("mixtral", TOP_TWO),
    "qwen2": ("qwen2", {}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3, yarn": ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5}, "head_dim": 32}),
    "qwen2_vl": ("qwen2_vl", {}),
    "qwen2_5_vl": ("qwen2_5_vl", {}),
    "qwen3_vl": ("qwen3_vl", MROPE),
    "qwen3_vl_moe": ("qwen3_vl_moe", MROPE | TOP_TWO),
    "qwen2_moe": ("qwen2_moe", TOP_TWO),
    "qwen3_next": ("qwen3_next", QWEN35 | TOP_TWO),
    "qwen3_moe": ("qwen3_moe", TOP_TWO | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5", QWEN35),
    "qwen3_5_text": ("qwen3_5_text", QWEN35),
    "qwen3_5_text, narrow heads": ("qwen3_5_text", {"head_dim": 16}),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN35 | TOP_TWO),
    "qwen3_5_moe, fused": ("qwen3_5_moe_text", QWEN35 | TOP_TWO | {"fused_experts": True}),
    "gemma3": ("gemma3", GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3_text": ("gemma3_text", GEMMA3 | {"layer_types": ["sliding_attention", "full_attention"] * 3}),
    "gemma4": ("gemma4", GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4_text, moe": ("gemma4_text", GEMMA4 | GEMMA4_MOE | {"final_logit_softcapping": 3.0}),
    "lfm2": ("lfm2", {"block_auto_adjust_ff_dim": True, "block_multiple_of": 48}),
    "lfm2_moe": ("lfm2_moe", TOP_TWO),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3n": ("gemma3n_text", GEMMA3N),
    "gemma4_unified": (
        "gemma4_unified_text",
        WINDOW | {"layer_types": GEMMA4["layer_types"], "global_head_dim": 32},
    ),
    "phi": ("phi", {}),
    "phi3": ("phi3", {}),
    "phi3, longrope": (
        "phi3",
        {
            "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75},
            "original_max_position_embeddings": 16,
        },
    ),
    "glm": ("glm", {}),
    "glm4": ("glm4", {}),
    "glm4_moe": ("glm4_moe", GROUPED | {"use_qk_norm": True, "attention_bias": True}),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT),
    "glm_moe_dsa": ("glm_moe_dsa", LATENT | INDEXER),
    "solar_open": ("solar_open", GROUPED),
    "dots1": ("dots1", GROUPED | {"n_shared_experts": 1, "num_key_value_heads": 4, "norm_topk_prob": True}),
    "deepseek_v2": ("deepseek_v2", LATENT | DEEPSEEK_YARN | {"q_lora_rank": None}),
    "deepseek_v3": ("deepseek_v3", LATENT | DEEPSEEK_YARN),
    "mistral4": (
        "mistral3",
        LATENT
        | {
            "model_type": "mistral4",
            "head_dim": 48,
            "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "kimi_linear": ("kimi_linear", KIMI_LINEAR),
    "gpt_oss": ("gpt_oss", EXPERTS | WINDOW | {"rope_parameters": YARN}),
    "llama4": ("llama4_text", LLAMA4),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS),
    "granitemoeshared": ("granitemoeshared", GRANITE | EXPERTS | {"shared_intermediate_size": 48}),
    "granitemoehybrid": ("granitemoehybrid", GRANITE_HYBRID | EXPERTS),
    "granitemoehybrid, dense": (
        "granitemoehybrid",
        GRANITE_HYBRID | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "olmo": ("olmo", {"clip_qkv": 1.0}),
    "olmo2": ("olmo2", {"tie_word_embeddings": True}),
    "olmo3": ("olmo3", WINDOW | {"rope_scaling": YARN | {"rope_theta": 5e5}}),
    "olmoe": ("olmoe", TOP_TWO | {"num_key_value_heads": 4}),
    "smollm3": ("smollm3", FOUR_LAYERS),
    "cohere": ("cohere", {}),
    "cohere2": ("cohere2", WINDOW),
    "minimax_m2": ("minimax_m2", TOP_TWO | {"rotary_dim": 8}),
    "seed_oss": ("seed_oss", {"head_dim": 32}),
    "starcoder2": ("starcoder2", {}),
    "gpt_bigcode": ("gpt_bigcode", {}),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {}),
    "stablelm": ("stablelm", {"use_qkv_bias": True}),
    "nemotron": ("nemotron", {}),
    "nemotron_h": ("nemotron_h", NEMOTRON_H | {"layers_block_type": ["mamba", "mlp", "attention", "mlp"]}),
    "nemotron_h, moe": (
        "nemotron_h",
        NEMOTRON_H | NEMOTRON_MOE | {"layers_block_type": ["mamba", "moe", "attention", "moe"]},
    ),
    "arcee": ("arcee", {}),
    "ernie4_5": ("ernie4_5", {}),
    "hunyuan_v1_dense": ("hunyuan_v1_dense", {}),
}
# conda's build of llama.cpp lacks these, so `benchmarks --only gguf_census` has a newer one judge them.
NEWER_CASES = {
    "deepseek_v32": ("deepseek_v32", LATENT | INDEXER | DEEPSEEK_YARN),
    "qwen4_exp": ("qwen4_exp_text", QWEN4),
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


@torch.no_grad()
def error_in_llama_cpp(path, model, *flags):
    found, tokens = last_logits(path, TEXT, *flags)
    assert len(tokens) > 16
    return relative_error(found, model(input_ids=torch.tensor([tokens])).logits[0, -1])
