"""A diffusers folder is checked against its config, and refused only if diffusers would fail on it too."""

import json
import re
import subprocess
import sys

import pytest
import torch

import hubconv
from benchmarks.census.denoiser_configs import class_named, tiny_config
from hubconv.blueprints.denoisers import exact_denoiser_blueprint
from tests.support.files import load_all, randn, refused, save, write

FLUX = "FluxTransformer2DModel"
DIT = "DiTTransformer2DModel"
UNET = "UNet2DConditionModel"


def ask_in_this_process(config, tensors):
    return exact_denoiser_blueprint(config, {name: tensor.shape for name, tensor in tensors.items()})


@pytest.fixture(autouse=True)
def _without_diffusers(monkeypatch):
    """The catalogue must find each fault by itself, and raise no false alarm by itself."""
    monkeypatch.setattr("hubconv.job.source.ask_diffusers", lambda *_: None)


def source(class_name, edit=None, built_with=(), **settings):
    """Saves a tiny model, with its tensors edited and these settings laid over its config."""
    torch.manual_seed(0)
    model = class_named(class_name).from_config(tiny_config(class_name) | dict(built_with))
    tensors = model.state_dict()
    save("source/diffusion_pytorch_model.safetensors", edit(tensors) if edit else tensors)
    write("source/config.json", json.loads(model.to_json_string()) | settings)
    return model


def without(pattern):
    return lambda tensors: {name: each for name, each in tensors.items() if not re.search(pattern, name)}


def notes_of(target="bf16", **options):
    (output,) = hubconv.convert("source", target, output="out", overwrite=True, **options).outputs
    return " ".join(output.notes)


@pytest.mark.parametrize(
    ("class_name", "lost"),
    [
        (FLUX, "single_transformer_blocks.1."),
        (FLUX, "transformer_blocks.0.attn.add_k_proj.bias"),
        (DIT, "transformer_blocks.1.ff.net.2.weight"),
        (UNET, "up_blocks.1.attentions.0.transformer_blocks.0.attn1.to_k.weight"),
    ],
)
def test_a_missing_tensor_is_refused(class_name, lost):
    source(class_name, without(f"^{lost}"))
    refused(f"lacks {lost}.*{class_name} needs", to="bf16")


@pytest.mark.parametrize(
    ("class_name", "settings", "message"),
    [
        (FLUX, {"joint_attention_dim": 48}, r"is \[64, 32\], where it implies \[64, 48\] by joint_attention"),
        (FLUX, {"num_layers": 3}, "lacks transformer_blocks.2"),
        ("MiniMaxMusic3RVQDepthDecoder", {"num_layers": 10**12}, "and many more"),
        (FLUX, {"guidance_embeds": True}, "lacks time_text_embed.guidance_embedder"),
        (UNET, {"in_channels": 9}, "conv_in.weight is"),
        (UNET, {"cross_attention_dim": 48}, "by cross_attention_dim"),
    ],
)
def test_another_models_config_is_refused(class_name, settings, message):
    source(class_name, **settings)
    refused(message, to="bf16")


def test_the_check_comes_before_renaming_and_not_for_the_models_own_code():
    source(FLUX, without(r"^transformer_blocks\.1\."))
    refused(f"{FLUX} needs", to="fp8", loader="comfyui")
    assert notes_of(loader="native") == ""


def test_the_installed_library_confirms_a_fault(monkeypatch):
    monkeypatch.setattr("hubconv.job.source.ask_diffusers", ask_in_this_process)
    source(FLUX, joint_attention_dim=48)
    refused("by joint_attention_dim", to="bf16")


def test_the_installed_library_overrules_the_catalogue(monkeypatch):
    def as_if_it_were_optional(config, tensors):
        return ask_in_this_process(config | {"guidance_embeds": False}, tensors)

    monkeypatch.setattr("hubconv.job.source.ask_diffusers", as_if_it_were_optional)
    source(FLUX, guidance_embeds=True)
    assert notes_of() == ""


