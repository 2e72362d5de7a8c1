"""Tiny text models with every parameter random, and their logits in transformers and in mlx-lm."""

import contextlib
import copy
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers as hf

# Every width divides by 32. No setting that mlx-lm has a default for is left at that default.
SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_theta": 37.0,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SHARED = {**EXPERTS, "shared_expert_intermediate_size": 32}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {**ROUTED, "num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 32}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 24}
INDEXED = {"index_topk": 6, "index_head_dim": 32, "index_n_heads": 16}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
DELTA |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
CONVOLVING = {"layer_types": ["conv", "full_attention"]}
GRANITE = {"embedding_multiplier": 2.0, "attention_multiplier": 0.3, "residual_multiplier": 0.7}
GRANITE |= {"logits_scaling": 3.0}
BY_LAYER = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 11.0},
    "full_attention": {"rope_type": "proportional", "rope_theta": 37.0, "partial_rotary_factor": 0.5},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
# None leaves a setting of `SMALL` out.
TEXT_MODELS = {
    **{
        name: {} for name in ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi", "phi3", "olmo2")
    },
    **{name: {} for name in ("glm4", "cohere", "starcoder2", "seed_oss", "stablelm", "helium", "ernie4_5")},
    **dict.fromkeys(("ministral", "cohere2", "gemma3_text"), SLIDING),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite"), LATENT),
    "olmo3": {
        **SLIDING,
        "rope_theta": None,
        "rope_parameters": {kind: {"rope_theta": 37.0} for kind in BY_LAYER},
    },
    "ministral3": {"rope_parameters": {**YARN, "llama_4_scaling_beta": 0.1}},
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), LATENT | INDEXED),
    "smollm3": {"no_rope_layer_interval": 2},
    "mixtral": LOCAL_EXPERTS,
    "minimax_m2": {**LOCAL_EXPERTS, "partial_rotary_factor": 0.5},
    "olmoe": EXPERTS,
    "qwen2_moe": SHARED,
    "qwen3_moe": EXPERTS,
    "qwen3_next": SHARED | DELTA,
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": SHARED | DELTA,
    "glm4_moe": ROUTED,
    "solar_open": {**ROUTED, "first_k_dense_replace": None},
    "dots1": {**ROUTED, "n_shared_experts": 1},
    "hunyuan_v1_dense": {"rope_parameters": {"rope_type": "dynamic", "alpha": 10.0, "factor": 1.0}},
    "gpt_bigcode": {"intermediate_size": None, "num_key_value_heads": None, "rope_theta": None},
    "gpt_oss": {**LOCAL_EXPERTS, **SLIDING, "rope_parameters": YARN},
    "lfm2": {**CONVOLVING, "block_multiple_of": 32},
    "lfm2_moe": {**EXPERTS, **CONVOLVING, "num_dense_layers": 1},
    # mlx-lm's own quantizer fails on a Granite whose widths do not divide by 64.
    "granite": {**GRANITE, "intermediate_size": 128},
    "granitemoe": {**GRANITE, **LOCAL_EXPERTS, "intermediate_size": 128},
    "granitemoehybrid": {
        **GRANITE,
        **LOCAL_EXPERTS,
        "layer_types": ["linear_attention", "full_attention"],
        "shared_intermediate_size": 32,
        "mamba_n_heads": 8,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
    },
    "nemotron_h": {
        **ROUTED,
        "num_hidden_layers": None,
        "layers_block_type": ["linear_attention", "full_attention", "moe", "mlp"],
        "moe_shared_expert_intermediate_size": 32,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 5,
        "num_kv_shared_layers": 2,
        "rope_theta": None,
        "rope_parameters": BY_LAYER,
        "vocab_size_per_layer_input": 96,
        "hidden_size_per_layer_input": 32,
        "global_head_dim": 32,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gpt2": {"intermediate_size": None, "num_key_value_heads": None, "rope_theta": None, "n_positions": 32},
    "gpt_neox": {
        "intermediate_size": 256,
        "num_key_value_heads": None,
        "rope_theta": None,
        "rotary_emb_base": 37,
    },
}
TOKENS = [[(7 * place + 3) % 96 for place in range(12)]]


@torch.no_grad()
def build(model_type, **overrides):
    options = copy.deepcopy(SMALL | TEXT_MODELS.get(model_type, {}))
    options = {key: value for key, value in options.items() if value is not None} | copy.deepcopy(overrides)
    config = hf.AutoConfig.for_model(model_type, **options)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    # Zero biases and norms of ones would hide a tensor that is lost, swapped or shifted.
    for _, tensor in sorted(model.state_dict().items()):
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(0.08 * noise if tensor.ndim > 1 else tensor.round().clamp(0, 1) + 0.2 * noise)
    return model


@torch.no_grad()
def logits_in_transformers(model):
    return model(torch.tensor(TOKENS), use_cache=False).logits[0].float().numpy()


def logits_in_mlx(folder, *, stepwise=False):
    """Loads strictly, so that a missing or spare tensor fails, and computes in fp32."""
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    model, _ = load_model(Path(folder), strict=True)
    model.set_dtype(mx.float32)
    if stepwise:
        cache = make_prompt_cache(model)
        return np.array([np.array(model(mx.array([[token]]), cache=cache)[0, 0]) for token in TOKENS[0]])
    return np.array(model(mx.array(TOKENS))[0])


def quantized_by_mlx(folder, bits):
    """Has mlx-lm quantize a folder in groups of 32. It gives the logits, and the bits of each layer."""
    import mlx.core as mx
    from mlx_lm.utils import load_model, quantize_model

    model, config = load_model(Path(folder), strict=True)
    with contextlib.redirect_stdout(io.StringIO()):
        quantize_model(model, config, 32, bits)
    return np.array(model(mx.array(TOKENS))[0]), _bits_in(model)


def bits_by_layer(folder):
    from mlx_lm.utils import load_model

    return _bits_in(load_model(Path(folder), lazy=True)[0])


def _bits_in(model):
    return {name: module.bits for name, module in model.named_modules() if hasattr(module, "bits")}


def edit_config(folder, without=(), **changes):
    path = Path(folder, "config.json")
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(config | changes))


def distance(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
