"""A seeded sample of the census of diffusers' denoisers, and the look at the library that backs it."""

import json
import random
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.configuration_utils import ConfigMixin, register_to_config
from torch import nn

import hubconv
from benchmarks.census.denoiser_configs import denoiser_classes, tiny_config
from benchmarks.census.denoiser_judging import TOLERANCES, judge_denoiser, saved_denoiser
from benchmarks.census.judging import Outcome
from hubconv.blueprints import asking
from hubconv.blueprints.asking import ask_diffusers
from hubconv.blueprints.denoisers import exact_denoiser_blueprint
from hubconv_core.loaders.diffusers import usage
from hubconv_core.models import recognition
from hubconv_core.models.catalogue import DENOISERS_FILE, catalogued_denoiser, catalogued_types
from hubconv_core.models.denoiser_fit import DenoiserFit
from hubconv_core.tensor import Spec
from hubconv_core.writers.linear import GUESSED_NOTE
from tests.support.denoisers import all_cases
from tests.support.files import load_all, randn, refused, save, write
from tools.catalogue.denoisers import blueprint_of_denoiser

# One needs further modules left uncast, and the other has no single-file loader.
TRAPS = ["HunyuanDiT2DControlNetModel", "CogView4Transformer2DModel"]
TRANSFORMERS = [name for name in catalogued_types(DENOISERS_FILE) if "Transformer" in name]
DRAWN = random.Random(0).sample(TRANSFORMERS, 3)


def fp8_layers(folder):
    tensors = load_all(folder)
    return {name.removesuffix(".weight") for name in tensors if tensors[name].dtype == torch.float8_e4m3fn}


@pytest.mark.parametrize("class_name", [*TRAPS, *DRAWN])
def test_the_cards_code_loads_each_target_rightly(class_name):
    subject = saved_denoiser(class_name, Path("source"))
    for target in TOLERANCES:
        verdict = judge_denoiser(subject, target)
        assert verdict.outcome is Outcome.RIGHT, verdict.reason
        assert verdict.was_run or class_name in DRAWN


@pytest.mark.parametrize("ignored", ["attn2.norm_added_q.weight", "attn1.to_qkv.weight"])
def test_a_gguf_lacks_the_tensors_that_would_make_diffusers_rename_the_rest(ignored):
    subject = saved_denoiser("WanTransformer3DModel", Path("source"), num_layers=1)
    tensors = {name: each.clone() for name, each in load_all("source").items()}
    save("source/diffusion_pytorch_model.safetensors", tensors | {f"blocks.0.{ignored}": randn(64)})
    verdict = judge_denoiser(subject, "gguf:q8_0")
    assert verdict.outcome is Outcome.RIGHT, verdict.reason


def test_the_judge_notices_a_card_whose_code_fails(monkeypatch):
    monkeypatch.setattr(usage, "_skipping_argument", lambda _: "")
    assert judge_denoiser(saved_denoiser(TRAPS[0], Path("source")), "fp8").outcome is Outcome.WRONG


def test_every_class_is_catalogued_as_the_tool_draws_it():
    assert catalogued_types(DENOISERS_FILE) == denoiser_classes()
    name = "MiniMaxMusic3Transformer1DModel"
    assert blueprint_of_denoiser(name) == catalogued_denoiser({"_class_name": name})


@pytest.mark.parametrize("name", all_cases())
def test_the_catalogue_alone_finds_no_fault_in_a_published_variant(name):
    model = all_cases()[name].build()
    config = json.loads(model.to_json_string())
    tensors = {key: Spec(key, "F32", tuple(value.shape)) for key, value in model.state_dict().items()}
    assert not DenoiserFit(catalogued_denoiser(config), config, tensors).is_sure_of_faults


def test_diffusers_says_which_layers_stay():
    saved_denoiser("DiTTransformer2DModel", Path("source"), num_layers=1)
    (output,) = hubconv.convert("source", "fp8", output="out").outputs
    # The block's `norm1` holds Linear layers and an embedding, and diffusers never casts it.
    layers = ("attn1.to_q", "attn1.to_k", "attn1.to_v", "attn1.to_out.0", "ff.net.0.proj", "ff.net.2")
    assert fp8_layers("out") == {f"transformer_blocks.0.{layer}" for layer in layers}
    assert (output.family, list(output.notes)) == ("DiTTransformer2DModel", [])
    assert hubconv.verify("out", "source").ok


