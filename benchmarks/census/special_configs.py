"""Settings for the model types whose default config does not build, or does not shrink by the usual rules."""

from typing import Any

_BERT = {"model_type": "bert"}
_BERT_DECODER = {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
_RESNET = {"model_type": "resnet", "out_features": ["stage2", "stage3", "stage4"]}
_MUSIC = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
# Gemma 4's last layers may lack k and v and have a wider MLP, which only shows if some layers do.
_SHARED_KV = {"num_kv_shared_layers": 1}
_IMAGE_WORDS = ["<image>", "<|extra_200|>"]

# Arguments without which the type has no default config, or one that needs timm.
ARGUMENTS: dict[str, dict[str, Any]] = {
    "encoder-decoder": {"encoder": _BERT, "decoder": _BERT_DECODER},
    "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": _BERT_DECODER},
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": _BERT_DECODER},
    "vision-text-dual-encoder": {"vision_config": {"model_type": "vit"}, "text_config": _BERT},
    **{name: {"backbone_config": _RESNET} for name in ("detr", "conditional_detr", "dab-detr")},
    **{name: {"backbone_config": _RESNET} for name in ("deformable_detr", "table-transformer")},
    **{name: {"prediction_length": 4} for name in ("autoformer", "informer", "time_series_transformer")},
    "musicgen": _MUSIC,
    "musicgen_melody": _MUSIC,
    "omdet-turbo": {"backbone_config": {"model_type": "swin", "out_indices": [2, 3, 4]}},
}

# These replace the defaults, wherever in a config the type is nested.
SETTINGS: dict[str, dict[str, Any]] = {
    **{
        name: {"head_dim": 16}
        for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl_text", "ministral")
    },
    **{
        name: {"vocabulary_map": dict(zip(_IMAGE_WORDS, (150, 151), strict=True))}
        for name in ("chameleon", "emu3")
    },
    **{name: {"vocab_size": 160} for name in ("esm", "wav2vec2-bert", "wav2vec2-conformer")},
    "align_vision_model": {"width_coefficient": 0.2, "depth_coefficient": 0.5},
    "bamba": {**_MAMBA, "attn_layer_indices": [31]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {**_ROPE, "mrope_section": [2, 3, 3]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] + ["sparse"] * 31, "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "dots1": {
        "n_shared_experts": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
    },
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128},
    "ernie4_5_vl_moe_text": {"rope_parameters": {**_ROPE, "mrope_section": [3, 3, 2]}},
    "efficientnet": {"width_coefficient": 0.2, "depth_coefficient": 0.5},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 128},
    "florence_vision": {"embed_dim": [32, 32, 64, 64], "num_heads": [2, 2, 4, 4], "num_groups": [2, 2, 4, 4]},
    "gemma3n_text": {"intermediate_size": 128, "num_kv_shared_layers": 0},
    "gemma4_text": {**_SHARED_KV, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128},
    "gemma4_unified_text": _SHARED_KV,
    "glm5_next_text": {"index_kpool": 2},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["linear_attention"] * 31 + ["full_attention"]},
    "lfm2": {"layer_types": ["conv"] * 31 + ["full_attention"]},
    "lfm2_moe": {"layer_types": ["conv"] * 31 + ["full_attention"]},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 2},
    "mimi": {"upsample_groups": 64},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "nemotron": {"num_key_value_heads": 2, "head_dim": 16},
    "perceiver": {"d_latents": 64, "num_self_attends_per_block": 2},
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_dt_rank": 16},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
}
