"""Renaming for ComfyUI, judged by diffusers' own converters in the other direction."""

import json

import diffusers as d
import gguf
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors import safe_open

import hubconv
from tests.support import transformers_models
from tests.support.diffusers_models import build, flux_pipeline, joyai_transformer
from tests.support.files import assert_same_tensors, load_all, randn, refused, save, write

BACK = {
    "flux": converters.convert_flux_transformer_checkpoint_to_diffusers,
    "sd3": converters.convert_sd3_transformer_checkpoint_to_diffusers,
    "wan": converters.convert_wan_transformer_to_diffusers,
    "z-image": converters.convert_z_image_transformer_checkpoint_to_diffusers,
    "hunyuan-video": converters.convert_hunyuan_video_transformer_to_diffusers,
    "ltx-video": converters.convert_ltx_transformer_checkpoint_to_diffusers,
}
VARIANTS = {
    "flux": {"guidance_embeds": True},
    "sd3": {"qk_norm": "rms_norm", "dual_attention_layers": (0,)},
    "wan": {"image_dim": 8, "added_kv_proj_dim": 48},
}


def for_comfyui(source, to="comfy", **options):
    (output,) = hubconv.convert(source, to, loader="comfyui", output="out", overwrite=True, **options).outputs
    assert hubconv.verify("out", source).problems == []
    return load_all("out"), output


@pytest.mark.parametrize("family", BACK)
def test_diffusers_converts_the_names_back_to_the_same_weights(family, monkeypatch):
    plain, _ = build(family)
    model = type(plain).from_config({**plain.config, **VARIANTS.get(family, {}), "_use_default_values": []})
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model.save_pretrained("source", max_shard_size="100KB")
    tensors, output = for_comfyui("source")
    assert hubconv.inspect(output.path).loaders[0] == "comfyui"
    # The Flux and HunyuanVideo converters cut at the real model's width.
    split = torch.split
    monkeypatch.setattr(torch, "split", lambda tensor, sizes, dim: split(tensor, [64, 64, 64, 256], dim))
    bare = {name.removeprefix("model.diffusion_model."): tensor for name, tensor in tensors.items()}
    assert_same_tensors(BACK[family](bare), model.state_dict())
    hubconv.convert("out", "gguf:f32", loader="diffusers", output="back.gguf")
    back = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader("back.gguf").tensors}
    assert_same_tensors(back, model.state_dict())


def test_fused_layers_get_one_scale_and_other_components_stay_out():
    pipeline, _ = flux_pipeline()
    pipeline.save_pretrained("flux")
    tensors, output = for_comfyui("flux", "fp8")
    assert [file.path for file in output.files] == ["flux_transformer_fp8.safetensors"]
    attention = pipeline.transformer.transformer_blocks[0].attn
    peak = max(layer.weight.abs().max() for layer in (attention.to_q, attention.to_k, attention.to_v))
    assert tensors["model.diffusion_model.double_blocks.0.img_attn.qkv.weight_scale"] == peak / 448


def test_ltx_videos_sizes_reach_the_metadata():
    build("ltx-video")[0].save_pretrained("source")
    _, output = for_comfyui("source")
    config = json.loads(safe_open(output.path / output.files[0].path, "pt").metadata()["config"])
    assert config["transformer"]["num_attention_heads"] == 4


def test_layers_that_comfyui_lacks_are_refused():
    build("flux")[0].save_pretrained("source")
    tensors = load_all("source")
    refused(
        "has no place for controlnet_x",
        save("a.safetensors", {**tensors, "controlnet_x.weight": randn(2, 2)}),
        "comfy",
    )
    del tensors["single_transformer_blocks.0.attn.to_k.weight"]
    refused("not all there", save("b.safetensors", tensors), "comfy")


def test_joyai_gets_the_names_that_diffusers_and_comfyui_share():
    tensors, _ = for_comfyui(
        save("source/transformer/transformer.safetensors", joyai_transformer().state_dict()).parents[1]
    )
    with torch.device("meta"):
        real = d.JoyImageEditTransformer3DModel(num_layers=2).state_dict()
    found = {name.removeprefix("model.diffusion_model.") for name in tensors if "double_blocks" in name}
    assert found == {name for name in real if "double_blocks" in name}


@pytest.mark.parametrize("saved_as_in_memory", [False, True])
@pytest.mark.parametrize(
    ("model_type", "roots", "tokenizer"),
    [
        ("t5", {"shared", "encoder"}, None),
        ("umt5", {"shared", "encoder", "spiece_model"}, "spiece.model"),
        ("gemma3", {"model", "vision_model", "multi_modal_projector", "spiece_model"}, "tokenizer.model"),
        ("qwen2_5_vl", {"model", "visual", "lm_head"}, None),
        ("qwen3", {"model", "lm_head"}, None),
    ],
)
def test_text_encoders(model_type, roots, tokenizer, saved_as_in_memory):
    transformers_models.build(model_type).save_pretrained(
        "source/text_encoder_2", save_original_format=not saved_as_in_memory
    )
    if tokenizer:
        refused(f"has no {tokenizer}", loader="comfyui", component="text_encoder_2")
        write(f"source/tokenizer_2/{tokenizer}", b"pieces")
    tensors, _ = for_comfyui("source", "fp8", component="text_encoder_2")
    assert {name.partition(".")[0] for name in tensors} == roots
    layer = (
        "encoder.block.0.layer.0.SelfAttention.k" if "t5" in model_type else "model.layers.0.self_attn.k_proj"
    )
    assert f"{layer}.comfy_quant" in tensors
    assert not tokenizer or bytes(tensors["spiece_model"]) == b"pieces"
