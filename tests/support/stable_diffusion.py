"""Tiny Stable Diffusion pipelines with random parameters, and diffusers' way back from a checkpoint."""

from functools import cache

import diffusers as d
import torch
import transformers as hf
from diffusers.loaders import single_file_utils as converters

WIDTH = 32
KINDS = ("sd1", "sd2", "sdxl", "refiner")
_CROSS, _PLAIN = "CrossAttn{}Block2D", "{}Block2D"
_XL = {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 80,
    "use_linear_projection": True,
}
# For each kind: its levels, its further settings, and the prefix of each text encoder in a checkpoint.
_KINDS = {
    "sd1": ((_CROSS, _PLAIN), {"layers_per_block": 2}, {"text_encoder": "cond_stage_model.transformer."}),
    "sd2": ((_CROSS, _PLAIN), {"use_linear_projection": True}, {"text_encoder": "cond_stage_model.model."}),
    "sdxl": (
        (_PLAIN, _CROSS),
        {**_XL, "transformer_layers_per_block": 2, "cross_attention_dim": 2 * WIDTH},
        {
            "text_encoder": "conditioner.embedders.0.transformer.",
            "text_encoder_2": "conditioner.embedders.1.model.",
        },
    ),
    "refiner": ((_PLAIN, _CROSS, _PLAIN), _XL, {"text_encoder_2": "conditioner.embedders.0.model."}),
}


def unet(kind):
    levels, settings, _ = _KINDS[kind]
    return d.UNet2DConditionModel(
        block_out_channels=(8, *[WIDTH] * (len(levels) - 1)),
        down_block_types=[level.format("Down") for level in levels],
        up_block_types=[level.format("Up") for level in reversed(levels)],
        norm_num_groups=4,
        attention_head_dim=2,
        **{"layers_per_block": 1, "cross_attention_dim": WIDTH, **settings},
    )


def _vae():
    return d.AutoencoderKL(
        block_out_channels=(4, 8),
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        norm_num_groups=4,
    )


def _clip(folder):
    config = hf.CLIPTextConfig(
        vocab_size=16,
        hidden_size=WIDTH,
        projection_dim=WIDTH,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=1,
        eos_token_id=2,
    )
    return (hf.CLIPTextModelWithProjection if folder == "text_encoder_2" else hf.CLIPTextModel)(config)


@cache
def models(kind, seed=0):
    """Gives the pipeline's models by folder. Tests share them, and must not change them."""
    torch.manual_seed(seed)
    built = {"unet": unet(kind), "vae": _vae(), **{folder: _clip(folder) for folder in _KINDS[kind][2]}}
    for model in built.values():
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.2)
    return built


def save_pipeline(folder, kind="sdxl", seed=0, scheduler=None, vae=None):
    parts = {**models(kind, seed), "scheduler": scheduler or d.EulerDiscreteScheduler(steps_offset=1)}
    parts |= {"vae": vae} if vae else {}
    if kind in ("sd1", "sd2"):
        absent = dict.fromkeys(("tokenizer", "safety_checker", "feature_extractor"))
        pipeline = d.StableDiffusionPipeline(**parts, **absent, requires_safety_checker=False)
    else:
        absent = dict.fromkeys(("tokenizer", "tokenizer_2", "text_encoder"))
        pipeline = d.StableDiffusionXLPipeline(**absent | parts)
    pipeline.save_pretrained(folder)
    return folder


def weights(model):
    """Gives a model's tensors, with CLIP's named as every version of transformers saves them."""
    return {name.removeprefix("text_model."): tensor for name, tensor in model.state_dict().items()}


def turned_back(checkpoint, kind):
    """Has diffusers' single-file converters read each model from an all-in-one checkpoint."""
    own = models(kind)
    found = {
        "unet": converters.convert_ldm_unet_checkpoint(dict(checkpoint), own["unet"].config),
        "vae": converters.convert_ldm_vae_checkpoint(dict(checkpoint), own["vae"].config),
    }
    for folder, prefix in _KINDS[kind][2].items():
        if prefix.endswith(".model."):
            tensors = converters.convert_open_clip_checkpoint(own[folder], dict(checkpoint), prefix)
        else:
            tensors = converters.convert_ldm_clip_checkpoint(checkpoint)
        found[folder] = {name.removeprefix("text_model."): tensor for name, tensor in tensors.items()}
    return found
