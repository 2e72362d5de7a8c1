"""The image families and the Hunyuans: their authors' own layouts, their settings, and their lookalikes."""

import json
import shutil
from pathlib import Path

import diffusers as d
import gguf
import pytest
import torch

import hubconv
from hubconv_core.models.recognition import recognise
from tests.support.denoisers import image
from tests.support.denoisers.image import CASES, WIDTH
from tests.support.files import assert_same_tensors, load_all, randn, refused, save, write

pytestmark = pytest.mark.usefixtures("_library_in_this_process")

PREFIX = "model.diffusion_model."
TENCENT_CONFIG = {"_class_name": "HunyuanVideo_1_5_DiffusionTransformer", "qk_norm": True, "rope_theta": 256}


def for_comfyui(source, to="comfy", **options):
    shutil.rmtree("out", ignore_errors=True)
    hubconv.convert(source, to, loader="comfyui", output="out", **options)
    return {name.removeprefix(PREFIX): tensor.clone() for name, tensor in load_all("out").items()}


def converted(case):
    """Gives a case's weights under diffusers' names, and under ComfyUI's."""
    model = CASES[case].random_model()
    model.save_pretrained("source")
    return model.state_dict(), for_comfyui("source")


def as_tencent_saves(tensors):
    """Follows convert_hunyuan_dict_for_tensor_parallel in Tencent's HunyuanImage 2.1."""
    apart = {}
    for name, tensor in tensors.items():
        if name.startswith("double_blocks") and "_attn_qkv" in name:
            names = [name.replace("qkv", piece) for piece in "qkv"]
            apart |= zip(names, tensor.chunk(3), strict=True)
        elif ".linear1." in name:
            names = [name.replace("linear1", f"linear1_{piece}") for piece in ("q", "k", "v", "mlp")]
            apart |= zip(names, tensor.split([WIDTH, WIDTH, WIDTH, 4 * WIDTH]), strict=True)
        else:
            apart[name.replace(".linear2.", ".linear2.fc.")] = tensor
    return {name: tensor.clone() for name, tensor in apart.items()}


@pytest.mark.parametrize("case", ["hunyuan-video-1.5-sr", "hunyuan-image-refiner"])
def test_tencents_separate_projections_are_fused(case):
    _, fused = converted(case)
    apart = as_tencent_saves(fused)
    assert "double_blocks.0.txt_attn_v.bias" in apart
    save("tencent/diffusion_pytorch_model.safetensors", apart)
    if "video" in case:
        write("tencent/config.json", TENCENT_CONFIG)
    assert_same_tensors(for_comfyui("tencent"), fused)

    scaled = for_comfyui("tencent", "fp8")
    qkv = "double_blocks.0.img_attn_qkv.weight"
    assert scaled[f"{qkv}_scale"] == fused[qkv].abs().max() / 448
    assert hubconv.verify("out", "tencent").problems == []


def test_tencents_own_config_is_checked():
    _, fused = converted("hunyuan-video-1.5-sr")
    save("tencent/diffusion_pytorch_model.safetensors", as_tencent_saves(fused))
    write("tencent/config.json", TENCENT_CONFIG | {"rope_theta": 10000})
    refused("rope_theta is 10000", "tencent", loader="comfyui")


def test_omnis_image_refiner_is_fused_in_a_file_that_was_only_half_renamed():
    weights, fused = converted("z-image-omni")
    half = {name: tensor for name, tensor in fused.items() if not name.startswith("siglip_refiner")}
    half |= {name: tensor for name, tensor in weights.items() if name.startswith("siglip_refiner")}
    save("half.safetensors", half)
    assert_same_tensors(for_comfyui("half.safetensors"), fused)
    assert "siglip_refiner.0.attention.qkv.comfy_quant" in for_comfyui("half.safetensors", "fp8")


def test_longcats_norms_get_the_only_spelling_that_comfyui_loads():
    weights, tensors = converted("longcat-image")
    key_norm = tensors["single_blocks.0.norm.key_norm.weight"]
    assert torch.equal(key_norm, weights["single_transformer_blocks.0.attn.norm_k.weight"])
    save("like_flux.safetensors", {k.replace("_norm.weight", "_norm.scale"): v for k, v in tensors.items()})
    assert_same_tensors(for_comfyui("like_flux.safetensors"), tensors)


def test_oviss_gated_layers_compute_what_diffusers_fused_one_does():
    model = CASES["ovis-image"].random_model()
    _, tensors = converted("ovis-image")

    def layer(name, values):
        module = f"double_blocks.0.txt_mlp.{name}"
        return values @ tensors[f"{module}.weight"].T + tensors[f"{module}.bias"]

    inputs = randn(3, WIDTH, dtype=torch.float32)
    found = layer(
        "down_proj", torch.nn.functional.silu(layer("gate_proj", inputs)) * layer("up_proj", inputs)
    )
    torch.testing.assert_close(found, model.transformer_blocks[0].ff_context(inputs), rtol=1e-4, atol=1e-4)


def test_oviss_own_names_for_the_text_input_are_repaired():
    _, tensors = converted("ovis-image")
    tensors = {name.replace("_norm.scale", "_norm.weight"): tensor for name, tensor in tensors.items()}
    save("own.safetensors", {f"semantic_{k}" if k.startswith("txt_") else k: v for k, v in tensors.items()})
    assert_same_tensors(for_comfyui("own.safetensors"), tensors)


