"""What ComfyUI must be told about Qwen-Image, Wan, LTX, Cosmos and their like, and what it cannot be told."""

import json

import diffusers as d
import gguf
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_animate_2_transformer_to_diffusers
from safetensors import safe_open
from safetensors.torch import load_file

import hubconv
from tests.support.comfyui_layouts import layout, pattern_of
from tests.support.denoisers import video
from tests.support.files import assert_same_tensors, randn, refused, save, write

PREFIX = "model.diffusion_model."
OUTPUT = "out.safetensors"


def converted(source="source", to="comfy", **options):
    """Gives the result, and the tensors under ComfyUI's prefix by their bare names."""
    (output,) = hubconv.convert(source, to, loader="comfyui", output=OUTPUT, **options).outputs
    tensors = load_file(OUTPUT)
    inside = [name for name in tensors if name.startswith(PREFIX)] or tensors
    return output, {name.removeprefix(PREFIX): tensors[name] for name in inside}


def gguf_tensors(source="source", to="gguf:q8_0"):
    hubconv.convert(source, to, loader="comfyui", output="out.gguf")
    return {tensor.name: tensor for tensor in gguf.GGUFReader("out.gguf").tensors}


def transformer_metadata():
    with safe_open(OUTPUT, "pt") as file:
        return json.loads(file.metadata()["config"])["transformer"]


def patterns(names):
    return set(map(pattern_of, names))


@pytest.mark.parametrize("zero_cond_t", [True, False])
@pytest.mark.parametrize("to", ["comfy", "fp8", "bf16", "gguf:q8_0"])
def test_only_qwen_image_edit_2511_gets_its_marker(to, zero_cond_t):
    video.qwen_image(zero_cond_t=zero_cond_t).save_pretrained("source")
    names = gguf_tensors() if to.startswith("gguf") else converted(to=to)[1]
    assert ("__index_timestep_zero__" in names) == zero_cond_t


def test_qwen_image_layered_keeps_the_embedding_by_which_it_is_detected():
    model = video.qwen_image(use_additional_t_cond=True, use_layer3d_rope=True)
    model.save_pretrained("source")
    name = "time_text_embed.addition_t_embedding.weight"
    assert torch.equal(converted(to="fp8")[1][name], model.state_dict()[name])


def test_a_qwen_image_controlnet_is_no_denoiser_for_comfyui():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (8, 4, 4)}
    d.QwenImageControlNetModel(num_layers=1, joint_attention_dim=16, **sizes).save_pretrained("source")
    refused("not known to detect.*--for diffusers", loader="comfyui")


def test_krea_2s_gates_are_quantized():
    video.krea_2().save_pretrained("source")
    hubconv.convert("source", "comfy", output="single.safetensors")
    _, tensors = converted("single.safetensors", "fp8")
    assert tensors["blocks.0.mlp.gate.weight"].dtype == torch.float8_e4m3fn
    assert tensors["blocks.0.attn.gate.weight"].dtype == torch.float8_e4m3fn


def test_wans_unused_norm_of_added_queries_is_left_out():
    model = video.wan(in_channels=36, image_dim=16, added_kv_proj_dim=32)
    model.save_config("source")
    unused = {"blocks.0.attn2.norm_added_q.weight": randn(16)}
    save("source/diffusion_pytorch_model.safetensors", model.state_dict() | unused)
    assert patterns(converted()[1]) == layout("wan--i2v").patterns


def test_wan_animate_gets_the_blur_that_diffusers_computes():
    model = video.wan_animate()
    model.save_pretrained("source")
    kernels = [tensor for name, tensor in converted()[1].items() if name.endswith(".kernel")]
    assert len(kernels) == 14
    assert all(torch.equal(each, model.motion_encoder.res_blocks[0].conv2.blur_kernel) for each in kernels)


def test_wan_animates_motion_encoder_is_in_a_type_that_comfyui_need_not_decode():
    video.wan_animate(motion_style_dim=64).bfloat16().save_pretrained("source")
    matrix = gguf_tensors(to="gguf:bf16")["motion_encoder.enc.fc.0.weight"]
    assert matrix.tensor_type == gguf.GGMLQuantizationType.F32


def test_wan_animate_2_has_wans_names_and_says_what_it_is():
    model = video.wan_animate_2()
    model.save_pretrained("source")
    _, tensors = converted()
    assert transformer_metadata() == {"model_type": "animate2"}
    assert patterns(tensors) == layout("wan--i2v").patterns
    assert_same_tensors(convert_wan_animate_2_transformer_to_diffusers(tensors), model.state_dict())
    assert converted(to="fp8", overwrite=True)[0].family == "Wan Animate 2"


