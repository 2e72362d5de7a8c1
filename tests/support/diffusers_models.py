"""Tiny random denoisers built by diffusers' own code, each with inputs to run it on."""

import diffusers as d
import torch
from diffusers.models.attention import FeedForward
from torch import nn


def _flux():
    model = d.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    inputs = {"hidden_states": torch.randn(1, 8, 16), "encoder_hidden_states": torch.randn(1, 4, 32)}
    inputs |= {"pooled_projections": torch.randn(1, 32), "timestep": torch.tensor([0.5])}
    return model, inputs | {"img_ids": torch.rand(8, 3), "txt_ids": torch.zeros(4, 3)}


def _flux2():
    model = d.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        timestep_guidance_channels=32,
        axes_dims_rope=(4, 4, 4, 4),
    )
    inputs = {"hidden_states": torch.randn(1, 8, 16), "encoder_hidden_states": torch.randn(1, 4, 32)}
    inputs |= {"guidance": torch.tensor([1.0]), "timestep": torch.tensor([0.5])}
    return model, inputs | {"img_ids": torch.rand(8, 4), "txt_ids": torch.zeros(4, 4)}


def _wan():
    model = d.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=24,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        freq_dim=16,
        ffn_dim=96,
        num_layers=2,
    )
    inputs = {"hidden_states": torch.randn(1, 4, 2, 4, 4), "encoder_hidden_states": torch.randn(1, 4, 16)}
    return model, inputs | {"timestep": torch.tensor([500])}


def _ltx_video():
    model = d.LTXVideoTransformer3DModel(
        in_channels=8,
        out_channels=8,
        num_attention_heads=4,
        attention_head_dim=16,
        cross_attention_dim=64,
        num_layers=2,
        caption_channels=16,
    )
    inputs = {"hidden_states": torch.randn(1, 8, 8), "encoder_hidden_states": torch.randn(1, 4, 16)}
    inputs |= {"timestep": torch.tensor([500]), "encoder_attention_mask": torch.ones(1, 4)}
    return model, inputs | {"num_frames": 2, "height": 2, "width": 2}


def _ltx2():
    model = d.LTX2VideoTransformer3DModel(
        in_channels=8,
        out_channels=8,
        num_attention_heads=4,
        attention_head_dim=16,
        cross_attention_dim=64,
        audio_in_channels=8,
        audio_out_channels=8,
        audio_num_attention_heads=4,
        audio_attention_head_dim=8,
        audio_cross_attention_dim=32,
        num_layers=5,
        caption_channels=16,
    )
    inputs = {"hidden_states": torch.randn(1, 8, 8), "encoder_hidden_states": torch.randn(1, 4, 16)}
    inputs |= {
        "audio_hidden_states": torch.randn(1, 3, 8),
        "audio_encoder_hidden_states": torch.randn(1, 4, 16),
    }
    inputs |= {"timestep": torch.tensor([500.0]), "audio_num_frames": 3}
    return model, inputs | {"num_frames": 2, "height": 2, "width": 2}


def _qwen_image():
    model = d.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=16,
        axes_dims_rope=(8, 4, 4),
    )
    inputs = {"hidden_states": torch.randn(1, 4, 16), "encoder_hidden_states": torch.randn(1, 4, 16)}
    return model, inputs | {"timestep": torch.tensor([0.5]), "img_shapes": [(1, 2, 2)]}


def _z_image():
    model = d.ZImageTransformer2DModel(
        in_channels=4,
        dim=96,
        n_layers=8,
        n_refiner_layers=1,
        n_heads=3,
        n_kv_heads=3,
        cap_feat_dim=16,
        axes_dims=[8, 12, 12],
        axes_lens=[256, 32, 32],
    )
    torch.nn.init.normal_(model.x_pad_token)
    torch.nn.init.normal_(model.cap_pad_token)
    return model, {
        "x": [torch.randn(4, 1, 4, 4)],
        "t": torch.tensor([0.5]),
        "cap_feats": [torch.randn(4, 16)],
    }


