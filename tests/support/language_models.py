"""Tiny language models of every kind that hubconv writes as GGUF, and llama.cpp's error on them."""

import torch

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
    "qwen3_vl": ("qwen3_vl", {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [3, 3, 2]}}),
    "qwen3_moe": ("qwen3_moe", TOP_TWO | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5", QWEN35),
    "qwen3_5_text": ("qwen3_5_text", QWEN35),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN35 | TOP_TWO),
    "qwen3_5_moe, fused": ("qwen3_5_moe_text", QWEN35 | TOP_TWO | {"fused_experts": True}),
    "gemma3": ("gemma3", GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3_text": ("gemma3_text", GEMMA3 | {"layer_types": ["sliding_attention", "full_attention"] * 3}),
    "gemma4": ("gemma4", GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4_text, moe": ("gemma4_text", GEMMA4 | GEMMA4_MOE | {"final_logit_softcapping": 3.0}),
    "lfm2": ("lfm2", {"block_auto_adjust_ff_dim": True, "block_multiple_of": 48}),
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


@torch.no_grad()
def error_in_llama_cpp(path, model):
    found, tokens = last_logits(path, TEXT)
    assert len(tokens) > 16
    return relative_error(found, model(input_ids=torch.tensor([tokens])).logits[0, -1])
