"""mlx-lm computes with each output, and gives transformers' logits. The census does so for every type."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf

import hubconv
from hubconv_core.models.mlx_types import mlx_model_types, mlx_type
from tests.support.files import llama_lora, load_all, refused, save
from tests.support.mlx_models import (
    TEXT_MODELS,
    YARN,
    bits_by_layer,
    build,
    distance,
    edit_config,
    logits_in_mlx,
    logits_in_transformers,
    quantized_by_mlx,
)

pytest.importorskip("mlx_lm")
pytestmark = pytest.mark.usefixtures("_library_in_this_process")

# One of each kind of renaming.
SAMPLE = ["llama", "mixtral", "qwen3_moe", "qwen3_5_moe_text", "gemma3_text", "gemma4_text", "deepseek_v3"]
SAMPLE += ["gpt_oss", "lfm2_moe", "granitemoehybrid", "nemotron_h", "gpt2"]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def saved(model_type, **overrides):
    model = build(model_type, **overrides)
    model.save_pretrained("source")
    return model


def error_of(to="fp32", expected=None, **options):
    """Converts the source, and compares mlx-lm on the output with transformers on the source."""
    if expected is None:
        model = hf.AutoModelForCausalLM.from_pretrained("source", attn_implementation="eager")
        expected = logits_in_transformers(model.float())
    shutil.rmtree("out", ignore_errors=True)
    hubconv.convert("source", to, loader="mlx", output="out", **options)
    assert hubconv.verify("out", "source").problems == []
    return distance(logits_in_mlx("out"), expected)


def resave(tensors):
    save("source/model.safetensors", {name: each.clone() for name, each in tensors.items()}, {"format": "pt"})


def test_the_census_has_a_model_of_every_text_type():
    assert set(TEXT_MODELS) == {name for name in mlx_model_types() if not mlx_type(name).towers}


@pytest.mark.parametrize("model_type", SAMPLE)
def test_mlx_gives_transformers_logits(model_type):
    expected = logits_in_transformers(saved(model_type))
    assert error_of("fp32", expected) < 1e-4
    own_logits, own_bits = quantized_by_mlx("out", 4)
    assert error_of("mlx:4bit", expected, group_size=32) < 1.5 * distance(own_logits, expected)
    assert bits_by_layer("out") == own_bits


def test_more_bits_give_closer_logits():
    expected = logits_in_transformers(saved("llama"))
    errors = [error_of(f"mlx:{bits}bit", expected) for bits in (2, 3, 4, 5, 6, 8)]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.025


def test_mlx_takes_a_default_for_the_config_that_transformers_saves():
    """This is the negative control, and the reason why the config is rewritten."""
    expected = logits_in_transformers(saved("llama"))
    assert distance(logits_in_mlx("source"), expected) > 0.05


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "granitemoe"])
def test_experts_may_be_fused_as_the_loaded_model_has_them(model_type):
    model = saved(model_type)
    resave(model.state_dict())
    assert any(name.endswith("gate_up_proj") for name in load_all("source"))
    assert error_of("fp32", logits_in_transformers(model)) < 1e-4


def test_more_than_ten_experts_keep_their_order_across_chunks(monkeypatch):
    monkeypatch.setattr("hubconv_core.tensor.CHUNK_ELEMENTS", 700)
    for model_type in ("mixtral", "gpt_oss"):
        expected = logits_in_transformers(saved(model_type, num_local_experts=12, num_hidden_layers=2))
        assert error_of("fp32", expected) < 1e-4


def test_a_dense_granite_has_its_shared_mlp_cut():
    saved("granitemoehybrid", num_local_experts=0, num_experts_per_tok=0)
    assert error_of() < 1e-4


@pytest.mark.parametrize(
    ("model_type", "scaling"),
    [
        ("llama", {**LLAMA3, "original_max_position_embeddings": 16}),
        ("qwen3_5_text", YARN),
        ("deepseek_v2", {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7}),
        ("gemma3_text", {"rope_type": "linear", "factor": 8.0}),
    ],
)
def test_scaled_rope_is_read_from_older_and_newer_configs(model_type, scaling):
    unscaled = logits_in_transformers(saved(model_type))
    edit_config("source", without=["rope_parameters"], rope_theta=37.0, rope_scaling=scaling)
    assert error_of() < 1e-4
    assert distance(logits_in_mlx("out"), unscaled) > 0.01
    hf.AutoConfig.from_pretrained("source").save_pretrained("source")
    assert "rope_scaling" not in json.loads(Path("source/config.json").read_text())
    assert error_of() < 1e-4


@pytest.mark.parametrize("stored", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_a_tied_matrix_is_written_once_however_it_was_stored(stored):
    model = saved("llama", tie_word_embeddings=True)
    left_out = {"embed_tokens", "lm_head"} - set(stored)
    resave({name: each for name, each in model.state_dict().items() if name.split(".")[-2] not in left_out})
    assert error_of("fp32", logits_in_transformers(model)) < 1e-4
    assert "lm_head.weight" not in load_all("out")


def test_a_head_that_differs_from_its_embedding_is_kept_although_the_config_ties_them():
    saved("llama")
    edit_config("source", tie_word_embeddings=True)
    assert error_of() < 1e-4


@pytest.mark.parametrize(
    ("model_type", "message"),
    [("llama", "set tie_word_embeddings to false"), ("gemma2", "a head of its own")],
)
def test_a_head_that_differs_in_one_row_is_never_dropped(model_type, message, hub):
    tensors = saved(model_type, tie_word_embeddings=True).state_dict()
    resave(tensors)
    hub.add("lab/equal", Path("source"))
    hubconv.convert("lab/equal", "mlx:4bit", output="equal")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].clone()
    tensors["lm_head.weight"][7] += 1
    resave(tensors)
    refused(message, to="mlx:4bit")


def test_a_config_without_the_tie_flag_keeps_its_head():
    saved("llama")
    edit_config("source", without=["tie_word_embeddings"])
    assert error_of() < 1e-4


def test_a_tied_model_gets_a_head_where_mlx_needs_one():
    saved("seed_oss", tie_word_embeddings=True)
    assert error_of("mlx:8bit") < 0.03


def test_gpt2_may_lack_its_prefix_and_hold_its_masks():
    expected = logits_in_transformers(saved("gpt2"))
    tensors = {name.removeprefix("transformer."): each for name, each in load_all("source").items()}
    resave(tensors | {"h.0.attn.bias": torch.ones(1, 1, 32, 32)})
    assert error_of("fp32", expected) < 1e-4


def test_tensors_that_transformers_skips_are_left_out():
    expected = logits_in_transformers(saved("glm4_moe", num_nextn_predict_layers=1))
    spare = [
        "v_head.summary.weight",
        "model.layers.2.eh_proj.weight",
        "model.layers.2.input_layernorm.weight",
    ]
    spare += ["model.layers.0.self_attn.rotary_emb.inv_freq"]
    resave(load_all("source") | dict.fromkeys(spare, torch.ones(64)))
    assert error_of("fp32", expected) < 1e-4


def test_a_repo_with_code_of_its_own_converts_unless_that_needs_further_tensors():
    expected = logits_in_transformers(saved("deepseek_v3"))
    edit_config("source", auto_map={"AutoModelForCausalLM": "own.Model"})
    resave(load_all("source") | {"model.layers.2.enorm.weight": torch.ones(64)})
    assert error_of("fp32", expected) < 1e-4
    resave(load_all("source") | {"model.layers.1.own_norm.weight": torch.ones(64)})
    refused("own code builds another model.*layers.1.own_norm", to="mlx:4bit", output="other")


def test_experts_in_fp8_are_a_source():
    saved("qwen3_moe")
    hubconv.convert("source", "fp8", output="fp8")
    hubconv.convert("fp8", "fp32", output="source", overwrite=True)
    expected = logits_in_transformers(hf.AutoModelForCausalLM.from_pretrained("source"))
    shutil.rmtree("source")
    Path("fp8").rename("source")
    assert error_of("fp32", expected) < 1e-4
    assert error_of("mlx:8bit", expected) < 0.06


def test_a_lora_is_baked_in_before_the_renaming():
    model = saved("qwen3_5_text", intermediate_size=64)
    factors = load_all(llama_lora("lora"))
    down, up = (factors[name].float() for name in sorted(factors))
    before = logits_in_transformers(model)
    model.model.layers[0].mlp.up_proj.weight.data += 2 * up @ down
    expected = logits_in_transformers(model)
    assert error_of("fp32", expected, lora=["lora"]) < 1e-4 < distance(before, expected)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, 'hidden_act = "gelu".* ignores that'),
        ("llama", {"rope_traditional": True}, "rope_traditional = true"),
        (
            "llama",
            {"rope_scaling": {**YARN, "attention_factor": 2.0}},
            "attention_factor = 2.0.* takes 1.139",
        ),
        ("llama", {"rope_scaling": {"type": "linear", "factor": "2"}}, "needs a positive number"),
        ("llama", {"per_layer_config": {"1": {"hidden_act": "relu"}}}, "per_layer_config"),
        ("qwen3_moe", {"rope_scaling": YARN}, 'rope_type = "yarn".* applies no RoPE scaling'),
        ("mistral", {"sliding_window": 8}, "sliding_window = 8.* attends to all"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "at equal distances"),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 2}, "needs a layer of full_attention"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping = null"),
        ("deepseek_v3", {"num_experts_per_tok": 1}, "only from 2 on"),
    ],
)
def test_a_setting_that_mlx_would_misread_is_refused(model_type, changes, message):
    saved(model_type)
    edit_config("source", **changes)
    refused(message, to="mlx:4bit")


def test_a_head_of_its_own_is_refused_where_mlx_has_none():
    saved("gemma2", tie_word_embeddings=False)
    refused("always takes the embedding for the head", to="mlx:4bit")


@pytest.mark.parametrize("auto_class", [hf.AutoModel, hf.AutoModelForSequenceClassification])
def test_a_model_that_generates_no_text_is_refused(auto_class):
    auto_class.from_config(build("llama").config).save_pretrained("source")
    refused("runs only models that generate text, and this is a Llama.* works with --for", to="mlx:4bit")


def test_an_unknown_type_is_refused():
    saved("olmo")
    refused("does not know how MLX names the tensors of .*olmo.*mlx_lm.convert", to="mlx:4bit")
