"""A Stable Diffusion pipeline as one checkpoint, judged by diffusers' single-file converters."""

import json
from pathlib import Path

import diffusers as d
import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import load_file

import hubconv
from hubconv_core.models.unet_names import unet_renames
from tests.support.files import assert_same_tensors, load_all, randn, refused, save, write
from tests.support.stable_diffusion import KINDS, models, save_pipeline, turned_back, weights

UNET = "model.diffusion_model."


def checkpoint(source="sd", to="comfy", **options):
    (output,) = hubconv.convert(source, to, loader="comfyui", output="out", overwrite=True, **options).outputs
    assert hubconv.verify("out", source).problems == []
    return output


def change_config(path, **settings):
    write(path, json.loads(Path(path).read_text()) | settings)


@pytest.mark.parametrize("kind", KINDS)
def test_diffusers_reads_every_model_back_from_the_checkpoint(kind):
    output = checkpoint(save_pipeline("sd", kind))
    assert [file.path for file in output.files if file.part] == ["sd_comfy.safetensors"]
    assert output.source_bytes == sum(file.stat().st_size for file in Path("sd").rglob("*.safetensors"))
    assert "ComfyUI/models/checkpoints" in Path("out/README.md").read_text()
    for folder, tensors in turned_back(load_all("out"), kind).items():
        assert_same_tensors(tensors, weights(models(kind)[folder]))


def test_a_vae_that_was_saved_with_fused_projections_gives_the_same_checkpoint():
    checkpoint(save_pipeline("sd"))
    expected = load_all("out")
    vae = d.AutoencoderKL.from_pretrained("sd/vae")
    vae.fuse_qkv_projections()
    vae.save_pretrained("fused")
    Path("fused/diffusion_pytorch_model.safetensors").replace("sd/vae/diffusion_pytorch_model.safetensors")
    assert any("fused copies" in note for note in checkpoint().notes)
    assert_same_tensors(load_all("out"), expected)


def test_a_scaled_checkpoint_quantizes_only_the_unet_and_a_cast_takes_all():
    checkpoint(save_pipeline("sd"), "fp8")
    narrow = [name for name, tensor in load_all("out").items() if tensor.dtype == torch.float8_e4m3fn]
    assert narrow
    assert all(name.startswith(UNET) and ".transformer_blocks." in name for name in narrow)
    checkpoint(to="fp16")
    cast = load_file("out/sd_fp16.safetensors")
    assert {tensor.dtype for tensor in cast.values()} == {torch.float16}
    assert cast["first_stage_model.decoder.mid.attn_1.q.weight"].shape == (8, 8, 1, 1)


def test_the_scheduler_becomes_markers_in_the_checkpoint_the_unet_alone_and_gguf():
    scheduler = d.EulerDiscreteScheduler(prediction_type="v_prediction", rescale_betas_zero_snr=True)
    checkpoint(save_pipeline("sd", scheduler=scheduler))
    assert {"v_pred", "ztsnr"} < load_all("out").keys()
    checkpoint(component="unet")
    alone = load_file("out/sd_unet_comfy.safetensors")
    assert {name for name in alone if not name.startswith(UNET)} == {"v_pred", "ztsnr"}
    checkpoint(to="gguf:q8_0")
    names = {tensor.name for tensor in GGUFReader(next(Path("out").glob("*.gguf"))).tensors}
    assert names == {name.removeprefix(UNET) for name in alone}


def test_a_checkpoints_gguf_for_diffusers_has_diffusers_names():
    checkpoint(save_pipeline("sd"))
    hubconv.convert("out", "gguf:f32", loader="diffusers", output="back.gguf")
    written = {tensor.name: torch.tensor(tensor.data) for tensor in GGUFReader("back.gguf").tensors}
    assert_same_tensors(written, weights(models("sdxl")["unet"]))


def test_edm_schedulers_become_their_markers():
    save_pipeline("sd", scheduler=d.EDMEulerScheduler(prediction_type="v_prediction", sigma_max=120.0))
    checkpoint()
    assert load_all("out")["edm_vpred.sigma_max"].item() == 120
    change_config("sd/scheduler/scheduler_config.json", prediction_type="epsilon")
    change_config("sd/vae/config.json", latents_mean=[1, 2, 3, 4], latents_std=[5, 6, 7, 8])
    checkpoint()
    tensors = load_all("out")
    assert (tensors["edm_mean"].tolist(), tensors["edm_std"].tolist()) == ([1, 2, 3, 4], [5, 6, 7, 8])
    assert "v_pred" not in tensors


def test_what_a_checkpoint_cannot_say_is_noted_or_refused():
    save_pipeline(
        "source",
        "sd1",
        scheduler=d.PNDMScheduler(prediction_type="v_prediction", steps_offset=1, skip_prk_steps=True),
    )
    change_config("source/vae/config.json", scaling_factor=0.3)
    notes = " ".join(checkpoint("source").notes)
    assert "ModelSamplingDiscrete" in notes
    assert "scaling_factor 0.3" in notes
    vae = "source/vae/diffusion_pytorch_model.safetensors"
    save(vae, load_file(vae) | {"decoder.layers.0.weight": randn(4)})
    refused("VAE has no place for decoder.layers.0.weight.*--component unet", to="comfy", output="other")
    change_config("source/unet/config.json", flip_sin_to_cos=False)
    refused("flip_sin_to_cos is false", to="comfy", output="other")


def test_the_older_names_of_a_vaes_attention_give_the_same_checkpoint():
    checkpoint(save_pipeline("sd", "sd1"))
    expected = {name: tensor.clone() for name, tensor in load_all("out").items()}
    path = "sd/vae/diffusion_pytorch_model.safetensors"
    older = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        older = {name.replace(new, old): tensor for name, tensor in older.items()}
    save(path, older)
    checkpoint()
    assert_same_tensors(load_all("out"), expected)


def test_verify_notices_a_text_encoder_or_scheduler_that_is_not_the_sources():
    checkpoint(save_pipeline("sd"))
    change_config("sd/scheduler/scheduler_config.json", prediction_type="v_prediction")
    models("sdxl", 1)["text_encoder_2"].save_pretrained("sd/text_encoder_2")
    problems = " ".join(hubconv.verify("out", "sd").problems)
    assert "missing from the output" in problems
    assert "conditioner.embedders.1.model.text_projection" in problems


@pytest.mark.parametrize("kind", KINDS)
def test_a_unets_table_is_the_same_from_either_naming(kind):
    table = unet_renames(models(kind)["unet"].state_dict())
    assert unet_renames([f"{name}.weight" for name in table]) == table


def test_block_numbers_do_not_decide_the_size_of_the_table():
    names = ["down_blocks.99.resnets.99.conv1.weight", f"up_blocks.{10**30}.resnets.0.conv1.weight"]
    assert len(unet_renames(names)) == 10
