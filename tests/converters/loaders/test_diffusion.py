"""Denoisers, judged by diffusers, comfy-kitchen and a strict `load_state_dict`."""

import json
from functools import partial
from pathlib import Path

import comfy_kitchen
import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import hubconv
from hubconv_core.models.family import NOT_UNDERSTOOD, built_in
from tests.support import files
from tests.support.diffusers_models import (
    BUILDERS,
    build,
    flux_pipeline,
    joyai_transformer,
    output_of,
    picture_from,
)
from tests.support.files import (
    contents,
    fp8_share_of_linears,
    load_all,
    relative_error,
    same_bytes,
    save,
)


@pytest.mark.parametrize("family", BUILDERS)
def test_diffusers_runs_each_family(family):
    model, inputs = build(family)
    model.save_pretrained("source")
    (output,) = hubconv.convert("source", "fp8", output="out").outputs
    assert (output.loader, output.family) == ("diffusers", built_in()[family].title)
    assert NOT_UNDERSTOOD not in [group.label for group in output.kept]
    tensors = load_all("out")
    assert fp8_share_of_linears(model, tensors) > 0.6
    for name in [name for name, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn]:
        assert isinstance(model.get_submodule(name.removesuffix(".weight")), nn.Linear)
    loaded = type(model).from_pretrained("out", dtype=torch.float32)
    assert 0 < relative_error(output_of(loaded, inputs), output_of(model, inputs)) < 0.05


@pytest.mark.parametrize("target", ["fp8", "fp8-e5m2", "fp8-plain"])
def test_a_converted_flux_pipeline_draws_the_same_picture(target):
    pipeline, absent = flux_pipeline()
    pipeline.save_pretrained("source")
    hubconv.convert("source", target, output="out", max_shard_size="100kB")
    assert fp8_share_of_linears(pipeline.transformer, load_all("out/transformer")) > 0.6
    assert contents("out/vae") == contents("source/vae")
    loaded = DiffusionPipeline.from_pretrained("out", **absent)
    assert 0 < relative_error(picture_from(loaded), picture_from(pipeline)) < 0.05
    assert hubconv.verify("out", "source").ok


def test_the_cards_snippet_keeps_fp8_in_memory(monkeypatch):
    pipeline, absent = flux_pipeline()
    pipeline.save_pretrained("source")
    hubconv.convert("source", "fp8", output="out")
    monkeypatch.chdir("out")
    # The tiny pipeline has no text encoders, and diffusers wants to be told so.
    monkeypatch.setattr(
        DiffusionPipeline, "from_pretrained", partial(DiffusionPipeline.from_pretrained, **absent)
    )
    exec(files.snippets(Path("README.md").read_text())[0], scope := {})
    assert scope["pipe"].transformer.transformer_blocks[0].attn.to_q.weight.dtype == torch.float8_e4m3fn
    assert relative_error(picture_from(scope["pipe"]), picture_from(pipeline)) < 0.05


@pytest.mark.parametrize(("target", "largest"), [("fp8", 448), ("fp8-e5m2", 57344)])
@pytest.mark.parametrize("prefix", ["model.diffusion_model.", "model.", ""])
def test_comfy_kitchen_decodes_the_comfyui_form(target, largest, prefix):
    source = files.ltx2(prefix=prefix)
    save("ltx.safetensors", source, {"config": '{"transformer": {}}', "format": "other"})
    (output,) = hubconv.convert("ltx.safetensors", target, output="out").outputs
    path = output.path / output.files[0].path
    assert (output.loader, path.name) == ("comfyui", f"ltx_{target.replace('-', '_')}.safetensors")
    assert safe_open(path, "pt").metadata() == {"config": '{"transformer": {}}', "format": "pt"}
    tensors = load_file(path)
    layers = [name.removesuffix("comfy_quant") for name in tensors if name.endswith(".comfy_quant")]
    assert sum(tensors[f"{layer}weight"].numel() for layer in layers) > 0.9 * sum(
        map(torch.numel, source.values())
    )
    for layer in layers:
        original = source.pop(f"{layer}weight").float()
        codes, scale, marker = (
            tensors.pop(layer + name) for name in ("weight", "weight_scale", "comfy_quant")
        )
        assert f"torch.{json.loads(bytes(marker))['format']}" == str(codes.dtype)
        assert same_bytes(scale, original.abs().max() / largest)
        assert same_bytes(codes, (original / scale).clamp(-largest, largest).to(codes.dtype))
        decoded = comfy_kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32)
        assert relative_error(decoded, original) < (0.03 if target == "fp8" else 0.06)
    assert tensors.keys() == source.keys()
    assert all(same_bytes(tensors[name], source[name]) for name in source)


def test_comfyui_is_given_no_names_that_it_would_remap_without_their_scales():
    build("sdxl")[0].save_pretrained("source")
    for family in (None, "sdxl"):
        hubconv.convert("source", "fp8", loader="comfyui", family=family, output=f"for-{family}")
        scaled = [name for name in load_all(f"for-{family}") if name.endswith("weight_scale")]
        assert "model.diffusion_model.middle_block.1.transformer_blocks.0.attn1.to_q.weight_scale" in scaled


def test_a_joyai_layout_loads_strictly_under_the_name_that_its_loader_wants():
    model = joyai_transformer().bfloat16()
    loaded = joyai_transformer().bfloat16()
    save("source/transformer/transformer.safetensors", model.state_dict())
    save("source/vae/Wan2.1_VAE.safetensors", {"conv.weight": files.randn(8, 8, 3, 3)})
    files.llama_folder("source/JoyAI-Image-Und")
    (output,) = hubconv.convert("source", "fp8", output="out").outputs
    assert (output.loader, output.family) == ("native", "JoyAI-Image")
    assert list(contents("out/transformer")) == ["transformer_fp8.safetensors"]
    tensors = load_all("out/transformer")
    loaded.load_state_dict(tensors, strict=True)
    assert fp8_share_of_linears(model, tensors) > 0.85
    x = files.randn(4, 64) * 20
    assert 0 < relative_error(loaded.double_blocks[1].img_mlp(x), model.double_blocks[1].img_mlp(x)) < 0.08
    assert contents("out/vae") == contents("source/vae")
    assert Path("out/JoyAI-Image-Und/tokenizer.json").exists()
    assert hubconv.verify("out", "source").ok