def test_blocks_that_diffusers_would_ignore_get_a_note():
    source(FLUX, num_layers=1)
    assert "diffusers does not use transformer_blocks.1." in notes_of()


@pytest.mark.parametrize(
    "settings",
    [
        {"_diffusers_version": "0.9.0", "_name_or_path": "/x", "some_old_key": 3},
        {"joint_attention_dim": 48, "_use_default_values": ["joint_attention_dim"]},
        {"out_channels": None},
    ],
)
def test_older_and_extra_keys_raise_no_alarm(settings):
    source(FLUX, **settings)
    assert notes_of() == ""


def test_deprecated_attention_names_are_quantized_and_load():
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}

    def with_old_names(tensors):
        return {re.sub("|".join(old), lambda found: old[found[0]], name): tensors[name] for name in tensors}

    # These blocks make enough of the model Linear layers.
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    model = source("UNet2DModel", with_old_names, blocks | {"block_out_channels": [64]})
    assert notes_of("fp8") == ""
    stored = load_all("out")["mid_block.attentions.0.query.weight"]
    assert stored.dtype == torch.float8_e4m3fn
    loaded = type(model).from_pretrained("out", dtype=torch.float32)
    assert torch.equal(loaded.mid_block.attentions[0].to_q.weight, stored.float())


def test_fused_projections_are_not_refused():
    model = source(FLUX)
    model.fuse_qkv_projections()
    save("source/diffusion_pytorch_model.safetensors", model.state_dict())
    assert notes_of() == ""
    save("source/diffusion_pytorch_model.safetensors", without(r"\.to_[qkv]\.")(model.state_dict()))
    assert "diffusers may not load it" in notes_of()


@pytest.mark.parametrize(
    ("edit", "settings"),
    [
        (without(r"^(?!x_embedder)"), {}),
        (without("proj_out"), {"_diffusers_version": "99.0.0"}),
        (without("proj_out"), {"auto_map": {"AutoModel": "modeling.Model"}}),
    ],
)
def test_a_fault_in_doubt_gets_a_note(edit, settings):
    source(FLUX, edit, **settings)
    assert "diffusers may not load it" in notes_of()


def test_a_layer_that_an_unusual_setting_may_have_removed_is_left_to_the_library(monkeypatch):
    source(DIT, without("proj_out_1"), built_with={"upcast_attention": True})
    assert "diffusers may not load it" in notes_of()
    monkeypatch.setattr("hubconv.job.source.ask_diffusers", ask_in_this_process)
    refused("lacks proj_out_1", to="bf16", output="other")


def test_a_config_with_only_a_class_implies_nothing():
    save("source/diffusion_pytorch_model.safetensors", {"stack.0.mix.weight": randn(64, 64)})
    write("source/config.json", {"_class_name": FLUX})
    assert notes_of("fp8") == "The model was not recognised, so generic rules chose the layers."


def test_a_partial_fine_tune_is_merged_onto_its_base():
    model = source(FLUX, without(r"^single_transformer_blocks\.1\."))
    model.save_pretrained("base")
    hubconv.convert("source", "bf16", onto="base", output="out")
    assert sum(map(torch.numel, load_all("out").values())) == model.num_parameters()


def test_a_wrappers_prefix_is_removed():
    model = source(DIT, lambda tensors: {f"_orig_mod.{name}": each for name, each in tensors.items()})
    assert "_orig_mod" in notes_of("fp8")
    assert load_all("out").keys() == model.state_dict().keys()


def test_an_unmerged_lora_is_refused():
    source(DIT, lambda tensors: tensors | {"proj_out_1.lora_A.default.weight": randn(4, 64)})
    refused("never merged", to="bf16")


def test_a_catalogued_denoiser_needs_no_torch():
    source(DIT)
    code = (
        "import hubconv, sys; hubconv.convert('source', 'fp8', dry_run=True); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
