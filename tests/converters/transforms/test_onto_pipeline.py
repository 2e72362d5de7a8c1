"""A ComfyUI denoiser back in a diffusers folder, judged by diffusers' `from_pretrained`."""

import json
import shutil
from pathlib import Path

import diffusers as d
import pytest
import torch
from safetensors.torch import load_file

import hubconv
from tests.support import stable_diffusion as sd
from tests.support.denoisers import all_cases
from tests.support.diffusers_models import build
from tests.support.files import (
    assert_same_tensors,
    load_all,
    ltx2,
    randn,
    refused,
    relative_error,
    save,
    write,
)
from tests.support.loras import pair

pytestmark = pytest.mark.usefixtures("_library_in_this_process")

PREFIX = "model.diffusion_model."
CASES = all_cases()


def back(source="ft.safetensors", onto="base", to="safetensors", **options):
    result = hubconv.convert(
        source, to, onto=onto, loader="diffusers", output="out", overwrite=True, **options
    )
    assert hubconv.verify("out", source, onto=onto).problems == []
    return " ".join(result.outputs[0].notes)


def fine_tune_of(family, to="comfy", **settings):
    """Saves a base, and a ComfyUI file of the same model with other weights, which it gives."""
    base, _ = build(family)
    base.save_pretrained("base")
    tuned = type(base).from_config({**base.config, "_use_default_values": [], **settings})
    for parameter in tuned.parameters():
        torch.nn.init.normal_(parameter)
    tuned.save_pretrained("tuned")
    hubconv.convert("tuned", to, loader="comfyui", output="ft.gguf" if "gguf" in to else "ft.safetensors")
    return tuned


@pytest.mark.parametrize("name", CASES)
def test_every_family_comes_back_as_it_was(name):
    case = CASES[name]
    model = case.random_model()
    case.save(model, "tuned") if case.save else model.save_pretrained("tuned")
    hubconv.convert("tuned", "comfy", output="ft.safetensors")
    shutil.copytree("tuned", "base")
    files = [path.relative_to("base") for path in Path("base").rglob("*.safetensors")]
    for path in files:
        zeros = {name: torch.zeros_like(tensor) for name, tensor in load_file("base" / path).items()}
        save("base" / path, zeros)
    hubconv.convert("ft.safetensors", "safetensors", onto="base", loader="diffusers", output="out")
    if Path("tuned/connectors").exists():
        assert_same_tensors(load_all("out/connectors"), load_all("tuned/connectors"))
    found = {name: tensor for path in files for name, tensor in load_file("out" / path).items()}
    assert_same_tensors(
        {name: found[name] for name, _ in model.named_parameters()}, dict(model.named_parameters())
    )


@pytest.mark.parametrize(("to", "error"), [("comfy", 0.004), ("fp8", 0.03), ("gguf:q8_0", 0.008)])
def test_diffusers_loads_the_fine_tune_from_any_form(to, error):
    tuned = fine_tune_of("flux", to)
    back("ft.gguf" if "gguf" in to else "ft.safetensors", to="bf16")
    loaded, info = d.FluxTransformer2DModel.from_pretrained("out", output_loading_info=True)
    assert not info["missing_keys"] + info["unexpected_keys"]
    found, expected = (torch.cat([p.flatten() for p in model.parameters()]) for model in (loaded, tuned))
    assert relative_error(found, expected) < error


def test_the_base_fills_what_the_file_lacks():
    tuned = fine_tune_of("flux").state_dict()
    fused = f"{PREFIX}double_blocks.0.img_attn.qkv.weight"
    save("part.safetensors", {fused: load_file("ft.safetensors")[fused]})
    assert "3 tensors come from part.safetensors" in back("part.safetensors")
    names = [f"transformer_blocks.0.attn.to_{letter}.weight" for letter in "qkv"]
    assert_same_tensors(load_all("out"), load_all("base") | {name: tuned[name] for name in names})


