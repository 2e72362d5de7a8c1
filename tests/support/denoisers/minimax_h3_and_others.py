"""MiniMax-H3, Qwen-Image 2.1, and the older families that have a short name table."""

import diffusers
from diffusers.loaders import single_file_utils

from tests.support.denoisers import Case


def minimax_h3(**settings):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "hidden_size": 64, "ffn_dim": 96}
    inputs = {"text_dim": 48, "freq_dim": 16, "time_embed_hidden_dim": 64, "time_embed_dim": 32}
    return diffusers.MiniMaxH3Transformer3DModel(
        **{"num_layers": 2, "num_refiner_layers": 1, "rope_freq_dim": 4, **sizes, **inputs, **settings}
    )


def qwen_image_21(**settings):
    return diffusers.QwenImage21Transformer2DModel(
        num_layers=2, num_attention_heads=1, context_in_dim=32, mlp_ratio=2, **settings
    )


def _cogvideox():
    return diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=1,
        num_layers=2,
        in_channels=32,
        time_embed_dim=32,
        ofs_embed_dim=32,
        text_embed_dim=16,
        patch_size_t=2,
        use_rotary_positional_embeddings=True,
    )


def _mochi():
    # diffusers' converter takes the depth for granted.
    return diffusers.MochiTransformer3DModel(
        num_attention_heads=1, attention_head_dim=24, pooled_projection_dim=8, text_embed_dim=16
    )


def _pixart():
    return diffusers.PixArtTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=24,
        cross_attention_dim=48,
        caption_channels=16,
        num_layers=2,
    )


def _hunyuan_dit():
    return diffusers.HunyuanDiT2DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        hidden_size=32,
        num_layers=4,
        in_channels=4,
        patch_size=2,
        cross_attention_dim=16,
        cross_attention_dim_t5=16,
        pooled_projection_dim=8,
        activation_fn="gelu-approximate",
    )


def _by_diffusers(converter):
    return lambda tensors, model: converter(tensors, config=model.config)


CASES = {
    "minimax-h3": Case(
        "minimax-h3",
        minimax_h3,
        _by_diffusers(single_file_utils.convert_minimax_h3_transformer_checkpoint_to_diffusers),
    ),
    "qwen-image-2.1": Case(
        "qwen-image-2.1",
        qwen_image_21,
        _by_diffusers(single_file_utils.convert_qwen_image21_transformer_checkpoint_to_diffusers),
    ),
    "cogvideox": Case("cogvideox", _cogvideox, layout="cogvideox--1.5-i2v"),
    "mochi": Case(
        "mochi", _mochi, _by_diffusers(single_file_utils.convert_mochi_transformer_checkpoint_to_diffusers)
    ),
    "hunyuan-dit": Case("hunyuan-dit", _hunyuan_dit),
    "pixart": Case("pixart", _pixart),
}
