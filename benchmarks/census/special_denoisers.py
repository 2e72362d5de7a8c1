"""What the general rules cannot tell about some of diffusers' denoisers."""

_PATCHES = {"in_channels": 4, "patch_size": 2}
# Settings without which a class does not build, as its published models have them.
REQUIRED = {
    "ControlNetUnionModel": {"addition_time_embed_dim": 256},
    "OmniGenTransformer2DModel": {"rope_scaling": {"short_factor": [1.0] * 48, "long_factor": [1.0] * 48}},
    "EasyAnimateTransformer3DModel": {"in_channels": 16, "out_channels": 16, "patch_size": 2},
    "HiDreamImageTransformer2DModel": {
        "patch_size": 2,
        "caption_channels": [4096, 4096],
        "llama_layers": list(range(48)),
    },
    "HunyuanDiT2DControlNetModel": _PATCHES | {"hidden_size": 1408},
    "HunyuanDiT2DModel": _PATCHES | {"hidden_size": 1408},
    "LatteTransformer3DModel": _PATCHES
    | {
        "caption_channels": 4096,
        "cross_attention_dim": 1408,
        "norm_type": "ada_norm_single",
        "out_channels": 8,
    },
    "LuminaNextDiT2DModel": {"num_kv_heads": 8},
    "Transformer2DModel": {"in_channels": 320, "cross_attention_dim": 768},
    "DreamLiteTransformer2DModel": {"in_channels": 320, "cross_attention_dim": 768},
    "TransformerTemporalModel": {"in_channels": 320},
    "ZImageControlNetModel": {
        "control_layers_places": [0, 5],
        "control_refiner_layers_places": [0, 1],
        "control_in_dim": 16,
    },
}

_CONTEXT_AS_WIDE_AS_MODEL = {"cross_attention_dim": 64}
_LTX2 = _CONTEXT_AS_WIDE_AS_MODEL | {"audio_cross_attention_dim": 64}
_FEW_GROUPS = {"norm_num_groups": 4}
# Settings of the tiny model that must agree with others.
TINY = {
    "AceStepTransformer1DModel": {"in_channels": 12, "audio_acoustic_hidden_dim": 4},
    "AllegroTransformer3DModel": _CONTEXT_AS_WIDE_AS_MODEL
    | {"attention_head_dim": 48, "cross_attention_dim": 96},
    "AuraFlowTransformer2DModel": {"pos_embed_max_size": 16},
    "BriaFibo2Transformer2DModel": {"injection_layer_ids": [1]},
    "ControlNetUnionModel": {"num_trans_channel": 64, "num_proj_channel": 64},
    # It would need torchvision to resize the mask.
    "CosmosTransformer3DModel": {"concat_padding_mask": False},
    "ChromaTransformer2DModel": {"approximator_hidden_dim": 64},
    "CogVideoXTransformer3DModel": {"sample_frames": 5, "max_text_seq_length": 6},
    "ConsisIDTransformer3DModel": {"sample_frames": 5, "max_text_seq_length": 6},
    "CogView4Transformer2DModel": {"rope_axes_dim": [256, 256]},
    "DreamLiteTransformer2DModel": _FEW_GROUPS,
    "HiDreamImageTransformer2DModel": {
        "caption_channels": [32, 32],
        "llama_layers": [0, 1, 2, 3],
        "axes_dims_rope": [8, 12, 12],
    },
    "HunyuanVideoFramepackTransformer3DModel": {"has_image_proj": True},
    "HunyuanDiT2DControlNetModel": {"transformer_num_layers": 6, "text_len": 6, "text_len_t5": 6},
    "HunyuanDiT2DModel": {"num_layers": 4, "text_len": 6, "text_len_t5": 6},
    "Ideogram4Transformer2DModel": {"mrope_section": [6, 5, 5]},
    "Kandinsky3UNet": {"block_out_channels": [32, 64, 128, 128], "time_embedding_dim": 64},
    "LTX2VideoTransformer3DModel": _LTX2,
    "LTXVideoTransformer3DModel": _CONTEXT_AS_WIDE_AS_MODEL,
    "LatteTransformer3DModel": _CONTEXT_AS_WIDE_AS_MODEL | {"video_length": 2},
    "MiniMaxH3ImageTransformer2DModel": {"rope_freq_dim": 4},
    "MiniMaxH3Transformer3DModel": {"rope_freq_dim": 4},
    "MotionAdapter": {"block_out_channels": [64, 64]},
    "NucleusMoEImageTransformer2DModel": {"num_layers": 5, "capacity_factors": 2.0},
    "OmniGenTransformer2DModel": {
        "pad_token_id": 0,
        "rope_scaling": {"short_factor": [1.0] * 16, "long_factor": [1.0] * 16},
    },
    "PRXTransformer2DModel": {"axes_dim": [16, 16]},
    "PixArtTransformer2DModel": _CONTEXT_AS_WIDE_AS_MODEL | {"caption_channels": 32},
    "SanaControlNetModel": _CONTEXT_AS_WIDE_AS_MODEL,
    "SanaTransformer2DModel": _CONTEXT_AS_WIDE_AS_MODEL,
    "SanaVideoTransformer3DModel": _CONTEXT_AS_WIDE_AS_MODEL,
    "SanaWMLTX2RefinerTransformer3DModel": _LTX2,
    "StableCascadeUNet": {
        "block_out_channels": [64, 64],
        "num_attention_heads": [2, 2],
        "down_num_layers_per_block": [1, 2],
        "up_num_layers_per_block": [2, 1],
    },
    "Transformer2DModel": _FEW_GROUPS,
    "TransformerTemporalModel": _FEW_GROUPS | {"cross_attention_dim": 32},
    "UNet1DModel": {
        "in_channels": 2,
        "extra_in_channels": 16,
        "block_out_channels": [32, 32, 64],
        "down_block_types": ["DownBlock1DNoSkip", "DownBlock1D", "AttnDownBlock1D"],
        "up_block_types": ["AttnUpBlock1D", "UpBlock1D", "UpBlock1DNoSkip"],
    },
    "UNet2DModel": {"in_channels": 4},
    "UNetMotionModel": {"layers_per_block": 2},
    "UNetSpatioTemporalConditionModel": {"projection_class_embeddings_input_dim": 96},
    "UVit2DModel": {"block_out_channels": 64, "micro_cond_embed_dim": 160},
    "WanAnimateTransformer3DModel": {"in_channels": 12, "motion_encoder_size": 8},
    "WanVACETransformer3DModel": {"vace_layers": [0, 1], "vace_in_channels": 4},
    "ZImageControlNetModel": {"control_layers_places": [0, 1]},
}