@pytest.mark.parametrize(
    ("downsample_type", "is_causal"),
    [(["conv"] * 4, False), (["spatial", "temporal", "spatiotemporal", "spatiotemporal"], True)],
)
def test_ltx_video_numbers_its_frames_as_its_version_does(downsample_type, is_causal):
    video.save_components("source", transformer=video.ltx_video())
    write("source/vae/config.json", {"downsample_type": downsample_type})
    converted()
    assert transformer_metadata().get("causal_temporal_positioning", False) == is_causal


def test_ltx_2_3_takes_in_its_connectors_and_states_its_settings():
    connectors = video.ltx_2_connectors(**video.LTX_2_3_CONNECTORS)
    video.save_components("source", transformer=video.ltx_2(**video.LTX_2_3), connectors=connectors)
    _, tensors = converted()
    assert patterns(tensors) == layout("ltx-2--2.3").patterns
    assert torch.equal(
        tensors["audio_embeddings_connector.learnable_registers"],
        connectors.audio_connector.learnable_registers,
    )
    projection = load_file(OUTPUT)["text_embedding_projection.video_aggregate_embed.weight"]
    assert torch.equal(projection, connectors.video_text_proj_in.weight)

    # These are the values in the metadata of Lightricks' own file.
    published = {
        "apply_gated_attention": True,
        "connector_apply_gated_attention": True,
        "cross_attention_adaln": True,
        "caption_proj_before_connector": True,
        "caption_projection_first_linear": False,
        "causal_temporal_positioning": True,
        "use_middle_indices_grid": True,
        "rope_type": "split",
        "frequencies_precision": "float64",
        "positional_embedding_max_pos": [20, 2048, 2048],
        "audio_positional_embedding_max_pos": [20],
        "av_ca_timestep_scale_multiplier": 1000,
    }
    stated = transformer_metadata()
    assert {key: stated[key] for key in published} == published


def test_ltx_2_without_its_connectors_gets_a_note_and_2_3_is_refused():
    video.ltx_2().save_pretrained("first")
    assert any("connectors" in note for note in converted("first")[0].notes)
    video.ltx_2(**video.LTX_2_3).save_pretrained("source")
    refused("connectors", loader="comfyui")


@pytest.mark.parametrize("index_name", ["model_index.json", "modular_model_index.json"])
def test_anima_takes_in_its_text_conditioner(index_name):
    conditioner = video.anima_conditioner()
    video.save_components("source", index_name, transformer=video.cosmos_2(), text_conditioner=conditioner)
    _, tensors = converted()
    assert patterns(tensors) == layout("anima").patterns
    assert torch.equal(tensors["llm_adapter.embed.weight"], conditioner.embed.weight)


def test_anima_under_net_is_found_and_keeps_its_names():
    video.save_components("source", transformer=video.cosmos_2(), text_conditioner=video.anima_conditioner())
    _, tensors = converted()
    save("anima.safetensors", {f"net.{name}": tensor for name, tensor in tensors.items()})
    output, again = converted("anima.safetensors", overwrite=True)
    assert output.family == "Anima"
    assert_same_tensors(again, tensors)


def test_ideogram_4_has_q_k_and_v_in_that_order():
    model = video.ideogram_4()
    model.save_pretrained("source")
    attention = model.layers[1].attention
    expected = torch.cat([attention.to_q.weight, attention.to_k.weight, attention.to_v.weight])
    assert torch.equal(converted()[1]["layers.1.attention.qkv.weight"], expected)


@pytest.mark.parametrize(
    ("build", "settings", "cause"),
    [
        (video.qwen_image, {"use_layer3d_rope": True}, "use_additional_t_cond is false"),
        (video.wan_vace, {"vace_layers": [0, 1]}, "vace_layers"),
        (video.wan, {"eps": 1e-5}, "eps"),
        (video.ltx_video, {"activation_fn": "gelu"}, "activation_fn"),
        (video.ltx_2, {"rope_theta": 500.0}, "rope_theta"),
        (video.ltx_2, {"gated_attn": True}, "audio_gated_attn is false"),
        (video.cosmos_2, {"use_crossattn_projection": True}, "use_crossattn_projection"),
        (video.krea_2, {"rope_theta": 10000.0}, "rope_theta"),
        (video.ideogram_4, {"norm_eps": 1e-3}, "norm_eps"),
        (video.ernie_image, {"rope_theta": 10000}, "rope_theta"),
        (video.kandinsky_5, {"patch_size": (1, 1, 1)}, "patch_size"),
        (video.joyai_image, {"rope_type": "mrope"}, "rope_type"),
    ],
)
def test_a_setting_that_comfyui_cannot_be_told_is_refused(build, settings, cause):
    build(**settings).save_pretrained("source")
    refused(f"would compute something else.*{cause}", loader="comfyui")
