"""transformers loads dynamic fp8, w4a16, w8a8 and fp8-block, and computes nearly what the original does."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

import hubconv
from hubconv_core.models.catalogue import catalogued
from hubconv_core.models.generation import generates_text
from hubconv_core.models.placement import Placement
from tests.support.files import contents, llama_folder, load_all, refused, relative_error, save, write
from tests.support.transformers_models import build, output_of

# The most that logits may be off. A lost or misplaced scale gives more than 0.5.
LIMITS = {"fp8": 0.12, "fp8-block": 0.12, "w8a8": 0.04, "w4a16": 0.35}
# Each matrix has several blocks, and the last row of blocks of k and v is lower than the others.
WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 96, "num_hidden_layers": 1}


def saved(model_type, *, fused=False, **overrides):
    model = build(model_type, **overrides)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(mean=float("norm" in name), std=0.05)
            # Blocks then differ in size, so that another block's scale would show.
            if weight.ndim > 1:
                weight[..., :128, :128] *= 0.5
    model.save_pretrained("source", save_original_format=not fused)
    return model


def converted(target, **options):
    (output,) = hubconv.convert("source", target, output="out", overwrite=True, **options).outputs
    assert hubconv.verify("out", "source").problems == []
    return output


def error_of(model):
    loaded, report = type(model).from_pretrained("out", dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return relative_error(output_of(loaded), output_of(model))


def settings():
    return json.loads(Path("out/config.json").read_text())["quantization_config"]


def group():
    return settings()["config_groups"]["group_0"]


def change_settings(**changes):
    config = json.loads(Path("out/config.json").read_text())
    write("out/config.json", {**config, "quantization_config": {**settings(), **changes}})


def quantized_layers():
    return {name.split(".")[-2] for name in load_all("out") if name.endswith(".weight_scale")}


@pytest.mark.parametrize(
    ("target", "preset"),
    [("fp8", "FP8_DYNAMIC"), ("fp8-block", "FP8_BLOCK"), ("w8a8", "W8A8"), ("w4a16", "W4A16")],
)
def test_a_dense_model_is_the_librarys_preset_and_computes_rightly(target, preset):
    model = saved("llama", **WIDE)
    converted(target)
    assert len(quantized_layers()) == 7
    found = QuantizationConfig.model_validate(
        {key: value for key, value in settings().items() if key != "dequantize"}
    ).config_groups["group_0"]
    expected = preset_name_to_scheme(preset, ["Linear"])
    assert (found.weights, found.input_activations) == (expected.weights, expected.input_activations)
    expanded = error_of(model)
    assert 0 < expanded < LIMITS[target]
    # Without the key, transformers rounds the inputs as a server does.
    change_settings(dequantize=False)
    simulated = error_of(model)
    assert simulated < 1.5 * LIMITS[target]
    assert (simulated > 1.1 * expanded) == (target != "w4a16")


@pytest.mark.parametrize("target", LIMITS)
def test_the_comparison_notices_misplaced_scales(target):
    model = saved("llama", **WIDE)
    converted(target)
    stored = load_all("out")
    flipped = {name: each.flip(0, 1) for name, each in stored.items() if name.endswith("_scale")}
    save("out/model.safetensors", stored | flipped, {"format": "pt"})
    assert error_of(model) > LIMITS[target]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("target", LIMITS)
def test_experts_are_quantized_and_compute_rightly(target, fused):
    model = saved("qwen3_moe", fused=fused, hidden_size=128, moe_intermediate_size=128, num_hidden_layers=1)
    converted(target)
    assert sum(".experts." in name and name.endswith("_scale") for name in load_all("out")) == 12
    assert 0 < error_of(model) < LIMITS[target]


def test_experts_of_several_blocks_are_left_to_vllm():
    model = saved("qwen3_moe", **WIDE, moe_intermediate_size=256)
    refused("cannot load experts with a scale for each block.*--for vllm", to="fp8-block")
    assert converted("fp8-block", keep="*.experts").loader == "transformers"
    assert 0 < error_of(model) < LIMITS["fp8-block"]


def test_an_expert_that_does_not_fit_keeps_the_whole_stack():
    model = saved("qwen3_moe", fused=True, **WIDE, moe_intermediate_size=48)
    converted("w4a16")
    assert quantized_layers() == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert 0 < error_of(model) < LIMITS["w4a16"]


def test_weights_only_changes_nothing_but_the_inputs():
    saved("llama")
    converted("fp8")
    dynamic, weights = settings(), contents("out")["model.safetensors"]
    converted("fp8", weights_only=True)
    assert contents("out")["model.safetensors"] == weights
    assert dynamic["config_groups"]["group_0"]["input_activations"]["strategy"] == "token"
    dynamic["config_groups"]["group_0"]["input_activations"] = None
    assert settings() == dynamic


@pytest.mark.parametrize(
    ("model_type", "is_dynamic"), [("llava", True), ("t5", True), ("bert", False), ("vit", False)]
)
def test_only_a_model_that_generates_text_has_its_inputs_scaled(model_type, is_dynamic):
    saved(model_type)
    converted("fp8")
    assert bool(group()["input_activations"]) == is_dynamic


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "llama"}, True),
        ({"model_type": "bert"}, False),
        ({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}, False),
        ({"model_type": "qwen3", "architectures": ["Qwen3Model"]}, False),
        ({"model_type": "voxtral", "architectures": ["VoxtralForConditionalGeneration"]}, True),
        ({"model_type": "idefics", "architectures": ["IdeficsForVisionText2Text"]}, True),
        ({"model_type": "csm", "architectures": ["CsmForConditionalGeneration"]}, False),
        (
            {"model_type": "new", "architectures": ["Chat"], "auto_map": {"AutoModelForCausalLM": "a.Chat"}},
            True,
        ),
        ({"model_type": "new", "architectures": ["Chat"], "auto_map": {"AutoModel": "a.Chat"}}, False),
    ],
)
def test_the_class_tells_whether_a_model_generates_text(config, expected):
    blueprint = catalogued(config["model_type"])
    assert generates_text(config, blueprint and Placement(blueprint, config, [])) is expected


def test_a_language_model_that_embeds_sentences_is_an_encoder():
    llama_folder("source")
    write("source/modules.json", [{"type": "sentence_transformers.models.Transformer", "path": ""}])
    converted("fp8")
    assert group()["input_activations"] is None


def test_a_model_with_dynamic_inputs_generates_learns_and_is_saved_again():
    model = saved("llama")
    converted("fp8")
    loaded = type(model).from_pretrained("out")
    tokens = torch.arange(3, 9)[None]
    assert loaded.generate(tokens, min_new_tokens=3, max_new_tokens=3).shape == (1, 9)
    loaded(tokens, labels=tokens).loss.backward()
    assert all(weight.grad.abs().sum() > 0 for weight in loaded.parameters())
    loaded.save_pretrained("tuned")
    assert torch.equal(output_of(type(model).from_pretrained("tuned")), output_of(loaded))


def test_calibrated_inputs_contradict_weights_only():
    llama_folder("source")
    refused(
        "--calibration quantizes the activations, and --weights-only",
        kind=hubconv.UsageError,
        calibration=Path(__file__).parents[3] / "released/frozen/calibration.safetensors",
        weights_only=True,
    )


@pytest.mark.parametrize(("width", "size"), [(256, 128), (192, 64), (96, 32)])
def test_groups_are_the_largest_that_divide_every_width(width, size):
    model = saved("llama", **WIDE | {"intermediate_size": width})
    converted("w4a16")
    assert (group()["weights"]["group_size"], len(quantized_layers())) == (size, 7)
    assert 0 < error_of(model) < LIMITS["w4a16"]


def test_one_small_layer_is_kept_if_smaller_groups_would_cost_more():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "v_head_dim": 32, "q_lora_rank": 128}
    model = saved("deepseek_v3", **sizes, num_hidden_layers=1)
    converted("w4a16")
    assert group()["weights"]["group_size"] == 128
    assert "kv_b_proj" not in quantized_layers()
    assert 0 < error_of(model) < LIMITS["w4a16"]
    converted("w4a16", group_size=32)
    assert "kv_b_proj" in quantized_layers()


def test_a_kept_tower_does_not_choose_the_groups():
    saved("llava", text_config={"model_type": "llama", "vocab_size": 96, "num_attention_heads": 4, **WIDE})
    converted("w4a16")
    assert group()["weights"]["group_size"] == 128


def test_a_group_size_that_does_not_divide_is_refused_with_one_that_does():
    llama_folder("source", width=192)
    refused(r"do not divide .*up_proj.weight \[192, 192\].*--group-size 64", to="w4a16", group_size=128)


def test_the_scale_search_lowers_the_error():
    model = saved("llama")
    errors = []
    for searches in (None, False):
        converted("w4a16", scale_search=searches)
        loaded = type(model).from_pretrained("out")
        weights = (each.model.layers[0].mlp.up_proj.weight for each in (loaded, model))
        errors.append(relative_error(*weights))
    assert errors[0] < 0.98 * errors[1]


def test_a_layer_that_is_not_whole_blocks_is_kept():
    model = saved("llama", **WIDE | {"intermediate_size": 192})
    converted("fp8-block")
    assert "down_proj" not in quantized_layers()
    change_settings(dequantize=False)
    assert 0 < error_of(model) < 1.5 * LIMITS["fp8-block"]


@pytest.mark.parametrize(("target", "width"), [("fp8-block", 576), ("w4a16", 48)])
def test_a_model_that_mostly_does_not_fit_is_refused(target, width):
    llama_folder("source", width=width)
    refused(f"Most matrices .* do not fit {target} .*--to fp8 or", to=target)


@pytest.mark.parametrize(
    ("target", "options", "entry", "value"),
    [
        ("fp8", {}, "input_activations", None),
        ("fp8", {}, "input_activations", {"num_bits": 8, "type": "float", "strategy": "tensor"}),
        ("fp8", {"weights_only": True}, "input_activations", {"num_bits": 4, "dynamic": True}),
        ("w8a8", {}, "input_activations", None),
        ("w4a16", {}, "weights", {"group_size": 64}),
        ("fp8-block", {}, "weights", {"block_structure": [64, 128]}),
    ],
)
def test_a_changed_config_does_not_verify(target, options, entry, value):
    llama_folder("source", width=256)
    converted(target, **options)
    changed = value and {**(group()[entry] or {}), **value}
    change_settings(config_groups={"group_0": {**group(), entry: changed}})
    problems = hubconv.verify("out", "source").problems
    assert any("quantization_config" in problem for problem in problems), problems


def test_scales_by_row_do_not_verify_as_scales_by_block():
    llama_folder("source", width=256)
    hubconv.convert("source", "fp8", output="rows")
    converted("fp8-block")
    write("out/model.safetensors", contents("rows")["model.safetensors"])
    assert any("are not stored as fp8-block" in each for each in hubconv.verify("out", "source").problems)


def test_a_model_that_only_vllm_loads_with_scales_says_so(monkeypatch):
    saved("llama")
    failing = replace(catalogued("llama"), failing_targets=("fp8",))
    monkeypatch.setattr("hubconv_core.models.recognition.catalogued", lambda _: failing)
    assert re.search("its weights have none.*convert with --for vllm", converted("fp8").notes[0])
    assert "transformers does not load" in converted("fp8", loader="vllm").notes[-1]
