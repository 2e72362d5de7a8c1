"""Sources that were fused, wrapped or quantized by other tools, on their way to ComfyUI."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hubconv
from hubconv_core.formats.calibration_file import METADATA_KEY
from tests.support.comfy_kitchen_layers import header, marker_tensors, quantized
from tests.support.denoisers import all_cases
from tests.support.files import assert_same_tensors, ltx2, save, write

PREFIX = "model.diffusion_model."
LAYER = "transformer_blocks.0.attn1.to_q"


def for_comfyui(source, **options):
    (output,) = hubconv.convert(source, "comfy", output="out.safetensors", overwrite=True, **options).outputs
    return {name: each.clone() for name, each in load_file("out.safetensors").items()}, " ".join(output.notes)


@pytest.mark.parametrize("name", ["flux-schnell", "wan-i2v"])
def test_a_model_saved_with_fused_projections_gives_the_same_file(name):
    model = all_cases()[name].random_model()
    model.save_pretrained("plain")
    model.fuse_qkv_projections()
    model.save_pretrained("fused")
    expected, notes = for_comfyui("plain")
    assert "fused copies" not in notes
    for options in ({}, {"onto": "fused"}):
        tensors, notes = for_comfyui("fused", **options)
        assert_same_tensors(tensors, expected)
        assert "fused copies" in notes


@pytest.mark.parametrize(
    ("in_names", "in_header"), [("diffusion_model.", ""), ("module.", PREFIX), ("", "diffusion_model.")]
)
def test_markers_in_the_header_survive_a_trainers_prefix(in_names, in_header):
    denoiser = {name: each for name, each in ltx2(256, "").items() if not name.startswith("vae.")}
    stored, markers, _ = quantized(denoiser, "convrot", [f"{LAYER}.weight"])
    wrapped = {in_names + name: tensor for name, tensor in stored.items()}
    tensors, notes = for_comfyui(save("in.safetensors", wrapped, header({in_header + LAYER: markers[LAYER]})))
    expected = stored | marker_tensors(markers)
    assert_same_tensors(tensors, {PREFIX + name: tensor for name, tensor in expected.items()})
    assert "ignore the scales" not in notes


def test_scales_with_no_marker_are_copied_with_a_warning():
    stored, _, _ = quantized(ltx2(256, PREFIX), "fp8", [f"{PREFIX}{LAYER}.weight"])
    tensors, notes = for_comfyui(save("in.safetensors", stored))
    assert_same_tensors(tensors, stored)
    assert f"ignore the scales of {PREFIX}{LAYER}" in notes


def test_another_librarys_scales_are_applied_though_no_name_changes():
    model = all_cases()["qwen-image"].random_model()
    model.save_pretrained("source")
    weight = "transformer_blocks.0.attn.to_q.weight"
    stored, _, values = quantized(model.state_dict(), "fp8", [weight])
    save("source/diffusion_pytorch_model.safetensors", stored)
    config = json.loads(Path("source/config.json").read_text())
    write("source/config.json", config | {"quantization_config": {"quant_method": "modelopt"}})
    tensors, _ = for_comfyui("source")
    assert tensors.keys() == {PREFIX + name for name in values}
    torch.testing.assert_close(tensors[PREFIX + weight], values[weight].bfloat16())


def test_both_halves_of_a_layer_that_is_cut_get_its_input_scale():
    model = all_cases()["ovis-image"].random_model()
    model.save_pretrained("source")
    name = "transformer_blocks.0.ff.net.0.proj"
    weight = model.get_submodule(name).weight
    layer = {
        "shape": weight.shape,
        "input_peak": 896,
        "group": name,
        "sample": weight.flatten()[:32].tolist(),
    }
    record = {
        "source": "source",
        "format": "fp8",
        "algorithm": "max",
        "components": {"": {"layers": {name: layer}}},
    }
    calibration = save("calibration.safetensors", {}, {METADATA_KEY: json.dumps(record)})
    hubconv.convert("source", "fp8", loader="comfyui", calibration=calibration, output="out.safetensors")
    scales = {key: each.item() for key, each in load_file("out.safetensors").items() if "input_scale" in key}
    assert scales == {
        f"{PREFIX}double_blocks.0.img_mlp.{half}_proj.input_scale": 2 for half in ("up", "gate")
    }