def test_a_misfit_or_a_missing_base_is_refused():
    fine_tune_of("flux")
    tensors = load_file("ft.safetensors")
    options = {"to": "bf16", "loader": "diffusers"}
    refused("pipeline or component that it was made from with --onto", "ft.safetensors", **options)
    wider = save("wider.safetensors", tensors | {f"{PREFIX}img_in.weight": randn(8, 8)})
    refused(r"x_embedder.weight is \[8, 8\]", wider, onto="base", **options)
    deeper = save("deeper.safetensors", tensors | {f"{PREFIX}double_blocks.9.img_mlp.0.bias": randn(8)})
    refused("no place for transformer_blocks.9.ff.net.0.proj.bias", deeper, onto="base", **options)
    build("wan")[0].save_pretrained("wan")
    refused("no place for .*Check that --onto", "ft.safetensors", onto="wan", **options)


@pytest.mark.parametrize("kind", ["sd1", "sd2", "sdxl"])
def test_a_checkpoint_brings_its_own_vae_text_encoders_and_prediction(kind):
    scheduler = d.EulerDiscreteScheduler(prediction_type="v_prediction", rescale_betas_zero_snr=True)
    hubconv.convert(sd.save_pipeline("tuned", kind, 1, scheduler), "comfy", output="ft.safetensors")
    back(onto=sd.save_pipeline("base", kind))
    index = json.loads(Path("out/model_index.json").read_text())
    absent = {name: None for name, entry in index.items() if entry == [None, None]}
    pipeline = d.DiffusionPipeline.from_pretrained("out", **absent)
    for folder, model in sd.models(kind, 1).items():
        assert_same_tensors(sd.weights(getattr(pipeline, folder)), sd.weights(model))
    assert pipeline.scheduler.config.prediction_type == "v_prediction"
    assert pipeline.scheduler.config.rescale_betas_zero_snr


def test_a_unet_alone_keeps_the_rest_of_a_base_on_the_hub(hub):
    hubconv.convert(sd.save_pipeline("tuned", seed=1), "comfy", component="unet", output="ft.safetensors")
    sd.save_pipeline("base")
    shutil.copy("ft.safetensors", "base/root.safetensors")
    write("base/LICENSE", "Terms.")
    hub.add("lab/base", Path("base"))
    back(onto="lab/base")
    assert_same_tensors(load_all("out/unet"), load_all("tuned/unet"))
    assert_same_tensors(load_all("out/vae"), load_all("base/vae"))
    assert Path("out/LICENSE").read_text() == "Terms."
    assert not list(Path("out").glob("*.safetensors"))
    assert hubconv.verify("out", "ft.safetensors").compared
    shutil.rmtree("out")
    back(onto="hf://lab/base/unet")
    assert_same_tensors(load_all("out"), load_all("tuned/unet"))


def test_a_kohya_lora_reaches_the_text_encoder_in_both_directions():
    module = "lora_te2_text_model_encoder_layers_0_self_attn_k_proj"
    up, down = randn(sd.WIDTH, 2, dtype=torch.float32), randn(2, sd.WIDTH, dtype=torch.float32)
    lora = save("style.safetensors", {f"{module}.lora_up.weight": up, f"{module}.lora_down.weight": down})
    hubconv.convert(sd.save_pipeline("base"), "comfy", lora=lora, output="ft.safetensors")
    hubconv.convert("ft.safetensors", "fp32", onto="base", lora=lora, loader="diffusers", output="out")
    name = "text_model.encoder.layers.0.self_attn.k_proj.weight"
    change = load_all("out/text_encoder_2")[name] - load_all("base/text_encoder_2")[name]
    assert relative_error(change, 2 * up @ down) < 1e-4


def test_verify_compares_the_settings_that_markers_gave():
    hubconv.convert(sd.save_pipeline("base"), "comfy", output="ft.safetensors")
    back()
    marked = save("other/ft.safetensors", load_file("ft.safetensors") | {"v_pred": torch.tensor([])})
    (problem,) = hubconv.verify("out", marked, onto="base").problems
    assert "scheduler/scheduler_config.json differs" in problem
    edm = save("edm.safetensors", load_file("ft.safetensors") | {"edm_mean": randn(4), "edm_std": randn(4)})
    refused("marker edm_mean.*EDM", edm, "bf16", onto="base", loader="diffusers")


def test_a_marker_goes_back_into_the_denoisers_config():
    fine_tune_of("qwen-image", zero_cond_t=True)
    back()
    assert d.QwenImageTransformer2DModel.from_pretrained("out").config.zero_cond_t


