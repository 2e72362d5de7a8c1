"""The groups of tensors that many architectures share."""

from hubconv_core.loaders.llama_cpp.name_table import inside, weights, with_biases

EMBEDDING = weights({"embed_tokens": "token_embd"})
EMBEDDING_AND_NORM = EMBEDDING | weights({"norm": "output_norm"})
LM_HEAD = weights({"lm_head": "output"})

NORMS = weights({"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"})
NORMS_WITH_BIASES = with_biases({"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"})
# The same two norms, where llama.cpp names the second as transformers does.
POST_ATTENTION_NORMS = NORMS | weights({"post_attention_layernorm": "post_attention_norm"})
# Those of the output of the attention and of the feed-forward.
OUTPUT_NORMS = weights(
    {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
)

# llama.cpp takes a bias for these three in every architecture.
PROJECTIONS = with_biases({"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v"})
ATTENTION = inside("self_attn", PROJECTIONS | weights({"o_proj": "attn_output"}))
ATTENTION_WITH_BIASES = ATTENTION | with_biases({"self_attn.o_proj": "attn_output"})
QUERY_AND_KEY_NORMS = weights({"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"})

_GATED = {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"}
_NUMBERED = {"w1": "ffn_gate", "w3": "ffn_up", "w2": "ffn_down"}
GATED = weights(_GATED)
GATED_AND_NUMBERED = weights(_NUMBERED)
FEED_FORWARD = inside("mlp", GATED)
FEED_FORWARD_WITH_BIASES = inside("mlp", with_biases(_GATED))
# llama.cpp takes the gate and the up projection as one matrix there.
FUSED_FEED_FORWARD = weights({"mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down"})
UNGATED = with_biases({"up_proj": "ffn_up", "down_proj": "ffn_down"})

ROUTER = weights({"gate": "ffn_gate_inp"})
ROUTER_WITH_CORRECTION = ROUTER | {"gate.e_score_correction_bias": "exp_probs_b.bias"}
EXPERTS = weights({f"experts.*.{saved}": f"{role}_exps" for saved, role in _GATED.items()})
NUMBERED_EXPERTS = weights({f"experts.*.{saved}": f"{role}_exps" for saved, role in _NUMBERED.items()})
FUSED_EXPERTS = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}
SHARED_EXPERT = weights({saved: f"{role}_shexp" for saved, role in _GATED.items()})

# transformers can save a model's experts as it holds them, and quantizers save them one by one.
_EXPERTS_IN_ANY_FORM = ROUTER_WITH_CORRECTION | EXPERTS | NUMBERED_EXPERTS | FUSED_EXPERTS
EXPERTS_AS_ALSO_SAVED = {
    **EXPERTS,
    **inside("mlp", _EXPERTS_IN_ANY_FORM | {"e_score_correction_bias": "exp_probs_b.bias"}),
    **inside("feed_forward", _EXPERTS_IN_ANY_FORM),
    **inside("block_sparse_moe", _EXPERTS_IN_ANY_FORM),
}

# The tensors of DeepSeek's and GLM's layers for multi-token prediction.
PREDICTION = weights(
    {
        "eh_proj": "nextn.eh_proj",
        "enorm": "nextn.enorm",
        "hnorm": "nextn.hnorm",
        "embed_tokens": "nextn.embed_tokens",
        "shared_head.norm": "nextn.shared_head_norm",
        "shared_head.head": "nextn.shared_head_head",
    }
)
