"""transformers loads each model type that a family claims, and computes nearly what the original does."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf

import hubconv
from benchmarks.census.judging import saved_subject
from hubconv_core.models.family import built_in
from tests.support.files import (
    failing,
    fp8_share_of_linears,
    load_all,
    refused,
    relative_error,
    save,
    snippets,
)
from tests.support.transformers_models import ENCODERS, MIXTURES, RECIPES, SMALL, build, output_of


def reload(model, folder, dtype=torch.float32):
    loaded, report = type(model).from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return loaded


def error_after_fp8(model, *, saved_fused=False, **options):
    """Also checks that the loader applies every scale: it must match a dense twin decoded by torch."""
    model.save_pretrained("source", save_original_format=not saved_fused)
    result = hubconv.convert("source", "fp8", output="out", **options)
    assert result.outputs[0].loader == "transformers"
    assert hubconv.verify("out", "source").ok
    dense = load_all("out")
    for name in [name for name in dense if name.endswith(".weight_scale")]:
        dense[name.removesuffix("_scale")] = dense[name.removesuffix("_scale")].float() * dense.pop(name)
    save("twin/model.safetensors", dense)
    shutil.copy("source/config.json", "twin")
    found = output_of(reload(model, "out"))
    assert relative_error(found, output_of(reload(model, "twin"))) < 1e-4
    return relative_error(found, output_of(model))


def test_every_claimed_model_type_is_tested_here():
    claimed = {name for family in built_in().values() if family.linear for name in family.model_types}
    assert claimed == set(RECIPES)


@pytest.mark.parametrize("model_type", RECIPES)
def test_fp8_computes_what_the_original_does(model_type):
    model = build(model_type)
    assert 0 < error_after_fp8(model) < 0.2
    language_model = model.model.language_model if hasattr(model.config, "vision_config") else model
    assert fp8_share_of_linears(language_model, load_all("out")) > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("model_type", RECIPES)
def test_kept_layers_load_under_the_loaders_own_names(model_type):
    first_block = (
        "*layer.0" if model_type in (*ENCODERS, "vit") else "*block.0" if "t5" in model_type else "*layers.0"
    )
    assert 0 < error_after_fp8(build(model_type), keep=first_block, max_shard_size="40kB") < 0.2


@pytest.mark.parametrize("model_type", MIXTURES)
def test_fused_experts_are_split_and_quantized(model_type):
    assert 0 < error_after_fp8(build(model_type), saved_fused=True) < 0.2
    assert any(name.endswith("experts.gate_up_proj") for name in load_all("source"))
    experts = [t for name, t in load_all("out").items() if ".experts." in name and name.endswith("weight")]
    assert experts
    assert {tensor.dtype for tensor in experts} == {torch.float8_e4m3fn}


def test_the_comparison_notices_lost_scales():
    model = build("llama")
    error_after_fp8(model)
    Path("out/config.json").write_bytes(Path("source/config.json").read_bytes())
    assert relative_error(output_of(type(model).from_pretrained("out")), output_of(model)) > 0.5


def test_keeping_some_experts_of_a_layer_is_refused():
    build("qwen3_moe").save_pretrained("source")
    with failing("Keep all of them"):
        hubconv.convert("source", "fp8", keep="*.experts.1.*")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_sources_load_in_their_own_dtype(dtype):
    model = build("llama", tie_word_embeddings=True).to(dtype)
    model.save_pretrained("source")
    hubconv.convert("source", "fp8", output="out")
    assert relative_error(output_of(reload(model, "out", "auto")), output_of(model)) < 0.2


def test_a_new_task_head_is_not_taken_for_quantized():
    model = build("bert").bert
    model.save_pretrained("source")
    hubconv.convert("source", "fp8", output="out")
    classifier = hf.AutoModelForSequenceClassification.from_pretrained("out")
    assert classifier.classifier.weight.dtype == torch.float32
    assert torch.isfinite(output_of(classifier)).all()
    assert relative_error(output_of(classifier.bert), output_of(model)) < 0.2


def test_an_unknown_type_with_llamas_names_converts_and_says_so():
    build("llama").save_pretrained("source")
    config = Path("source/config.json")
    config.write_text(config.read_text().replace('"llama"', '"unheard-of"'))
    hubconv.convert("source", "fp8", output="out")
    assert "generic rules" in Path("out/README.md").read_text()
    assert (
        relative_error(output_of(hf.LlamaForCausalLM.from_pretrained("out")), output_of(build("llama"))) < 0.2
    )


def test_fused_experts_that_take_no_scale_are_refused_and_the_remedy_works():
    model = build("gpt_oss", num_local_experts=4)
    model.save_pretrained("source")
    refused("fused experts, which take no scale.*gate_up_proj.*--to fp8 or", to="int8")
    hubconv.convert("source", "fp8", output="out")
    assert hubconv.verify("out", "source").problems == []
    assert load_all("out")["model.layers.0.mlp.experts.gate_up_proj"].dtype == torch.float8_e4m3fn
    assert 0 < relative_error(output_of(reload(model, "out")), output_of(model)) < 0.2
    card = Path("out/README.md").read_text()
    assert "its weights have none" in card
    assert "compressed-tensors" not in card


@pytest.mark.parametrize("target", ["int8", "nvfp4"])
def test_experts_that_are_kept_one_by_one_are_refused_beside_packed_weights(target):
    model = build("qwen3_moe")
    model.save_pretrained("source")
    refused("cannot load model.layers.0.mlp.experts unquantized.*--to fp8", to=target, keep="*layers.0")
    model.save_pretrained("fused", save_original_format=False)
    hubconv.convert("fused", target, keep="*layers.0", output="out")
    assert relative_error(output_of(reload(model, "out", "auto")), output_of(model)) < 0.3


def test_llama_4s_experts_are_split_even_where_they_are_kept():
    model = build("llama4_text", num_local_experts=4, intermediate_size_mlp=96)
    model.save_pretrained("source")
    hubconv.convert("source", "fp8", keep="*layers.0", output="out")
    assert hubconv.verify("out", "source").problems == []
    assert 0 < relative_error(output_of(reload(model, "out")), output_of(model)) < 0.2


@pytest.mark.parametrize("model_type", ["opt", "vit", "llava", "smolvlm", "mixtral", "deit"])
def test_the_ignore_list_is_right_for_a_loader_that_expands_weights_later(model_type):
    """Older versions of transformers do, and so does this one on request."""
    subject = saved_subject(model_type, Path("source"))
    first_block = next(
        name for name in load_all("source") if ".0.attention" in name or ".0.self_attn" in name
    )
    # Such a loader would also round dynamic inputs, which the comparison would take for a fault.
    keep = first_block.partition(".0.")[0] + ".0"
    hubconv.convert("source", "fp8", keep=keep, weights_only=True, output="out")
    expected = reload(subject.model, "out")(**subject.inputs)[0]
    config = Path("out/config.json")
    config.write_text(config.read_text().replace('"dequantize": true', '"dequantize": false'))
    assert relative_error(reload(subject.model, "out")(**subject.inputs)[0], expected) < 1e-4


@pytest.mark.parametrize("target", ["fp8", "int8", "nvfp4"])
@pytest.mark.parametrize("model_type", ["t5", "whisper"])
def test_an_encoder_decoder_generates(model_type, target):
    model = build(model_type, decoder_start_token_id=1)
    model.generation_config.begin_suppress_tokens = None
    model.save_pretrained("source")
    hubconv.convert("source", target, output="out")
    first = torch.ones(1, 8, 20) if model_type == "whisper" else torch.arange(3, 9)[None]
    assert (
        type(model).from_pretrained("out").generate(first, min_new_tokens=3, max_new_tokens=3).shape[1] >= 3
    )


def test_an_fp32_models_8_bit_form_is_smaller_than_its_16_bit_one():
    build("qwen3_moe", vocab_size=4096).save_pretrained("source")
    small, half = hubconv.convert("source", ["fp8", "fp16"], output="out").outputs
    assert sum(file.bytes for file in small.files) < sum(file.bytes for file in half.files)
    stored = load_all("out/fp8")
    assert stored["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert (
        stored["model.norm.weight"].dtype == stored["model.layers.0.mlp.gate.weight"].dtype == torch.float32
    )
    assert hf.AutoModelForCausalLM.from_pretrained("out/fp8").dtype == torch.float32


def test_a_family_file_teaches_a_new_model():
    rules = 'title = "NeoX"\r\nlinear = ["*.layers.*"]\r\n[keep]\r\nembedding = ["*embed_*", "lm_head"]\r\n'
    Path("neox.toml").write_text(rules, encoding="utf-8-sig", newline="")
    assert 0 < error_after_fp8(build("gpt_neox"), family="neox.toml") < 0.2


@pytest.mark.parametrize(("target", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_cast_loads_in_its_new_dtype(target, dtype):
    model = build("llama")
    model.save_pretrained("source")
    hubconv.convert("source", target, output="out", max_shard_size="50kB")
    loaded = reload(model, "out", "auto")
    assert loaded.dtype == dtype
    assert all(torch.equal(t, model.state_dict()[name].to(dtype)) for name, t in loaded.state_dict().items())


def test_gemma_3_is_not_made_to_compute_in_fp16():
    build("gemma3_text").save_pretrained("source")
    (output,) = hubconv.convert("source", "fp16", output="out").outputs
    assert json.loads(Path("out/config.json").read_text())["dtype"] == "bfloat16"
    assert "overflows" in output.notes[0]


def test_the_cards_snippet_runs_in_the_output_folder(monkeypatch):
    model = build("llama")
    error_after_fp8(model)
    monkeypatch.chdir("out")
    exec(snippets(Path("README.md").read_text())[0], scope := {})
    assert scope["model"].config.hidden_size == SMALL["hidden_size"]
    assert relative_error(output_of(scope["model"]), output_of(model)) < 0.2


@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text", "gpt2"])
def test_an_fp8_output_goes_back_to_the_weights_that_transformers_makes_of_it(model_type, hub):
    subject = saved_subject(model_type, Path("source"), save_original_format=False)
    hubconv.convert("source", "fp8", output="small")
    hub.add("lab/small", Path("small"))
    expected = output_of(type(subject.model).from_pretrained("small"))
    for target, limit in (("fp32", 0.01), ("fp8", 0.03)):
        hubconv.convert("lab/small", target, output=target)
        back, report = type(subject.model).from_pretrained(target, output_loading_info=True)
        assert not any(report.values()), report
        assert relative_error(output_of(back), expected) < limit
        assert hubconv.verify(target).problems == []
