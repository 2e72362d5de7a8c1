"""A seeded sample of the census, and the look at the installed transformers that backs the catalogue."""

import json
import random
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf

import hubconv
from benchmarks.census.judging import Outcome, judge, judge_type, saved_subject
from hubconv.blueprints import asking
from hubconv.blueprints.asking import ask_transformers
from hubconv_core.models import recognition
from hubconv_core.models.catalogue import catalogued, catalogued_types
from hubconv_core.models.comparison import compare
from hubconv_core.models.family import built_in
from hubconv_core.models.placement import Placement
from hubconv_core.tensor import Spec
from tests.support.files import load_all, refused, relative_error, write
from tests.support.transformers_models import ask_in_this_process, build
from tools.catalogue.assembling import blueprint_of

OF_EACH_FAMILY = [family.model_types[0] for family in built_in().values() if family.model_types]
# One for each thing that makes a model hard: Conv1D, subclasses, splits, transposes, towers and routers.
TRAPS = ["openai-gpt", "falcon", "nomic_bert", "llama4", "qwen3_vl_moe", "smolvlm", "dinov2", "nemotron_h"]
DRAWN = random.Random(0).sample(sorted(catalogued_types()), 16)
EVERY_TYPES_TARGETS = ["fp8", "int8", "mxfp8", "nvfp4", "fp8-plain", "bf16"]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", dict.fromkeys([*OF_EACH_FAMILY, *TRAPS, *DRAWN]))
def test_no_target_is_wrong(model_type):
    subject = saved_subject(model_type, Path("source"))
    if subject is None:
        pytest.fail(f"{model_type} no longer builds. Run: python -m tools.catalogue {model_type}")
    verdicts = {target: judge(subject, target) for target in EVERY_TYPES_TARGETS}
    assert {target: each.reason for target, each in verdicts.items() if each.outcome is Outcome.WRONG} == {}
    assert verdicts["fp8"].outcome is Outcome.RIGHT or model_type in DRAWN, verdicts["fp8"].reason
    assert verdicts["bf16"].outcome is Outcome.RIGHT


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["falcon", "llama4_text", "t5"])
def test_the_targets_for_servers_are_tried_and_right(model_type):
    verdicts = judge_type(model_type, ["fp8-block", "w8a8", "w4a16"])
    assert {(each.outcome, each.reason, each.was_run) for each in verdicts.values()} == {
        (Outcome.RIGHT, "", True)
    }


@pytest.mark.parametrize("class_name", catalogued("deberta-v2").classes)
def test_each_head_converts(class_name):
    verdict = judge(saved_subject("deberta-v2", Path("source"), class_name), "int8")
    assert verdict.outcome is Outcome.RIGHT, verdict.reason


def test_frozen_batch_norms_rule_out_scales_even_where_the_census_is_refused():
    assert "int8" in catalogued("d_fine").failing_targets
    verdict = judge(saved_subject("rt_detr", Path("source")), "fp8")
    assert (verdict.outcome, verdict.is_unscaled) == (Outcome.RIGHT, True)


def test_the_judge_notices_a_lost_scale(monkeypatch):
    subject = saved_subject("opt", Path("source"))
    convert = hubconv.convert

    def without_the_config(source, target, *, output, **options):
        result = convert(source, target, output=output, **options)
        (output / "config.json").write_bytes((source / "config.json").read_bytes())
        return result

    monkeypatch.setattr(hubconv, "convert", without_the_config)
    assert judge(subject, "fp8").outcome is Outcome.WRONG


def test_the_tool_draws_the_entry_that_is_shipped():
    assert blueprint_of("qwen2") == replace(catalogued("qwen2"), failing_targets=())


@pytest.fixture
def _no_catalogue(monkeypatch):
    monkeypatch.setattr(recognition, "catalogued", lambda _: None)


@pytest.mark.usefixtures("_no_catalogue", "_library_in_this_process")
@pytest.mark.parametrize(
    "model_type", ["gpt_neox", "openai-gpt", "ernie4_5_moe", "smolvlm", "deit", "dinov2"]
)
@pytest.mark.parametrize("as_loaded", [False, True])
def test_a_type_that_the_catalogue_lacks_is_learned_from_the_library(model_type, as_loaded):
    verdict = judge(saved_subject(model_type, Path("source"), save_original_format=not as_loaded), "fp8")
    assert verdict.outcome is Outcome.RIGHT, verdict.reason
    assert "The installed transformers told" in Path("fp8/README.md").read_text()
    assert hubconv.verify("fp8", "source").problems == []