def _sd3():
    model = d.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=16,
        caption_projection_dim=64,
        pooled_projection_dim=16,
        pos_embed_max_size=8,
    )
    inputs = {"hidden_states": torch.randn(1, 4, 8, 8), "encoder_hidden_states": torch.randn(1, 4, 16)}
    return model, inputs | {"pooled_projections": torch.randn(1, 16), "timestep": torch.tensor([500])}


def _sdxl():
    model = d.UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=32,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        use_linear_projection=True,
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=2,
    )
    inputs = {"sample": torch.randn(1, 4, 8, 8), "encoder_hidden_states": torch.randn(1, 4, 32)}
    return model, inputs | {"timestep": torch.tensor([500])}


def _hunyuan_video():
    model = d.HunyuanVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=4,
        attention_head_dim=16,
        num_layers=2,
        num_single_layers=2,
        num_refiner_layers=1,
        text_embed_dim=16,
        pooled_projection_dim=8,
        rope_axes_dim=(4, 6, 6),
    )
    inputs = {"hidden_states": torch.randn(1, 4, 1, 4, 4), "encoder_hidden_states": torch.randn(1, 4, 16)}
    inputs |= {"encoder_attention_mask": torch.ones(1, 4), "pooled_projections": torch.randn(1, 8)}
    return model, inputs | {"timestep": torch.tensor([500]), "guidance": torch.tensor([1.0])}


BUILDERS = {
    "flux": _flux,
    "flux-2": _flux2,
    "wan": _wan,
    "ltx-video": _ltx_video,
    "ltx-2": _ltx2,
    "qwen-image": _qwen_image,
    "z-image": _z_image,
    "sd3": _sd3,
    "sdxl": _sdxl,
    "hunyuan-video": _hunyuan_video,
}


def build(family):
    torch.manual_seed(0)
    model, inputs = BUILDERS[family]()
    return model.eval(), inputs


@torch.no_grad()
def output_of(model, inputs):
    return model(**inputs, return_dict=False)[0][0]


def flux_pipeline():
    transformer, _ = build("flux")
    vae = d.AutoencoderKL(
        block_out_channels=(8,), latent_channels=4, norm_num_groups=4, shift_factor=0.1, scaling_factor=1.5
    )
    absent = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    return d.FluxPipeline(d.FlowMatchEulerDiscreteScheduler(), vae, transformer=transformer, **absent), absent


def picture_from(pipeline):
    generator = torch.Generator().manual_seed(0)
    prompt = {"prompt_embeds": (1, 4, 32), "pooled_prompt_embeds": (1, 32), "latents": (1, 16, 16)}
    prompt = {
        name: torch.randn(shape, generator=generator).to(pipeline.dtype) for name, shape in prompt.items()
    }
    return pipeline(**prompt, height=8, width=8, num_inference_steps=2, output_type="pt").images


def joyai_transformer(width=64):
    def block():
        layers = {}
        for stream in ("img", "txt"):
            layers[f"{stream}_mod"] = nn.ParameterDict({"modulate_table": torch.randn(1, 6, width)})
            layers[f"{stream}_attn_qkv"] = nn.Linear(width, 3 * width)
            layers[f"{stream}_attn_q_norm"] = nn.RMSNorm(16)
            layers[f"{stream}_attn_k_norm"] = nn.RMSNorm(16)
            layers[f"{stream}_attn_proj"] = nn.Linear(width, width)
            layers[f"{stream}_mlp"] = FeedForward(width)
        return nn.ModuleDict(layers)

    return nn.ModuleDict(
        {
            "img_in": nn.Conv3d(16, width, (1, 2, 2)),
            "condition_embedder": nn.ModuleDict({"time_proj": nn.Linear(width, 6 * width)}),
            "double_blocks": nn.ModuleList([block(), block()]),
            "proj_out": nn.Linear(width, 64),
        }
    )
