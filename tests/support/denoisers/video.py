"""Tiny Wan, LTX, Cosmos, Krea and other denoisers. Each builder takes settings that replace its own."""

from functools import partial
from pathlib import Path

import diffusers as d
from diffusers.loaders import single_file_utils as converters

from tests.support.denoisers import Case
from tests.support.files import write

_WAN = {
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "text_dim": 16,
    "freq_dim": 16,
    "ffn_dim": 64,
    "num_layers": 2,
}
_WAN_IMAGE = {"in_channels": 36, "image_dim": 16, "added_kv_proj_dim": 32}
LTX_2_3 = {
    "gated_attn": True,
    "audio_gated_attn": True,
    "cross_attn_mod": True,
    "audio_cross_attn_mod": True,
    "use_prompt_embeddings": False,
}
LTX_2_3_CONNECTORS = {
    "video_gated_attn": True,
    "audio_gated_attn": True,
    "per_modality_projections": True,
    "proj_bias": True,
    "video_hidden_dim": 32,
    "audio_hidden_dim": 16,
    "video_connector_attention_head_dim": 16,
}

wan = partial(d.WanTransformer3DModel, **_WAN)
wan_vace = partial(d.WanVACETransformer3DModel, **_WAN | {"num_layers": 4}, vace_layers=[0, 2])
wan_animate = partial(
    d.WanAnimateTransformer3DModel,
    **_WAN | _WAN_IMAGE | {"num_layers": 5},
    motion_encoder_channel_sizes={str(2**power): 4 for power in range(2, 10)},
    motion_style_dim=8,
    motion_dim=4,
    motion_encoder_dim=8,
    face_encoder_hidden_dim=8,
)
wan_animate_2 = partial(
    d.WanAnimate2Transformer3DModel, dim=32, num_heads=2, ffn_dim=64, text_dim=16, num_layers=1
)
ltx_video = partial(
    d.LTXVideoTransformer3DModel,
    num_attention_heads=2,
    attention_head_dim=16,
    cross_attention_dim=32,
    caption_channels=16,
    num_layers=1,
)
ltx_2 = partial(
    d.LTX2VideoTransformer3DModel,
    num_attention_heads=2,
    attention_head_dim=16,
    cross_attention_dim=32,
    audio_num_attention_heads=2,
    audio_attention_head_dim=8,
    audio_cross_attention_dim=16,
    caption_channels=16,
    num_layers=1,
    rope_type="split",
)
ltx_2_connectors = partial(
    d.LTX2TextConnectors,
    caption_channels=16,
    video_connector_num_attention_heads=2,
    video_connector_attention_head_dim=8,
    video_connector_num_layers=1,
    audio_connector_num_attention_heads=2,
    audio_connector_attention_head_dim=8,
    audio_connector_num_layers=1,
    rope_type="split",
)
cosmos_2 = partial(
    d.CosmosTransformer3DModel,
    num_attention_heads=2,
    attention_head_dim=16,
    num_layers=2,
    text_embed_dim=16,
    adaln_lora_dim=8,
    rope_scale=(1.0, 4.0, 4.0),
    extra_pos_embed_type=None,
)
anima_conditioner = partial(
    d.AnimaTextConditioner,
    source_dim=16,
    target_dim=16,
    model_dim=16,
    num_layers=1,
    num_attention_heads=2,
    target_vocab_size=32,
)
krea_2 = partial(
    d.Krea2Transformer2DModel,
    num_layers=2,
    attention_head_dim=16,
    num_attention_heads=4,
    num_key_value_heads=2,
    intermediate_size=128,
    timestep_embed_dim=16,
    text_hidden_dim=16,
    text_num_attention_heads=2,
    text_num_key_value_heads=2,
    text_intermediate_size=32,
    axes_dims_rope=(4, 6, 6),
)
qwen_image = partial(
    d.QwenImageTransformer2DModel,
    num_layers=1,
    attention_head_dim=16,
    num_attention_heads=2,
    joint_attention_dim=16,
    axes_dims_rope=(8, 4, 4),
)
ideogram_4 = partial(
    d.Ideogram4Transformer2DModel,
    num_layers=2,
    attention_head_dim=16,
    num_attention_heads=2,
    intermediate_size=64,
    adaln_dim=16,
    llm_features_dim=16,
    mrope_section=(4, 2, 2),
)
ernie_image = partial(
    d.ErnieImageTransformer2DModel,
    hidden_size=32,
    num_attention_heads=2,
    num_layers=1,
    ffn_hidden_size=64,
    text_in_dim=16,
    rope_axes_dim=(4, 6, 6),
)
kandinsky_5 = partial(
    d.Kandinsky5Transformer3DModel,
    in_visual_dim=16,
    out_visual_dim=16,
    in_text_dim=16,
    in_text_dim2=16,
    time_dim=16,
    model_dim=64,
    ff_dim=64,
    num_text_blocks=1,
    num_visual_blocks=1,
)
joyai_image = partial(
    d.JoyImageEditTransformer3DModel,
    hidden_size=32,
    num_attention_heads=2,
    text_dim=16,
    num_layers=1,
    rope_dim_list=[4, 6, 6],
    theta=10000,
)


def save_components(folder, index_name="model_index.json", **components):
    """Saves models as the components of one pipeline."""
    index = {"_class_name": "DiffusionPipeline"}
    for name, model in components.items():
        model.save_pretrained(Path(folder, name))
        index[name] = ["diffusers", type(model).__name__]
    write(Path(folder, index_name), index)


def _save_ltx_2(model, folder):
    save_components(folder, transformer=model, connectors=ltx_2_connectors())


def _back(converter):
    return lambda tensors, model: converter(dict(tensors))


def _wan_animate_back(tensors, model):
    """Leaves out the blur kernels, which diffusers computes and its converter passes on."""
    weights = {name: tensor for name, tensor in tensors.items() if not name.endswith(".kernel")}
    return converters.convert_wan_transformer_to_diffusers(weights)


_WAN_BACK = _back(converters.convert_wan_transformer_to_diffusers)
CASES = {
    "wan-t2v": Case("wan", wan, _WAN_BACK, "wan--t2v"),
    "wan-i2v": Case("wan", partial(wan, **_WAN_IMAGE), _WAN_BACK, "wan--i2v"),
    "wan-vace": Case("wan", wan_vace, _WAN_BACK, "wan--vace"),
    "wan-animate": Case("wan", wan_animate, _wan_animate_back, "wan--animate"),
    "ltx-video": Case(
        "ltx-video", ltx_video, _back(converters.convert_ltx_transformer_checkpoint_to_diffusers)
    ),
    "ltx-2": Case("ltx-2", ltx_2, _back(converters.convert_ltx2_transformer_to_diffusers), save=_save_ltx_2),
    "cosmos-2": Case(
        "cosmos-2", cosmos_2, _back(converters.convert_cosmos_transformer_checkpoint_to_diffusers)
    ),
    "krea-2": Case("krea-2", krea_2, _back(converters.convert_krea2_transformer_checkpoint_to_diffusers)),
    "qwen-image": Case("qwen-image", qwen_image),
    "ideogram-4": Case("ideogram-4", ideogram_4),
    "ernie-image": Case(
        "ernie-image", ernie_image, _back(converters.convert_ernie_image_transformer_checkpoint_to_diffusers)
    ),
    "kandinsky-5": Case("kandinsky-5", kandinsky_5),
    "joyai-image": Case("joyai-image", joyai_image),
}