@pytest.mark.parametrize(
    ("case", "ours", "comfyuis"),
    [
        ("chroma", "distilled_guidance_layer.norms.1.scale", "distilled_guidance_layer.norms.1.weight"),
        ("flux-2-klein", "single_blocks.0.norm.key_norm.scale", "single_blocks.0.norm.key_norm.weight"),
        ("hunyuan-video-i2v", "double_blocks.0.img_attn_qkv.weight", "double_blocks.0.img_attn.qkv.weight"),
        ("hunyuan-video-1.5-sr", "time_r_in.mlp.2.bias", "time_r_in.out_layer.bias"),
    ],
)
def test_a_merge_replaces_a_tensor_that_the_base_spells_otherwise(case, ours, comfyuis):
    _, tensors = converted(case)
    base = {comfyuis if name == ours else name: torch.zeros_like(value) for name, value in tensors.items()}
    save("base.safetensors", base)
    merged = for_comfyui("source", onto="base.safetensors")
    (name,) = {ours, comfyuis} & merged.keys()
    assert torch.equal(merged[name], tensors[ours])


def test_the_pixel_model_may_have_diffusers_names_in_its_blocks_only():
    weights, tensors = converted("z-image-omni")
    decoder = {"dec_net.cond_embed.weight": randn(48, 48), "__x0__": torch.empty(0)}
    mixed = {k.replace("all_x_embedder.2-1", "x_embedder"): v for k, v in weights.items() if "final" not in k}
    save("zeta.safetensors", mixed | decoder)
    expected = {name: tensor for name, tensor in tensors.items() if "final" not in name}
    found = for_comfyui("zeta.safetensors")
    assert found.pop("__x0__").shape == (0,)
    assert_same_tensors(found, expected | {"dec_net.cond_embed.weight": decoder["dec_net.cond_embed.weight"]})


def with_settings(**settings):
    config = json.loads(Path("source/config.json").read_text())
    # Some settings no longer fit the weights. Without a version that is only noted, and the next check runs.
    config.pop("_diffusers_version", None)
    write("source/config.json", config | settings)


def test_ming_images_setting_becomes_its_marker_in_gguf_too():
    _, plain = converted("z-image-omni")
    with_settings(multi_frame_output=True)
    assert for_comfyui("source").keys() - plain.keys() == {"__ming_image__"}
    hubconv.convert("source", "gguf:f16", loader="comfyui", output="ming.gguf")
    assert "__ming_image__" in [tensor.name for tensor in gguf.GGUFReader("ming.gguf").tensors]


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("flux-schnell", {"attention_head_dim": 128, "axes_dims_rope": [32, 48, 48]}),
        ("flux-2-klein", {"rope_theta": 10000}),
        ("longcat-image", {"attention_head_dim": 128, "joint_attention_dim": 4096}),
        (
            "chroma",
            {
                "attention_head_dim": 128,
                "num_attention_heads": 24,
                "axes_dims_rope": [16, 56, 56],
                "num_layers": 8,
            },
        ),
        ("hunyuan-image-refiner", {"qk_norm": "layer_norm"}),
        ("z-image-omni", {"t_scale": 1.0}),
        ("lumina-2", {"norm_eps": 1e-6}),
        ("hidream", {"num_activated_experts": 1}),
        ("auraflow", {"caption_projection_dim": 3072, "num_attention_heads": 24}),
        ("sd3-medium", {"attention_head_dim": 64, "num_layers": 18}),
    ],
)
def test_a_setting_that_comfyui_would_miss_is_refused(case, settings):
    CASES[case].build().save_pretrained("source")
    with_settings(**settings)
    refused(f"would compute something else.* {list(settings)[-1]} is ", to="comfy")


def test_a_tiny_model_converts_with_a_warning():
    image.auraflow().save_pretrained("source")
    (output,) = hubconv.convert("source", "comfy", output="out").outputs
    assert [note for note in output.notes if "attention_head_dim is 16 and not 256" in note]


def test_hidreams_experts_are_scaled_and_its_router_is_not():
    image.hidream().save_pretrained("source")
    tensors = for_comfyui("source", "fp8")
    assert "single_stream_blocks.0.block.ff_i.experts.3.w2.comfy_quant" in tensors
    assert tensors["single_stream_blocks.0.block.ff_i.gate.weight"].itemsize > 1


@pytest.mark.parametrize("lookalike", [d.BriaTransformer2DModel, d.BriaFiboTransformer2DModel])
def test_brias_models_are_taken_for_neither_longcat_nor_hidream(lookalike):
    with torch.device("meta"):
        model = lookalike(num_layers=1, num_single_layers=1)
    assert recognise(model.state_dict(), {"_class_name": lookalike.__name__}).guessed


def test_a_controlnet_under_fluxs_original_names_gets_no_scales_for_comfyui():
    _, tensors = converted("flux-schnell")
    blocks = {name: tensor for name, tensor in tensors.items() if not name.startswith(("single", "final"))}
    save("control.safetensors", blocks | {"pos_embed_input.weight": randn(WIDTH, 64)})
    refused("not known to detect", "control.safetensors", loader="comfyui")