def test_a_router_stays_and_its_fused_experts_are_cast():
    verdict = judge_denoiser(saved_denoiser("NucleusMoEImageTransformer2DModel", Path("source")), "fp8")
    assert verdict.outcome is Outcome.RIGHT, verdict.reason
    in_mlp = {name.rpartition("img_mlp.")[2] for name in fp8_layers("fp8") if "3.img_mlp" in name}
    assert {"experts.gate_up_proj", "experts.down_proj"} <= in_mlp
    assert "gate" not in in_mlp


def test_the_generic_rules_tell_a_gate_from_a_router_by_its_neighbours():
    shapes = {"mlp.gate": (128, 64), "mlp.up": (128, 64), "narrow.gate": (32, 64), "narrow.down": (64, 32)}
    routers = {"moe.gate": (8, 64), "many.gate": (128, 64)}
    others = {"moe.shared": (64, 64), "many.experts.0.up": (128, 64)}
    every = shapes | routers | others
    save("model.safetensors", {f"stack.0.{name}.weight": randn(*shape) for name, shape in every.items()})
    (output,) = hubconv.convert("model.safetensors", "fp8", output="out").outputs
    assert fp8_layers("out") == {f"stack.0.{name}" for name in shapes | others}
    assert GUESSED_NOTE in output.notes


class NovelDenoiser(diffusers.ModelMixin, ConfigMixin):
    _keep_in_fp32_modules = ["clock"]
    _skip_layerwise_casting_patterns = ["^stages.0.first$"]

    @register_to_config
    def __init__(self, width=64):
        super().__init__()
        layers = {name: nn.Linear(width, width) for name in ("first", "clock", "token_mixer")}
        layers["labels"] = nn.Embedding(width, width)
        self.stages = nn.ModuleList([nn.ModuleDict(layers)])
        self.last = nn.Linear(width, width)


def test_a_class_that_the_program_defined_is_converted_and_checked():
    NovelDenoiser().save_pretrained("source")
    (output,) = hubconv.convert("source", "fp8", output="out").outputs
    assert fp8_layers("out") == {"stages.0.token_mixer"}
    assert "The installed diffusers told" in " ".join(output.notes)
    write("source/config.json", json.loads(Path("source/config.json").read_text()) | {"width": 32})
    refused("does not fit config.json", output="other")


def test_a_class_of_a_repos_own_code_is_never_built(monkeypatch):
    monkeypatch.setattr(NovelDenoiser, "__module__", "diffusers_modules.local.modeling")
    assert ask_diffusers({"_class_name": "NovelDenoiser"}, {}) is None


def test_without_diffusers_an_unknown_class_gets_the_generic_rules(monkeypatch):
    NovelDenoiser().save_pretrained("source")
    monkeypatch.setattr(asking, "find_spec", lambda _: None)
    (output,) = hubconv.convert("source", "fp8", output="out").outputs
    assert GUESSED_NOTE in output.notes


@pytest.mark.slow
def test_a_class_that_the_catalogue_lacks_is_asked_in_a_process_of_its_own(monkeypatch):
    subject = saved_denoiser("DiTTransformer2DModel", Path("source"))
    hubconv.convert("source", "fp8", output="catalogued")
    monkeypatch.setattr(recognition, "catalogued_denoiser", lambda _: None)
    write("diffusers.py", "raise SystemExit(1)")
    assert judge_denoiser(subject, "fp8").outcome is Outcome.RIGHT
    assert "The installed diffusers told" in Path("fp8/README.md").read_text()
    assert fp8_layers("fp8") == fp8_layers("catalogued")


@pytest.mark.parametrize("class_name", ["AutoencoderKL", "Unknown", "os", ["a", "list"]])
def test_no_process_is_started_for_what_is_no_denoiser_of_diffusers(class_name, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    assert ask_diffusers({"_class_name": class_name}, {}) is None


def test_the_library_is_not_made_to_build_an_absurd_denoiser():
    config = tiny_config("DiTTransformer2DModel") | {"_class_name": "DiTTransformer2DModel"}
    assert ask_diffusers(config | {"num_layers": 10**9}, {}) is None
    assert exact_denoiser_blueprint(config | {"attention_head_dim": "x"}, {}) is None
