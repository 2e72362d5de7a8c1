"""Models whose published files need more than a signature and a list of layers."""

import json

import diffusers
import gguf
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_qwen_image21_transformer_checkpoint_to_diffusers

import hubconv
from hubconv_core.models.recognition import recognise
from tests.support.comfyui_layouts import layout
from tests.support.denoisers.minimax_h3_and_others import qwen_image_21
from tests.support.files import assert_same_tensors, load_all, randn, refused, save, write

PREFIX = "model.diffusion_model."


def _tiny(name, prefix=""):
    """Gives a recorded layout with only the first of its `layers`, and no side longer than 64."""
    shapes = layout(name).shapes
    return {
        prefix + each: randn(*(min(size, 64) for size in shape))
        for each, shape in shapes.items()
        if ".layers." not in each or ".layers.0." in each
    }


def _gguf_tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def test_stable_audios_gguf_holds_the_conditioner_that_comfyui_needs():
    seconds = "conditioner.conditioners.seconds_total.embedder.embedding.1.weight"
    denoiser = _tiny("stable-audio")
    tensors = {f"model.model.{name}": tensor for name, tensor in denoiser.items()}
    save("audio.safetensors", tensors | {seconds: randn(64, 64), "pretransform.model.bias": randn(4)})

    hubconv.convert("audio.safetensors", "gguf:q8_0", output="audio.gguf")
    written = _gguf_tensors("audio.gguf")
    assert written.keys() == {*denoiser, seconds}
    assert written[seconds].tensor_type.name == "F16"

    hubconv.convert("audio.safetensors", "comfy", output="out")
    assert load_all("out").keys() == {
        *(PREFIX + name for name in denoiser),
        seconds,
        "pretransform.model.bias",
    }


def test_hidream_o1_is_a_denoiser_though_its_config_is_a_language_models():
    save("source/model.safetensors", _tiny("hidream-o1", "model."))
    write("source/config.json", json.dumps({"model_type": "qwen3_vl"}))
    hubconv.convert("source", "comfy", output="out")
    assert_same_tensors(load_all("out"), _tiny("hidream-o1", PREFIX))


def test_sam3_gets_no_prefix():
    tensors = _tiny("sam3")
    save("sam3.safetensors", tensors)
    hubconv.convert("sam3.safetensors", "comfy", output="out")
    assert load_all("out").keys() == tensors.keys()


def test_qwen_image_21s_fused_mlp_is_cut_as_diffusers_cuts_it():
    tensors = qwen_image_21().state_dict()
    for block in range(2):
        mlp = f"transformer_blocks.{block}.img_mlp"
        del tensors[f"{mlp}.gate_layer.weight"], tensors[f"{mlp}.proj.weight"]
        tensors[f"{mlp}.gate_up.weight"] = randn(512, 128, dtype=torch.float32, seed=block)
    save("fused.safetensors", tensors)

    hubconv.convert("fused.safetensors", "gguf:f32", loader="diffusers", output="cut.gguf")
    written = {name: torch.tensor(tensor.data) for name, tensor in _gguf_tensors("cut.gguf").items()}
    assert_same_tensors(written, convert_qwen_image21_transformer_checkpoint_to_diffusers(dict(tensors)))


def test_stable_cascade_in_diffusers_names_is_not_taken_for_comfyuis():
    sizes = {"block_out_channels": (16, 16), "conditioning_dim": 16, "num_attention_heads": (1, 1)}
    depths = {"down_num_layers_per_block": (1, 1), "up_num_layers_per_block": (1, 1)}
    with torch.device("meta"):
        names = set(diffusers.StableCascadeUNet(clip_text_in_channels=8, **sizes, **depths).state_dict())
    assert {"clf.1.weight", "clip_txt_mapper.weight"} < names
    assert not recognise(names, {}).has_comfyui_names


def _cogvideox_2b():
    return diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=1, num_layers=1, sample_width=4, sample_height=4, text_embed_dim=8
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (_cogvideox_2b, "use_rotary_positional_embeddings is false"),
        (lambda: qwen_image_21(causal_condition=False), "causal_condition is false"),
    ],
)
def test_a_diffusers_model_that_comfyui_would_run_wrongly_is_refused(build, message):
    build().save_pretrained("source")
    refused(message, loader="comfyui")