class NovelConfig(hf.PreTrainedConfig):
    model_type = "novel"


class NovelModel(hf.PreTrainedModel):
    config_class = NovelConfig

    def __init__(self, config):
        super().__init__(config)
        parts = {"mix": torch.nn.Linear(64, 64), "table": torch.nn.Embedding(8, 64)}
        self.stages = torch.nn.ModuleList([torch.nn.ModuleDict(parts)])
        self.post_init()

    def forward(self, input_ids):
        return self.stages[0].mix(self.stages[0].table(input_ids))


def test_a_type_that_the_program_registered_is_converted_and_checked():
    hf.AutoConfig.register("novel", NovelConfig, exist_ok=True)
    model = NovelModel(NovelConfig())
    model.save_pretrained("source")
    hubconv.convert("source", "int8", output="out")
    assert [name for name in load_all("out") if "scale" in name] == ["stages.0.mix.weight_scale"]
    tokens = torch.arange(8)
    assert 0 < relative_error(NovelModel.from_pretrained("out")(tokens), model(tokens)) < 0.02
    model.stages[0].mix.bias = None
    model.save_pretrained("source")
    refused("lacks stages.0.mix.bias", output="other")


def test_the_librarys_own_process_gives_the_same_and_imports_no_code_from_the_working_folder():
    model = saved_subject("ernie4_5_moe", Path("source")).model
    write("torch.py", "raise SystemExit(1)")
    config = json.loads(Path("source/config.json").read_text())
    tensors = {name: Spec(name, "F32", tuple(each.shape)) for name, each in model.state_dict().items()}
    blueprint = ask_transformers(config, tensors)
    assert blueprint.expert_names
    assert blueprint == ask_in_this_process(config, tensors)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "num_hidden_layers": 10**9},
        {"model_type": "llama", "num_hidden_layers": 9999},
        {"model_type": "llama", "hidden_size": "x"},
        # It makes a list with an entry for each block.
        pytest.param(
            {"model_type": "gpt_neo", "attention_types": [[["global"] * 1000, 10**9]]},
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the memory"),
        ),
    ],
)
def test_the_library_is_not_made_to_build_an_absurd_model(config):
    assert ask_transformers(config, {}) is None


def test_a_library_that_takes_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr(asking, "MAX_SECONDS", 0.1)
    assert ask_transformers({"model_type": "llama", "num_hidden_layers": 1}, {}) is None


def test_the_library_fetches_no_code_that_a_config_names(hub):
    config = json.loads(hf.LlamaConfig(num_hidden_layers=1).to_json_string())
    config |= {"attn_implementation": "stranger/kernel", "_attn_implementation_internal": "stranger/kernel"}
    config |= {"auto_map": {"AutoModel": "stranger/repo--code.Model"}, "use_kernels": True}
    assert ask_transformers(config, {}).is_exact
    ask_transformers({"model_type": "dpt", "backbone": "stranger/backbone"}, {})
    assert hub.matching("stranger") == []


def test_a_public_server_does_not_ask_the_library(hub):
    saved_subject("gpt_neox", Path("source"))
    config = json.loads(Path("source/config.json").read_text())
    write("source/config.json", {**config, "model_type": "gpt-neox-copy"})
    hf.AutoConfig.register(
        "gpt-neox-copy", type("Copy", (hf.GPTNeoXConfig,), {"model_type": "gpt-neox-copy"})
    )
    hub.add("lab/model", Path("source"))
    refusals = [
        next(
            each.refusal
            for each in hubconv.inspect("lab/model", hub_only=hub_only).targets
            if each.target == "fp8"
        )
        for hub_only in (False, True)
    ]
    assert [bool(refusal) for refusal in refusals] == [False, True]


@pytest.mark.parametrize("model_type", ["gemma4_text", "gemma4_unified_text"])
def test_gemma_4s_layers_that_share_keys_have_none_and_a_wider_mlp(model_type):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = build(model_type, **layers, num_kv_shared_layers=2, use_double_wide_mlp=True)
    names = model.state_dict()
    assert "model.layers.3.self_attn.k_proj.weight" not in names
    tensors = {name: Spec(name, "F32", tuple(each.shape)) for name, each in names.items()}
    placement = Placement(catalogued(model_type), model.config.to_dict(), tensors, type(model).__name__)
    assert not compare(placement, tensors).are_faults
