"""One component out of an all-in-one checkpoint."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import hubconv
from tests.support.files import assert_same_tensors, load_all, ltx2, randn, refused, save
from tests.support.stable_diffusion import models, save_pipeline, weights

UNET = "model.diffusion_model."
T5 = "text_encoders.t5xxl.transformer."


def all_in_one(kind="sdxl", **further):
    hubconv.convert(save_pipeline("sd", kind), "comfy", output="plain.safetensors")
    return save("aio.safetensors", load_file("plain.safetensors") | further)


def taken(source, component, to="safetensors", **options):
    folder = f"{component}-{to}".replace(":", "-")
    hubconv.convert(source, to, component=component, output=folder, **options)
    assert hubconv.verify(folder, source).problems == []
    return load_all(folder)


def under(prefix, tensors):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("sd1", {"clip_l": "text_encoder"}),
        ("sd2", {"text_encoder": "text_encoder"}),
        ("sdxl", {"text_encoder": "text_encoder", "CLIP-G": "text_encoder_2"}),
        ("refiner", {"clip_g": "text_encoder_2"}),
    ],
)
def test_a_text_encoder_has_transformers_names(kind, names):
    source = all_in_one(kind)
    for name, folder in names.items():
        tensors = taken(source, name)
        assert "text_model.encoder.layers.0.mlp.fc1.weight" in tensors
        found = {name.removeprefix("text_model."): tensor for name, tensor in tensors.items()}
        assert_same_tensors(found, weights(models(kind)[folder]))


def test_the_vae_and_the_unet_each_go_to_their_own_node():
    source = all_in_one(**{"v_pred": torch.tensor([]), "cc_projection.weight": randn(4, 4)})
    whole = load_file(source)
    for to in ("safetensors", "comfy"):
        assert_same_tensors(taken(source, "vae", to), under("first_stage_model.", whole))
    card = Path("vae-comfy/README.md").read_text()
    assert "aio_vae_comfy.safetensors ComfyUI/models/vae" in card
    assert "Load VAE" in card
    assert "--component vae" in card
    unet = taken(source, "unet")
    assert under(UNET, unet).keys() == {*under(UNET, whole), "v_pred"}
    assert {name for name in unet if not name.startswith(UNET)} == {"v_pred", "cc_projection.weight"}
    assert "models/diffusion_models" in Path("unet-safetensors/README.md").read_text()
    for to in ("fp8", "gguf"):
        refused("VAE only as plain safetensors", source, to, component="vae", loader="comfyui")


def test_verify_tells_one_component_from_another_files():
    source = all_in_one()
    taken(source, "vae", "fp16")
    name = "first_stage_model.decoder.conv_in.weight"
    other = save("other/aio.safetensors", load_file(source) | {name: load_file(source)[name] * 2})
    (problem,) = hubconv.verify("vae-fp16", other).problems
    assert "decoder.conv_in.weight" in problem


def test_an_unknown_component_lists_those_that_there_are():
    source = save("ltx.safetensors", ltx2() | {"audio_vae.w": randn(4), f"{T5}shared.weight": randn(4, 4)})
    (part,) = hubconv.inspect(source).parts
    assert list(part.components) == ["denoiser", "vae", "t5xxl", "audio_vae"]
    assert (part.components["t5xxl"], part.components["audio_vae"]) == (32, 8)
    refused("no component clip_l.*denoiser, vae, t5xxl, audio_vae", source, component="clip_l")
    refused("no component \\.\\./vae", source, component="../vae")


def test_ltxs_vaes_keep_the_config_and_the_prefixes_that_comfyui_reads():
    audio = {"audio_vae.encoder.w": randn(4), "vocoder.resblocks.0.w": randn(4, seed=1)}
    config = json.dumps({"vae": {"timestep_conditioning": False}})
    source = save("ltx.safetensors", ltx2() | audio, {"config": config, "modelspec.architecture": "ltx"})
    assert_same_tensors(taken(source, "audio_vae"), audio)
    assert taken(source, "vae").keys() == {"conv.weight", "attn.to_q.weight"}
    metadata = safe_open("vae-safetensors/ltx_vae.safetensors", "pt").metadata()
    assert metadata["config"] == config
    assert "modelspec.architecture" not in metadata


def test_a_quantized_text_encoder_takes_its_scales_markers_and_tokenizer_along():
    layer = "encoder.block.0.layer.0.SelfAttention.q"
    codes = randn(16, 16).to(torch.float8_e4m3fn)
    tokenizer = torch.arange(9, dtype=torch.uint8)
    tensors = {f"{T5}{layer}.weight": codes, f"{T5}{layer}.weight_scale": torch.tensor(3.0)}
    listing = json.dumps({"layers": {T5 + layer: {"format": "float8_e4m3fn"}}})
    tensors |= {"text_encoders.spiece_model": tokenizer, **ltx2()}
    source = save("aio.safetensors", tensors, {"_quantization_metadata": listing})
    wide = taken(source, "t5xxl", "fp32")
    assert torch.equal(wide[f"{layer}.weight"], codes.float() * 3)
    assert torch.equal(wide["spiece_model"], tokenizer)
    taken(source, "vae")
    assert "_quantization_metadata" not in safe_open("vae-safetensors/aio_vae.safetensors", "pt").metadata()


def test_only_the_components_bytes_come_from_the_hub(hub):
    large = {f"{UNET}transformer_blocks.2.ff.net.2.weight": torch.zeros(4096, 2048, dtype=torch.bfloat16)}
    save("repo/first.safetensors", ltx2() | large)
    hub.add("lab/one", Path("repo"))
    save("repo/second.safetensors", ltx2(seed=1))
    hub.add("lab/two", Path("repo"))
    for number, (source, options) in enumerate(
        [("lab/one", {}), ("hf://lab/two/first.safetensors", {}), ("lab/two", {"file": "first.safetensors"})]
    ):
        result = hubconv.convert(source, "bf16", component="vae", output=f"out{number}", **options)
        assert result.fetch_bytes < 100_000
        assert_same_tensors(load_all(f"out{number}"), under("vae.", ltx2()))
        verification = hubconv.verify(f"out{number}")
        assert verification.ok
        assert verification.compared
    refused("--file first.safetensors", "lab/two", "bf16", component="vae")
