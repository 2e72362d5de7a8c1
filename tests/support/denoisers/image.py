"""Flux and its relatives, the Hunyuans, Z-Image, Lumina 2, HiDream, AuraFlow and SD3."""

from functools import partial
from unittest.mock import patch

import diffusers as d
import torch
from diffusers.loaders import single_file_utils as converters

from tests.support.denoisers import Case

WIDTH = 32
_HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}
_BLOCKS = {**_HEADS, "num_layers": 1, "num_single_layers": 1}
_FLUX_LIKE = {**_BLOCKS, "joint_attention_dim": 16, "axes_dims_rope": (4, 4, 8)}
_HUNYUAN = {**_HEADS, "num_layers": 1, "num_refiner_layers": 1, "text_embed_dim": 16, "in_channels": 4}
_SINGLE_BLOCK_ROWS = [WIDTH, WIDTH, WIDTH, 4 * WIDTH]


def _back_by(converter, rows=None):
    """Some converters cut fused layers at the real model's width, so they are given the tiny one's `rows`."""
    split = torch.split

    def back(tensors, model):
        with patch.object(torch, "split", lambda tensor, sizes, dim: split(tensor, rows or sizes, dim)):
            return converter(tensors)

    return back


def _with_narrow_glyph_layers(build, **settings):
    """The layers for ByT5's glyphs are 2048 wide in a model of any size, and would take most of the time."""
    model = build(text_embed_2_dim=8, **settings)
    model.context_embedder_2 = type(model.context_embedder_2)(8, 16, WIDTH)
    return model


flux = partial(d.FluxTransformer2DModel, **_FLUX_LIKE, pooled_projection_dim=8)
flux_2 = partial(d.Flux2Transformer2DModel, **_BLOCKS, joint_attention_dim=16, axes_dims_rope=(4, 4, 4, 4))
chroma = partial(d.ChromaTransformer2DModel, **_FLUX_LIKE, approximator_hidden_dim=16, approximator_layers=2)
longcat = partial(d.LongCatImageTransformer2DModel, **_FLUX_LIKE)
ovis = partial(d.OvisImageTransformer2DModel, **_FLUX_LIKE)
hunyuan_video = partial(
    d.HunyuanVideoTransformer3DModel, **_HUNYUAN, num_single_layers=1, pooled_projection_dim=8
)
hunyuan_video_15 = partial(
    _with_narrow_glyph_layers, d.HunyuanVideo15Transformer3DModel, **_HUNYUAN, image_embed_dim=8
)
hunyuan_image = partial(d.HunyuanImageTransformer2DModel, **_HUNYUAN, num_single_layers=1)
z_image = partial(
    d.ZImageTransformer2DModel,
    dim=48,
    n_layers=1,
    n_refiner_layers=1,
    n_heads=3,
    n_kv_heads=3,
    cap_feat_dim=16,
    axes_dims=[4, 6, 6],
)
lumina_2 = partial(
    d.Lumina2Transformer2DModel,
    hidden_size=48,
    num_layers=1,
    num_refiner_layers=1,
    num_attention_heads=3,
    num_kv_heads=1,
    multiple_of=16,
    axes_dim_rope=(4, 6, 6),
    cap_feat_dim=16,
)
hidream = partial(
    d.HiDreamImageTransformer2DModel,
    **_BLOCKS,
    patch_size=2,
    in_channels=4,
    caption_channels=[16, 16],
    text_emb_dim=8,
    axes_dims_rope=(8, 4, 4),
    llama_layers=[0, 1],
)
auraflow = partial(
    d.AuraFlowTransformer2DModel,
    **_HEADS,
    num_mmdit_layers=1,
    num_single_dit_layers=1,
    joint_attention_dim=16,
    caption_projection_dim=WIDTH,
    pos_embed_max_size=16,
)
sd3 = partial(
    d.SD3Transformer2DModel,
    **_HEADS,
    num_layers=2,
    joint_attention_dim=16,
    caption_projection_dim=WIDTH,
    pooled_projection_dim=8,
    pos_embed_max_size=4,
)

_FLUX_BACK = _back_by(converters.convert_flux_transformer_checkpoint_to_diffusers, _SINGLE_BLOCK_ROWS)
_FLUX_2_BACK = _back_by(converters.convert_flux2_transformer_checkpoint_to_diffusers)

CASES = {
    "flux-schnell": Case("flux", flux, _FLUX_BACK, "flux--schnell"),
    "flux-2-dev": Case("flux-2", flux_2, _FLUX_2_BACK, "flux-2--dev"),
    "flux-2-klein": Case("flux-2", partial(flux_2, guidance_embeds=False), _FLUX_2_BACK, "flux-2--klein"),
    "chroma": Case(
        "chroma",
        chroma,
        _back_by(converters.convert_chroma_transformer_checkpoint_to_diffusers, _SINGLE_BLOCK_ROWS),
    ),
    "longcat-image": Case("longcat-image", longcat),
    "ovis-image": Case("ovis-image", ovis),
    "hunyuan-video-i2v": Case(
        "hunyuan-video",
        partial(hunyuan_video, guidance_embeds=False, image_condition_type="latent_concat"),
        _back_by(converters.convert_hunyuan_video_transformer_to_diffusers, _SINGLE_BLOCK_ROWS),
        "hunyuan-video--i2v",
    ),
    "hunyuan-video-1.5-sr": Case(
        "hunyuan-video-1.5", partial(hunyuan_video_15, use_meanflow=True), layout="hunyuan-video-1.5--sr"
    ),
    "hunyuan-image-distilled": Case(
        "hunyuan-image",
        partial(_with_narrow_glyph_layers, hunyuan_image, guidance_embeds=True, use_meanflow=True),
        layout="hunyuan-image--distilled",
    ),
    "hunyuan-image-refiner": Case(
        "hunyuan-image",
        partial(hunyuan_image, guidance_embeds=True, patch_size=(1, 1, 1), rope_axes_dim=(4, 6, 6)),
        layout="hunyuan-image--refiner",
    ),
    "z-image-omni": Case(
        "z-image",
        partial(z_image, siglip_feat_dim=16),
        _back_by(converters.convert_z_image_transformer_checkpoint_to_diffusers),
        "z-image--omni",
    ),
    "lumina-2": Case(
        "lumina-2",
        lumina_2,
        _back_by(converters.convert_lumina2_to_diffusers, [48, 16, 16]),
        "lumina-2--base",
    ),
    "hidream": Case("hidream", hidream, _back_by(converters.convert_hidream_transformer_to_diffusers)),
    "auraflow": Case(
        "auraflow", auraflow, _back_by(converters.convert_auraflow_transformer_checkpoint_to_diffusers)
    ),
    "sd3-medium": Case(
        "sd3", sd3, _back_by(converters.convert_sd3_transformer_checkpoint_to_diffusers), "sd3--medium"
    ),
}
