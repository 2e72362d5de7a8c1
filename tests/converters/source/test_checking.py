"""A source is checked against its config, and tidied, whatever people's tools did to it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

import hubconv
from tests.support.files import cli, load_all, randn, refused, relative_error, save, save_shards, write
from tests.support.transformers_models import ask_in_this_process, build, output_of


@pytest.fixture(params=["with transformers", "without"])
def either_install(request, monkeypatch):
    """The catalogue must find the same by itself as it does with the library to ask."""
    ask = ask_in_this_process if request.param == "with transformers" else lambda *_: None
    monkeypatch.setattr("hubconv.job.source.ask_transformers", ask)


def source(kind="llama", edit=None, metadata=None, **settings):
    """Saves a tiny model, with its tensors edited and these settings laid over its config."""
    model = build(kind)
    model.save_pretrained("source")
    tensors = load_all("source")
    save("source/model.safetensors", edit(tensors) if edit else tensors, metadata or {"format": "pt"})
    write("source/config.json", {**json.loads(Path("source/config.json").read_text()), **settings})
    return model


def without(pattern):
    return lambda tensors: {name: each for name, each in tensors.items() if not re.search(pattern, name)}


def renamed(pattern, replacement):
    return lambda tensors: {re.sub(pattern, replacement, name): each for name, each in tensors.items()}


def assert_converts_rightly(model, where="source", **options):
    """Gives the notes."""
    (output,) = hubconv.convert(where, "int8", output="out", **options).outputs
    loaded, report = type(model).from_pretrained("out", output_loading_info=True)
    assert not report["missing_keys"]
    assert 0 < relative_error(output_of(loaded), output_of(model)) < 0.05
    return " ".join(output.notes)


def test_an_optional_tower_is_not_said_to_be_unused(monkeypatch):
    monkeypatch.setattr("hubconv.job.source.ask_transformers", lambda *_: None)
    notes = assert_converts_rightly(source("gemma4"))
    assert "does not know this model's vision_config, so it did not check model." in notes
    assert "does not use" not in notes


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("llama", "model.norm.weight"),
        ("llama", "lm_head.weight"),
        ("llama", "model.layers.1.self_attn.k_proj.weight"),
        ("qwen2", "model.layers.0.self_attn.q_proj.bias"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w3.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.gate.weight"),
        ("qwen3_5_text", "model.layers.0.linear_attn.dt_bias"),
        ("llava", "language_model.model.layers.1.mlp.up_proj.weight"),
        ("llava", "multi_modal_projector.linear_1.weight"),
        ("t5", "decoder.block.1.layer.2.DenseReluDense.wo.weight"),
        ("vit", "vit.encoder.layer.1.attention.attention.key.weight"),
        ("bert", "cls.predictions.transform.dense.weight"),
    ],
)
def test_a_missing_tensor_is_named(model_type, name, either_install):
    source(model_type, without(re.escape(name)))
    refused(f"lacks {re.escape(name)}, which")


@pytest.mark.parametrize("target", ["fp8", "nvfp4", "bf16", "safetensors", "png", "gguf:q8_0", "fp8-plain"])
def test_every_target_checks_and_native_does_not(target, either_install):
    source(edit=without(r"layers\.1\."))
    refused("lacks model.layers.1.*--for native", to=target)
    assert hubconv.convert("source", "bf16", loader="native").outputs


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        (
            "llama",
            {"vocab_size": 100},
            r"embed_tokens.weight is \[96, 64\], where it implies \[100, 64\] by vocab_size",
        ),
        ("llama", {"num_key_value_heads": 4}, "k_proj.weight is .* by num_key_value_heads"),
        ("llama", {"num_key_value_heads": 1, "head_dim": None}, "k_proj.weight is .* by num_key_value_heads"),
        ("llama", {"num_hidden_layers": 10**9}, "lacks model.layers.2"),
        ("llama", {"attention_bias": True}, r"lacks model.layers.0.self_attn.\w_proj.bias"),
        ("mixtral", {"num_local_experts": 2, "num_experts": 2}, "gate.weight is .* by num_local_experts"),
        ("vit", {"id2label": {"0": "cat"}}, "classifier.* by num_labels"),
    ],
)
def test_a_shape_that_the_config_does_not_imply_is_named(model_type, settings, message, either_install):
    source(model_type, **settings)
    refused(message)


@pytest.mark.usefixtures("_library_in_this_process")
def test_an_index_that_omits_a_shard_and_its_remedy():
    model = source()
    tensors = load_all("source")
    Path("source/model.safetensors").unlink()
    index = save_shards("source", tensors, 3) / "model.safetensors.index.json"
    listed = json.loads(index.read_text())["weight_map"]
    write(index, {"weight_map": {name: file for name, file in listed.items() if "00002-of" not in file}})
    refused("index does not list model-00002-of-00003.safetensors: restore the index, or delete it")
    index.unlink()
    assert_converts_rightly(model)


def test_the_remedy_for_a_missing_head_works():
    model = source(edit=without("lm_head"))
    refused('set "architectures" to ."LlamaModel".')
    source(edit=without("lm_head"), architectures=["LlamaModel"])
    assert_converts_rightly(model.model)


@pytest.mark.parametrize(
    ("pattern", "wrapper"),
    [
        ("^", "_orig_mod."),
        ("^", "module."),
        ("^", "module._orig_mod."),
        ("^", "base_model.model."),
        ("^", "model."),
        ("^", "student.net."),
        (r"(?<=layers\.\d\.)", "_checkpoint_wrapped_module."),
        (r"(?<=q_proj\.)", "base_layer."),
    ],
)
@pytest.mark.parametrize("model_type", ["llama", "llava"])
def test_what_wrappers_leave_in_names_is_removed(model_type, pattern, wrapper, either_install):
    assert "It was removed" in assert_converts_rightly(source(model_type, renamed(pattern, wrapper)))
    assert hubconv.verify("out", "source").ok


@pytest.mark.usefixtures("_library_in_this_process")
def test_a_model_beside_other_modules_in_a_wrapper_is_refused():
    source(edit=lambda tensors: {**renamed("^", "policy.")(tensors), "v_head.weight": randn(1, 64)})
    refused("under the prefix policy., where LlamaForCausalLM does not look")


def test_a_lora_that_was_saved_inside_the_model_is_refused():
    source(edit=lambda tensors: {**tensors, "model.layers.0.mlp.up_proj.lora_A.default.weight": randn(2, 64)})
    refused("never merged")


def test_checkpoints_without_a_prefix_a_head_or_a_pooler_convert(either_install):
    bare = source(edit=lambda tensors: renamed(r"^model\.", "")(without("lm_head")(tensors))).model
    assert "those of a LlamaModel" in assert_converts_rightly(bare)
    assert "LlamaModel.from_pretrained" in Path("out/README.md").read_text()
    source(
        "bert", lambda tensors: renamed(r"^bert\.", "")(without("cls")(tensors)), architectures=["BertModel"]
    )
    assert hubconv.convert("source", "fp8", output="bert").outputs


def test_an_encoder_saved_with_the_whole_models_config_converts(either_install):
    source("t5", without("decoder|lm_head"))
    (output,) = hubconv.convert("source", "fp8", output="out").outputs
    assert "those of a T5EncoderModel" in " ".join(output.notes)


def test_old_spellings_and_either_tied_tensor_will_do(either_install):
    old = source("bert", lambda tensors: renamed("LayerNorm.weight", "LayerNorm.gamma")(tensors))
    assert_converts_rightly(old)
    model = build("llama", tie_word_embeddings=True)
    model.save_pretrained("tied")
    save(
        "tied/model.safetensors", renamed("model.embed_tokens", "lm_head")(load_all("tied")), {"format": "pt"}
    )
    assert_converts_rightly(model, "tied", overwrite=True)


def test_a_language_model_of_another_type_under_a_tower_is_known(either_install):
    config = build("llava").config.to_dict()
    config["text_config"] = build("gpt_neox").config.to_dict()
    model = hf.LlavaForConditionalGeneration(hf.LlavaConfig.from_dict(config)).eval()
    model.save_pretrained("source")
    assert_converts_rightly(model)
    assert any(name.endswith("query_key_value.weight_scale") for name in load_all("out"))


@pytest.mark.parametrize(
    ("model_type", "edit", "settings", "note"),
    [
        (
            "qwen3",
            None,
            {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
            "does not use .*_norm",
        ),
        ("llama", None, {"num_hidden_layers": 1}, "does not use model.layers.1"),
        (
            "qwen2",
            None,
            {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
            "does not use .*bias",
        ),
        ("llama", None, {"auto_map": {"AutoModelForCausalLM": "mine.Mine"}}, "model code of its own"),
        ("llama", None, {"architectures": ["GraniteForCausalLM"]}, "converted as a llama"),
        ("llava", without("vision_tower|multi_modal"), {}, "no weights for vision_tower"),
    ],
)
def test_a_repo_that_computes_something_else_says_so(model_type, edit, settings, note, either_install):
    source(model_type, edit, **settings)
    (output,) = hubconv.convert("source", "fp8", output="out").outputs
    assert re.search(note, " ".join(output.notes))


def test_further_weights_beside_the_model_are_copied_or_mentioned():
    source()
    torch.save({"voice": randn(4)}, "source/spk_dict.pt")
    save("source/medusa_heads.safetensors", {"head.weight": randn(4, 4)})
    (output,) = hubconv.convert("source", "bf16", output="out").outputs
    assert "left out: medusa_heads.safetensors." in " ".join(output.notes)
    assert Path("out/spk_dict.pt").exists()


def test_own_code_that_builds_another_model_is_cast_and_not_quantized():
    source("bert", without("position_embeddings"), auto_map={"AutoModel": "jina.JinaBertModel"})
    refused("own code builds another model.*--to bf16")
    assert hubconv.convert("source", "bf16", output="out").outputs


def test_mlx_is_refused_where_it_changes_tensors_and_stays_marked():
    source("qwen3_5_text", metadata={"format": "mlx"})
    refused("saved by MLX")
    hubconv.convert("source", "bf16", loader="native", output="cast")
    refused("saved by MLX", "cast")
    assert_converts_rightly(source("llama", metadata={"format": "mlx"}))


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "fp8", "mxfp4"])
def test_leftover_quantization_settings_are_dropped(method):
    model = source(quantization_config={"quant_method": method, "bits": 4})
    assert "no tensor is quantized" in assert_converts_rightly(model)
    hubconv.convert("source", "safetensors", output="copy")
    assert "quantization_config" not in Path("copy/config.json").read_text()


def test_settings_that_change_what_full_precision_weights_compute_are_not_dropped():
    source(quantization_config={"quant_method": "bitnet", "quantization_mode": "online"})
    refused("by bitnet")


@pytest.mark.parametrize("folder", ["checkpoint-500", "original", "merged"])
def test_weights_in_another_folder_are_offered(folder):
    model = build("llama")
    model.save_pretrained(f"source/{folder}")
    write("source/tokenizer.json", "{}")
    refused(f"--component {folder}", to="int8")
    assert_converts_rightly(model, component=folder)
    assert Path("out/tokenizer.json").exists()


def test_weights_under_another_name_are_the_configs_model():
    model = source()
    Path("source/model.safetensors").rename("source/my-llama.safetensors")
    assert_converts_rightly(model)


def test_a_repo_of_exports_says_what_it_holds():
    write("source/onnx/model.onnx", "graph")
    refused("only in a form that hubconv does not read .onnx/model.onnx")


def test_a_catalogued_model_needs_no_torch():
    source("gpt_neox")
    program = "import sys, hubconv; hubconv.convert('source', 'fp8'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert torch.float8_e4m3fn in {each.dtype for each in load_all("source-FP8").values()}


def test_a_type_that_nothing_knows_says_what_would_help():
    source("gpt_neox", model_type="from_the_future")
    result = cli("convert", "source", "--to", "fp8")
    assert result.returncode == 1
    assert re.search("pip install -U transformers.*--family", " ".join(result.stderr.split()))


def test_a_trainers_pickle_with_the_model_as_an_attribute_converts():
    model = source()
    state = renamed("^", "model.")(load_all("source"))
    Path("source/model.safetensors").unlink()
    torch.save({"epoch": 3, "state_dict": state}, "source/pytorch_model.bin")
    assert_converts_rightly(model)