_SDXL = {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 80,
    "use_linear_projection": True,
    "transformer_layers_per_block": [2, 1],
}
_ADAPTIVE = {"patch_size": 2, "sample_size": 8, "num_embeds_ada_norm": 10}
_IMAGE_PROMPT = {"image_dim": 48, "added_kv_proj_dim": 64, "pos_embed_seq_len": 6}
_LEARNED_POSITIONS = {"use_learned_positional_embeddings": True, "use_rotary_positional_embeddings": True}
# Published models have these settings, which build or add layers only together.
COMBINATIONS = {
    "ChronoEditTransformer3DModel": [_IMAGE_PROMPT],
    "CogVideoXTransformer3DModel": [_LEARNED_POSITIONS],
    "ConsisIDTransformer3DModel": [_LEARNED_POSITIONS],
    "ControlNetModel": [_SDXL],
    "ControlNetUnionModel": [_SDXL],
    "SD3ControlNetModel": [{"joint_attention_dim": None, "use_pos_embed": False}],
    "SkyReelsV2Transformer3DModel": [_IMAGE_PROMPT],
    "Transformer2DModel": [
        _ADAPTIVE | {"norm_type": "ada_norm_zero", "cross_attention_dim": None, "attention_bias": True},
        _ADAPTIVE | {"norm_type": "ada_norm_single", "caption_channels": 48},
        {"in_channels": None, "num_vector_embeds": 10, "sample_size": 8, "num_embeds_ada_norm": 10},
    ],
    "UNet2DConditionModel": [
        _SDXL,
        {"encoder_hid_dim": 48, "encoder_hid_dim_type": "image_proj", "addition_embed_type": "image"},
        {
            "down_block_types": ["SimpleCrossAttnDownBlock2D"] * 2,
            "up_block_types": ["SimpleCrossAttnUpBlock2D"] * 2,
            "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
            "only_cross_attention": [True, False],
            "mid_block_only_cross_attention": True,
        },
        {
            "down_block_types": ["KDownBlock2D", "KCrossAttnDownBlock2D"],
            "up_block_types": ["KCrossAttnUpBlock2D", "KUpBlock2D"],
            "mid_block_type": None,
            "norm_num_groups": None,
            "block_out_channels": [32, 64],
        },
        {"class_embed_type": "projection", "projection_class_embeddings_input_dim": 80},
    ],
    "WanTransformer3DModel": [_IMAGE_PROMPT],
}
