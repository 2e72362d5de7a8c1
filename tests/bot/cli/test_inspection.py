"""`inspect` shows the targets by where they run, and each size that it shows is true."""

import pytest
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import hubconv
from hubconv.cli.inspection import inspection_report
from hubconv.job import expert_sample
from hubconv_core.errors import HubconvError
from hubconv_core.loaders.transformers import Transformers
from tests.released import sources
from tests.support.files import failing


def picks_in(inspection):
    return {group.loader: group.pick for group in inspection.groups if group.pick}


def test_a_language_model_has_a_pick_for_each_place_and_it_converts_to_that_size():
    inspection = hubconv.inspect(sources.build("wide"))
    assert picks_in(inspection) == {
        "transformers": "fp8",
        "vllm": "fp8",
        "llama.cpp": "gguf:q4_k_m",
        "mlx": "mlx:4bit",
    }
    for group in inspection.groups:
        for target in group.available:
            (output,) = hubconv.convert("wide", target.target, loader=group.loader, dry_run=True).outputs
            assert output.weight_bytes == target.bytes, (group.loader, target.target)


def test_the_report_marks_the_picks_and_fits_80_columns():
    inspection = hubconv.inspect(sources.build("wide"))
    lines = list(inspection_report(inspection))
    assert max(map(len, lines)) <= 80
    (macs,) = (group for group in inspection.groups if group.loader == "mlx")
    marked = lines[lines.index("Macs, with MLX or LM Studio (--for mlx)") + 1]
    assert marked.split() == ["*", "mlx:4bit", *macs.picked.size.split(), "recommended"]
    assert sum("recommended" in line for line in lines) == 4


@pytest.mark.parametrize("one_by_one", [True, False], ids=["separate experts", "fused experts"])
def test_sizes_from_a_sample_of_the_experts_are_near_those_of_whole_plans(monkeypatch, one_by_one):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "vocab_size": 64, "num_hidden_layers": 5}
    config = Qwen3MoeConfig(**sizes, num_attention_heads=1, num_key_value_heads=1, num_experts=8)
    Qwen3MoeForCausalLM(config).to(torch.bfloat16).save_pretrained("moe", save_original_format=one_by_one)
    exact = hubconv.inspect("moe")
    monkeypatch.setattr(expert_sample, "_LEAST_LEFT_OUT", 1)
    sampled = hubconv.inspect("moe")
    estimated = {each.target: each.estimated for each in sampled.targets}
    assert (estimated["w4a16"], estimated["fp8"], estimated["nvfp4"]) == (True, False, False)
    for found, expected in zip(sampled.groups, exact.groups, strict=True):
        assert (found.loader, found.pick) == (expected.loader, expected.pick)
        assert {each.target: each.bytes for each in found.available} == pytest.approx(
            {each.target: each.bytes for each in expected.available}, rel=0.001
        )


def test_a_denoiser_has_only_the_places_that_run_it_and_its_own_first():
    assert list(picks_in(hubconv.inspect(sources.build("flux")))) == ["diffusers", "comfyui"]
    assert list(picks_in(hubconv.inspect(sources.build("dit")))) == ["comfyui"]
    assert picks_in(hubconv.inspect(sources.build("unknown"))) == {"native": "bf16"}


def test_an_app_has_a_group_for_each_of_its_loaders():
    inspection = hubconv.inspect(sources.build("wide"), loader="LM Studio")
    assert picks_in(inspection) == {"llama.cpp": "gguf:q4_k_m", "mlx": "mlx:4bit"}


def test_what_the_default_loader_refuses_moves_its_pick_and_names_a_loader_that_works(monkeypatch):
    def refusing_writer(order):
        raise HubconvError("This type fails in fp8.")

    monkeypatch.setitem(Transformers.writers, "fp8", refusing_writer)
    inspection = hubconv.inspect(sources.build("wide"))
    assert (picks_in(inspection)["transformers"], picks_in(inspection)["vllm"]) == ("int8", "fp8")
    assert inspection.refusals()["fp8"] == "This type fails in fp8. It works with --for vllm."
    with failing(r"fails in fp8\. It works with --for vllm\.$"):
        hubconv.convert("wide", "fp8")
    with failing(r"fails in fp8\.$"):
        hubconv.convert("wide", "fp8", loader="transformers")
