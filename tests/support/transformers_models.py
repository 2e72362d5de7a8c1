"""Tiny random models built by transformers' own code."""

import torch
import transformers as hf

from hubconv.blueprints.asking import MAX_BLOCKS
from hubconv.blueprints.exact import exact_blueprint

SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.05,
}
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 48}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 48}
ROUTED |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {**ROUTED, "num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
SHARED = {**EXPERTS, "shared_expert_intermediate_size": 48}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
HYBRID |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
GEMMA4 = {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}

CAUSAL = {
    **{
        name: {}
        for name in [
            "llama",
            "mistral",
            "ministral",
            "ministral3",
            "qwen2",
            "qwen3",
            "gemma",
            "gemma2",
            "gemma3_text",
        ]
    },
    **{name: {} for name in ["phi", "phi3", "olmo2", "granite", "smollm3", "glm", "glm4"]},
    **dict.fromkeys(
        ("mixtral", "olmoe", "qwen3_moe", "flex_olmo", "cohere2_moe", "hunyuan_v1_moe", "minimax_m2"), EXPERTS
    ),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite"), LATENT),
    "phimoe": {"num_local_experts": 2},
    "qwen2_moe": SHARED,
    "glm4_moe": ROUTED,
    "qwen3_next": SHARED | HYBRID,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": SHARED | HYBRID,
    "gemma4_text": GEMMA4,
    "gemma3n_text": GEMMA4
    | {
        "num_kv_shared_layers": 0,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.0, 0.0],
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "lfm2_moe": EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
QWEN3_TOWER = {**QWEN_TOWER, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
MULTIMODAL = {
    "gemma3": {"text_config": SMALL, "vision_config": TOWER, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": SMALL | GEMMA4,
        "vision_config": {**TOWER, "num_key_value_heads": 2, "head_dim": 16},
    },
    "llava": {"text_config": {**SMALL, "model_type": "llama"}, "vision_config": TOWER},
    "mistral3": {"text_config": SMALL, "vision_config": TOWER},
    "qwen2_vl": {
        "text_config": SMALL | MROPE,
        "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 64},
    },
    "qwen2_5_vl": {"text_config": SMALL | MROPE, "vision_config": QWEN_TOWER},
    "qwen3_vl": {"text_config": SMALL | MROPE, "vision_config": QWEN3_TOWER},
    "qwen3_5": {"text_config": SMALL | HYBRID, "vision_config": QWEN3_TOWER},
    "qwen3_5_moe": {"text_config": SMALL | SHARED | HYBRID, "vision_config": QWEN3_TOWER},
}
ENCODERS = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert", "electra", "mpnet"], SMALL),
    "distilbert": {"vocab_size": 96, "dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4},
}
T5 = {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
BART = {"vocab_size": 96, "d_model": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 96}
SEQ2SEQ = {"t5": T5, "mt5": T5, "umt5": T5, "bart": BART}
WHISPER = {**BART, "num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1}

RECIPES = {
    **{name: (hf.AutoModelForCausalLM, SMALL | options) for name, options in CAUSAL.items()},
    **{name: (hf.AutoModelForImageTextToText, options) for name, options in MULTIMODAL.items()},
    **{name: (hf.AutoModelForMaskedLM, options) for name, options in ENCODERS.items()},
    **{name: (hf.AutoModelForSeq2SeqLM, options) for name, options in SEQ2SEQ.items()},
    "vit": (
        hf.AutoModelForImageClassification,
        TOWER | {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "num_labels": 8},
    ),
    "whisper": (hf.AutoModelForSpeechSeq2Seq, WHISPER),
}
MIXTURES = [name for name, (_, options) in RECIPES.items() if "_experts" in str(options)]
# No family names these, so only the tests of GGUF build them.
_FURTHER_RECIPES = {
    "qwen3_vl_moe": (
        hf.AutoModelForImageTextToText,
        {"text_config": SMALL | EXPERTS | MROPE, "vision_config": QWEN3_TOWER},
    ),
}


def recipe_for(model_type):
    return (RECIPES | _FURTHER_RECIPES).get(model_type, (hf.AutoModelForCausalLM, SMALL))


def build(model_type, **overrides):
    auto_class, options = recipe_for(model_type)
    options = {key: dict(value) if isinstance(value, dict) else value for key, value in options.items()}
    torch.manual_seed(0)
    return auto_class.from_config(hf.AutoConfig.for_model(model_type, **options | overrides)).eval()


@torch.no_grad()
def output_of(model):
    tokens = torch.arange(3, 27).reshape(2, 12)
    inputs = {"input_ids": tokens}
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.arange(4704.0).sin().reshape(2, 3, 28, 28).to(model.dtype)}
    if model.config.model_type == "whisper":
        inputs = {"input_features": torch.linspace(-1, 1, 320).reshape(2, 8, 20).to(model.dtype)}
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = tokens
    return model(**inputs)[0]


def ask_in_this_process(config, tensors):
    """Stands in for `ask_transformers`, which takes seconds to import torch in a new process."""
    if config.get("num_hidden_layers", 0) > MAX_BLOCKS:
        return None
    return exact_blueprint(config, {name: tensor.shape for name, tensor in tensors.items()})
