"""Repos that MLX saved become models of transformers, which compute what mlx-lm computes."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers as hf

import hubconv
from hubconv_core import tensor
from tests.support import mlx_vision_models
from tests.support.files import assert_same_tensors, load_all, refused, save, save_shards, write
from tests.support.language_models import error_in_llama_cpp
from tests.support.llama_cpp import save_model, save_tokenizer
from tests.support.mlx_models import build, distance, logits_in_mlx, logits_in_transformers
from tests.support.tampering import edit_json

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")

WIDE = {"intermediate_size": 128, "num_hidden_layers": 4}
SETTINGS = ("quantization", "quantization_config")
MARK = {"format": "mlx"}


@pytest.fixture(autouse=True)
def _without_transformers(monkeypatch):
    """The catalogue must be enough, as it is in an install without torch."""
    monkeypatch.setattr("hubconv.job.source.ask_transformers", lambda *_: None)


def saved_by_mlx_lm(model_type="llama", overrides=None, **options):
    """Runs mlx-lm's own converter into `source`."""
    build(model_type, **overrides or {}).save_pretrained("original")
    save_tokenizer("original")
    # mlx-lm cannot read many configs as transformers 5 saves them.
    hubconv.convert("original", "fp32", loader="mlx", output="readable")
    Path("readable/config.json").replace("original/config.json")
    mlx_lm.convert("original", "source", **{"quantize": True, "q_group_size": 32} | options)


def rewrite(change=lambda tensors: tensors, metadata=MARK):
    Path("source/model.safetensors.index.json").unlink(missing_ok=True)
    save("source/model.safetensors", change(load_all("source")), metadata)


def assert_computes(expected, source="source"):
    """Gives the output's notes."""
    (output,) = hubconv.convert(source, "fp32", output="out", overwrite=True).outputs
    model, report = hf.AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    assert distance(logits_in_transformers(model), expected) < 1e-3
    assert json.loads(Path("out/config.json").read_text()).keys().isdisjoint(SETTINGS)
    assert hubconv.inspect("out").parts[0].metadata == {"format": "pt"}
    return " ".join(output.notes)


@pytest.mark.parametrize(
    "model_type",
    ["gemma4_text", "deepseek_v3", "lfm2_moe", "granitemoehybrid", "nemotron_h", "gpt_neox"],
)
def test_each_kind_of_renaming_is_undone(model_type, hub, monkeypatch):
    """It is read from the Hub in small chunks, where every read must have been planned."""
    saved_by_mlx_lm(model_type)
    hub.add("lab/mlx", Path("source"))
    monkeypatch.setattr(tensor, "CHUNK_ELEMENTS", 1500)
    monkeypatch.setattr("hubconv_core.schemes.in_groups._SLAB_ELEMENTS", 2500)
    assert "saved by MLX" in assert_computes(logits_in_mlx("source"), "lab/mlx")


@pytest.mark.parametrize("model_type", ["gpt_oss", "gpt2", "qwen3_5_moe_text"])
def test_our_own_outputs_of_types_that_mlx_lm_cannot_convert_as_saved(model_type):
    build(model_type).save_pretrained("original")
    hubconv.convert("original", "mlx:4bit", group_size=32, output="source")
    assert_computes(logits_in_mlx("source"))