def test_one_of_two_experts_goes_where_its_name_says():
    tuned = fine_tune_of("wan")
    for folder in ("transformer", "transformer_2"):
        shutil.copytree("base", f"both/{folder}")
    entry = ["diffusers", "WanTransformer3DModel"]
    write(
        "both/model_index.json", {"_class_name": "WanPipeline", "transformer": entry, "transformer_2": entry}
    )
    refused("not clear which denoiser", "ft.safetensors", "bf16", onto="both", loader="diffusers")
    named_for_a_lora = shutil.copy("ft.safetensors", "wan_transformer-low_noise_style_bf16.safetensors")
    refused("not clear which denoiser", named_for_a_lora, "bf16", onto="both", loader="diffusers")
    back(shutil.copy("ft.safetensors", "ft_low_noise.safetensors"), onto="both")
    assert_same_tensors(load_all("out/transformer_2"), tuned.state_dict())
    assert_same_tensors(load_all("out/transformer"), load_all("base"))


def config_of(folder):
    """Gives a folder's config. Without its version, the installed diffusers is not asked about a misfit."""
    config = json.loads(Path(folder, "config.json").read_text())
    return {key: value for key, value in config.items() if key != "_diffusers_version"}


@pytest.mark.parametrize("name", ["flux-2-klein", "qwen-image", "joyai-image"])
def test_a_config_alone_is_base_enough(name):
    model = CASES[name].random_model()
    model.save_pretrained("tuned")
    hubconv.convert("tuned", "comfy", output="ft.safetensors")
    write("base/config.json", config_of("tuned") | {"quantization_config": {"load_in_4bit": True}})
    write("base/diffusion_pytorch_model.safetensors.index.json", {"weight_map": {"a": "absent.safetensors"}})
    back()
    assert_same_tensors(type(model).from_pretrained("out").state_dict(), model.state_dict())


def test_a_config_on_the_hub_takes_markers_and_is_named_by_the_card(hub):
    fine_tune_of("qwen-image", zero_cond_t=True)
    config = Path("base/config.json").read_bytes()
    hub.add("lab/base", {"model_index.json": b"{}", "transformer/config.json": config})
    refused("folder of its denoiser", "ft.safetensors", "bf16", onto="lab/base", loader="diffusers")
    refused("no weights.*--for diffusers", "ft.safetensors", "bf16", onto="hf://lab/base/transformer")
    back(onto="hf://lab/base/Transformer")
    assert d.QwenImageTransformer2DModel.from_pretrained("out").config.zero_cond_t
    assert hubconv.verify("out", "ft.safetensors").compared
    shutil.rmtree("out")
    back(onto="hf://lab/base/transformer", to="gguf:q8_0")
    assert 'config="lab/base", subfolder="transformer"' in Path("out/README.md").read_text()


def test_a_file_that_does_not_fit_the_config_is_refused():
    fine_tune_of("flux")
    config = config_of("base")
    for message, settings in {
        "lacks transformer_blocks.* only a config.json": {"num_layers": config["num_layers"] + 1},
        "does not fit .* by joint_attention_dim": {"joint_attention_dim": 24},
        "has no place for": {"_class_name": "WanTransformer3DModel"},
        "AutoencoderKL is no diffusers denoiser": {"_class_name": "AutoencoderKL"},
    }.items():
        write("other/config.json", config | settings)
        refused(message, "ft.safetensors", "bf16", onto="other", loader="diffusers")
    write("other/config.json", {"_class_name": config["_class_name"]})
    refused("none of the model's sizes", "ft.safetensors", "bf16", onto="other", loader="diffusers")


def test_a_vae_or_a_lora_is_not_taken_for_a_denoiser():
    build("flux")[0].save_pretrained("base")
    source = save("ft.safetensors", {**ltx2(), "vae.decoder.conv_in.bias": randn(4)})
    options = {"to": "bf16", "onto": "base"}
    refused("not for its VAE.*Leave --component out", source, component="vae", loader="diffusers", **options)
    lora = save("style.safetensors", pair("transformer.proj_out", (4, 4)))
    for loader in ("diffusers", "comfyui"):
        refused("style is a LoRA.*give the LoRA to --lora", lora, loader=loader, **options)
