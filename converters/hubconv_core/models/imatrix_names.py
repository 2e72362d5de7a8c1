"""Which entries of an importance matrix measure the input of a block's layer.

An entry describes an input, and not a weight. So layers that read the same input can stand in for each other,
and it does not matter which side fuses them. The entries' names follow gguf-py/gguf/tensor_mapping.py and
conversion/ of llama.cpp b9222, and of the later one in llama-cpp-python 0.3.38.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

_ATTENTION = r"(?:self_attn|self_attention|(?:attn\.)?attention|(?:norm_attn_norm\.)?attn|mixer)"
_FEED_FORWARD = r"(?:mlp|feed_forward|block_sparse_moe|ffn|mixer)"
_SHARED = rf"(?:{_FEED_FORWARD}\.)?(?:shared?_experts?|shared_mlp)"
# MLX stacks experts as `switch_mlp` or `switch_glu`.
_ROUTED = rf"(?:{_FEED_FORWARD}\.)?(?:experts(?:\.switch_glu|\.\d+)?|switch_mlp)"
_QUERY_KEY_OR_VALUE = r"(?:[qkv]_proj|w[qkv]|qkv_proj|query_key_value|c_attn|Wqkv|wqkv|W_pack)"
_GATE_OR_UP = r"(?:(?:gate|up|gate_up)_proj|w1|w3|fc1|c_fc(?:_[01])?|dense_h_to_4h|input_linear)"
_GATE = r"(?:gate_proj|w1)"
_FUSED = r"(?:gate_up_proj|input_linear)"
_DOWN = r"(?:down_proj|w2|fc2|c_proj|dense_4h_to_h|output_linear)"
_STATE_SPACE = r"(?:mamba|mixer)"

_ATTENTION_INPUT = ("attn_q", "attn_qkv", "attn_k", "attn_v")
_EXPERTS_INPUT = ("ffn_up_exps", "ffn_gate_exps", "ffn_gate_up_exps")
_EXPERTS_HIDDEN = ("ffn_down_exps",)

# A layer's name within its block, and its entries, such as `attn_q` for `blk.0.attn_q.weight`. The first name
# that matches decides, and then the first of its entries that the file has.
_LAYERS: dict[str, tuple[str, ...]] = {
    # This is the gate in Qwen 1, and the down projection in other models.
    r"mlp\.w2": (),
    rf"{_ATTENTION}\.{_QUERY_KEY_OR_VALUE}": _ATTENTION_INPUT,
    rf"{_ATTENTION}\.(?:gate_proj|g_proj)": ("attn_gate",),
    # In Mamba, `mixer.out_proj` ends a state-space layer.
    r"mixer\.out_proj": ("ssm_out", "attn_output"),
    rf"{_ATTENTION}\.(?:o_proj|out_proj|wo|dense|c_proj)": ("attn_output",),
    # Latent attention.
    rf"{_ATTENTION}\.(?:q_a_proj|wq_a)": ("attn_q_a",),
    rf"{_ATTENTION}\.(?:q_b_proj|wq_b)": ("attn_q_b",),
    rf"{_ATTENTION}\.(?:kv_a_proj_with_mqa|wkv_a_with_mqa)": ("attn_kv_a_mqa",),
    # Most files lack this one: llama.cpp folds it into the queries and the result, which are other inputs.
    rf"{_ATTENTION}\.(?:kv_b_proj|wkv_b)": ("attn_kv_b",),
    # MLX folds it in the same way, into a matrix for each head.
    r"self_attn\.embed_q": ("attn_k_b",),
    r"self_attn\.unembed_out": ("attn_v_b",),
    rf"{_ATTENTION}\.indexer\.wk": ("indexer.attn_k",),
    rf"{_ATTENTION}\.indexer\.wq_b": ("indexer.attn_q_b",),
    rf"{_ATTENTION}\.indexer\.weights_proj": ("indexer.proj",),
    # Feed-forward layers. Granite stacks its experts in `input_linear` and `output_linear`.
    rf"{_ROUTED}\.{_GATE_OR_UP}|block_sparse_moe\.input_linear|moe\.(?:gate|up)_proj": _EXPERTS_INPUT,
    rf"{_ROUTED}\.{_DOWN}|block_sparse_moe\.output_linear|moe\.down_proj": _EXPERTS_HIDDEN,
    # A Granite without experts still calls its feed-forward shared.
    r"shared_mlp\.input_linear": ("ffn_up_shexp", "ffn_up"),
    r"shared_mlp\.output_linear": ("ffn_down_shexp", "ffn_down"),
    rf"{_SHARED}\.{_GATE_OR_UP}": ("ffn_up_shexp", "ffn_gate_shexp"),
    rf"{_SHARED}\.{_DOWN}": ("ffn_down_shexp",),
    rf"{_FEED_FORWARD}\.{_GATE_OR_UP}": ("ffn_up", "ffn_gate"),
    rf"{_FEED_FORWARD}\.{_DOWN}": ("ffn_down",),
    rf"(?:{_FEED_FORWARD}\.)?(?:gate|router)(?:\.(?:wg|gate|layer|proj))?": ("ffn_gate_inp",),
    r"mlp\.shared_expert_gate": ("ffn_gate_inp_shexp", "ffn_up_shexp"),
    r"mixer\.fc1_latent_proj": ("ffn_latent_down",),
    r"mixer\.fc2_latent_proj": ("ffn_latent_up",),
    # Linear attention, state-space layers and short convolutions.
    r"linear_attn\.in_proj_(?:qkv|qkvz|z|a|b|ba)": ("attn_qkv", "attn_qkv_gate", "ssm_in", "attn_gate"),
    r"linear_attn\.out_proj": ("ssm_out",),
    r"self_attn\.b_proj": ("ssm_beta",),
    r"self_attn\.f_a_proj": ("ssm_f_a",),
    r"self_attn\.f_b_proj": ("ssm_f_b",),
    r"self_attn\.g_a_proj": ("ssm_g_a",),
    r"self_attn\.g_b_proj": ("ssm_g_b",),
    rf"{_STATE_SPACE}\.in_proj": ("ssm_in",),
    rf"{_STATE_SPACE}\.x_proj": ("ssm_x",),
    rf"{_STATE_SPACE}\.dt_proj": ("ssm_dt",),
    r"mamba\.out_proj": ("ssm_out",),
    r"conv\.in_proj": ("shortconv.in_proj",),
    r"conv\.out_proj": ("shortconv.out_proj",),
    # Gemma's embeddings for each layer.
    r"per_layer_input_gate": ("inp_gate",),
    r"per_layer_projection": ("proj",),
    r"laurel\.linear_left": ("laurel_l",),
    r"laurel\.linear_right": ("laurel_r",),
}

# A sensitivity describes a weight, and no other can stand in for it. These are the entries that hold the rows
# of the layers which share an input. A fused layer has several, and the first names it if it stays whole.
_OWN_ROWS: dict[str, tuple[str, ...]] = {
    rf"{_ATTENTION}\.(?:q_proj|wq)": ("attn_q",),
    rf"{_ATTENTION}\.(?:k_proj|wk)": ("attn_k",),
    rf"{_ATTENTION}\.(?:v_proj|wv)": ("attn_v",),
    rf"{_ATTENTION}\.{_QUERY_KEY_OR_VALUE}": ("attn_qkv", "attn_q", "attn_k", "attn_v"),
    rf"{_ROUTED}\.{_GATE}|moe\.gate_proj": ("ffn_gate_exps",),
    rf"{_ROUTED}\.{_FUSED}|block_sparse_moe\.input_linear": (
        *("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
    ),
    r"shared_mlp\.input_linear": ("ffn_up_shexp", "ffn_gate_shexp"),
    rf"{_SHARED}\.{_GATE}": ("ffn_gate_shexp",),
    rf"{_FEED_FORWARD}\.{_GATE}": ("ffn_gate",),
    rf"{_FEED_FORWARD}\.{_FUSED}": ("ffn_up", "ffn_gate"),
    r"linear_attn\.in_proj_qkvz": ("attn_qkv", "attn_gate"),
    r"linear_attn\.in_proj_z": ("attn_gate",),
    r"linear_attn\.in_proj_a": ("ssm_alpha",),
    r"linear_attn\.in_proj_b": ("ssm_beta",),
    r"linear_attn\.in_proj_ba": ("ssm_ba",),
}

# llama-imatrix measures the head only with `--process-output`. A tied head has the embedding's name.
HEAD_ENTRY = "output.weight"
EMBEDDING_ENTRY = "token_embd.weight"
HEAD_ENTRIES = (HEAD_ENTRY, EMBEDDING_ENTRY)
# Blocks with such an entry predict further tokens, and are no layers of the model.
EXTRA_BLOCK_ROLE = "nextn."


@dataclass(frozen=True, kw_only=True)
class CycledHeads:
    """A layer whose columns are value heads that llama.cpp has in another order.

    transformers puts a key head's value heads side by side. ggml broadcasts, so it cycles through the key
    heads.
    """

    # A layer of the same block that tells these models from their relatives.
    beside: str
    # The config's keys for the numbers of heads.
    key_heads: str
    value_heads: str


# This holds for Qwen3.5 and its descendants. Qwen3-Next has `in_proj_qkvz`, and keeps its order.
CYCLED_HEADS = {
    "linear_attn.out_proj": CycledHeads(
        beside="linear_attn.in_proj_qkv",
        key_heads="linear_num_key_heads",
        value_heads="linear_num_value_heads",
    )
}


@lru_cache(maxsize=256)
def entries_for(layer: str) -> tuple[str, ...]:
    """Gives the entries for a layer such as `self_attn.q_proj`, the best first."""
    return next((entries for pattern, entries in _LAYERS.items() if re.fullmatch(pattern, layer)), ())


@lru_cache(maxsize=256)
def own_entries_for(layer: str) -> tuple[str, ...]:
    """Gives the entries that are about the layer's own weights, and not only about its input."""
    listed = (entries for pattern, entries in _OWN_ROWS.items() if re.fullmatch(pattern, layer))
    return next(listed, entries_for(layer)[:1])