def test_every_form_of_a_layer_is_what_mlx_dequantizes():
    forms = [("affine", bits, size) for bits in (1, 2, 3, 4, 5, 6, 8) for size in (32, 64, 128)]
    forms += [("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]
    mx.random.seed(0)
    stored, expected, settings = {}, {}, {"bits": 4, "group_size": 64}
    for number, (mode, bits, size) in enumerate(forms):
        form = settings[f"layers.{number}"] = {"mode": mode, "bits": bits, "group_size": size}
        parts = mx.quantize(mx.random.normal((2, 3, 256)), **form)
        kinds = ("weight", "scales", "biases")
        stored |= {f"layers.{number}.{kind}": each for kind, each in zip(kinds, parts, strict=False)}
        expected[f"layers.{number}.weight"] = mx.dequantize(*parts, **form, dtype=mx.float32)
    write("source/config.json", {"quantization": settings})
    mx.save_safetensors("source/model.safetensors", stored)
    refused("saved by MLX", to="fp32")
    hubconv.convert("source", "fp32", loader="native", output="out")
    found = load_all("out")
    assert found.keys() == expected.keys()
    assert [name for name in found if not np.array_equal(found[name], np.array(expected[name]))] == []


def test_experts_in_nvfp4_with_a_scale_each():
    from mlx_lm.models.switch_layers import _quantize_experts

    form = {"mode": "nvfp4", "bits": 4, "group_size": 16}
    weights = mx.random.normal((2, 4, 32), key=mx.random.key(0)) * mx.array([1, 50]).reshape(2, 1, 1)
    codes, scales, peaks = _quantize_experts(weights, **form)
    write("source/config.json", {"quantization_config": form})
    mx.save_safetensors(
        "source/model.safetensors", {"a.weight": codes, "a.scales": scales, "a.global_scale": peaks}
    )
    hubconv.convert("source", "fp32", loader="native", output="out")
    (found,) = load_all("out").values()
    for expert in range(2):
        expected = mx.dequantize(
            codes[expert], scales[expert], **form, global_scale=peaks[expert], dtype=mx.float32
        )
        assert distance(found[expert].numpy(), np.array(expected)) < 1e-6


def test_a_mixed_recipe_however_its_settings_are_saved():
    saved_by_mlx_lm(
        "llama", WIDE | {"tie_word_embeddings": True}, quant_predicate="mixed_3_6", q_group_size=64
    )
    expected = logits_in_mlx("source")
    config = json.loads(Path("source/config.json").read_text())
    stated = config.pop("quantization")
    del config["quantization_config"], config["tie_word_embeddings"]
    assert {each["bits"] for each in stated.values() if isinstance(each, dict)} == {3, 6}
    rewrite(metadata=None)
    for settings in (
        {"quantization": stated},
        {"quantization_config": stated},
        {"quantization": stated, "quantization_config": {"quant_method": "fp8"}},
        # These give the six bits' shapes too, so only the model's sizes tell.
        {"quantization": {"bits": 3, "group_size": 128}},
    ):
        write("source/config.json", config | settings)
        assert_computes(expected)

    write("source/config.json", config | {"quantization": stated | {"model.embed_tokens": {"bits": 5}}})
    refused("model.embed_tokens is quantized for MLX .* does not fit what config.json states")


def test_other_targets_a_copy_and_damage():
    saved_by_mlx_lm("qwen3_5_text", q_bits=8)
    expected = logits_in_mlx("source")
    hubconv.convert("source", "mlx:6bit", group_size=32, output="narrower")
    assert distance(logits_in_mlx("narrower"), expected) < 0.15
    (copy,) = hubconv.convert("source", "safetensors", output="copy").outputs
    assert copy.loader != "transformers"
    assert_same_tensors(load_all("copy"), load_all("source"))
    assert np.array_equal(logits_in_mlx("copy"), expected)
    hubconv.convert("source", "fp8", output="small")
    for folder in ("narrower", "copy", "small"):
        assert hubconv.verify(folder, "source").problems == []
    # The first release wrote the same copy, and named this loader.
    edit_json("copy/hubconv.json", lambda receipt: receipt["outputs"][0].update(loader="transformers"))
    assert hubconv.verify("copy", "source").problems == []

    rewrite(lambda tensors: {name: each for name, each in tensors.items() if "dt_bias" not in name})
    refused("lacks .*dt_bias.* saved by MLX")


def test_unquantized_with_no_metadata_or_with_a_stale_index():
    saved_by_mlx_lm("qwen3_next", quantize=False)
    expected = logits_in_mlx("source")
    rewrite(metadata=None)
    assert_computes(expected)

    tensors = load_all("source")
    Path("source/model.safetensors").unlink()
    save_shards("source", tensors, 2)
    write("source/model.safetensors.index.json", {"weight_map": {"a": "model-00001-of-00003.safetensors"}})
    refused("needs model-00001-of-00003.safetensors")
    first = "source/model-00001-of-00002.safetensors"
    save(first, load_all("source", Path(first).name), MARK)
    assert_computes(expected)


def test_the_metadata_on_transformers_own_names_changes_nothing():
    model = build("mixtral")
    model.save_pretrained("source")
    edit_json("source/config.json", lambda config: config.update(quantization={"bits": 4, "group_size": 64}))
    rewrite()
    assert "MLX" not in assert_computes(logits_in_transformers(model))


def test_a_type_without_rules_is_taken_only_if_nothing_changed(monkeypatch):
    saved_by_mlx_lm("qwen3")
    Path("source").rename("dense")
    for folder in ("original", "readable"):
        Path(folder).rename(f"dense-{folder}")
    saved_by_mlx_lm("qwen3_moe")
    monkeypatch.setattr("hubconv_core.transforms.from_mlx.undoing.mlx_type_of", lambda _: None)
    refused("saved by MLX")
    assert_computes(logits_in_mlx("dense"), "dense")


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "gemma3"])
def test_a_vision_model_gets_its_tower_back(name):
    model = mlx_vision_models.build(name)
    model.save_pretrained("original")
    hubconv.convert("original", "fp32", loader="mlx", output="source")
    hubconv.convert("source", "fp32", output="out")
    found, report = type(model).from_pretrained("out", output_loading_info=True, attn_implementation="eager")
    assert not any(report.values()), report
    assert distance(*(mlx_vision_models.logits_in_transformers(each, name) for each in (found, model))) < 1e-5


def test_a_copy_keeps_a_prefix_that_looks_like_a_training_wrappers():
    mlx_vision_models.build("qwen2_vl").save_pretrained("original")
    save_tokenizer("original")
    hubconv.convert("original", "fp32", loader="mlx", output="readable")
    mlx_lm.convert("readable", "source", quantize=True, q_group_size=32)
    (output,) = hubconv.convert("source", "safetensors", output="copy").outputs
    assert_same_tensors(load_all("copy"), load_all("source"))
    assert "stay in MLX's form" in " ".join(output.notes)


def test_a_vision_model_without_its_tower_runs_in_llama_cpp():
    model = save_model("original", "qwen3_5", head_dim=64, full_attention_interval=2)
    mlx_lm.convert("original", "source")
    (output,) = hubconv.convert("source", "gguf:f32", output="out.gguf").outputs
    assert "only text will work" in " ".join(output.notes)
    assert error_in_llama_cpp("out.gguf", model) < 0.01
