"""The folder that mlx-lm gets: its files, its config, the options, and the card."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import hubconv
from tests.support.files import cli, contents, load_all, refused, write
from tests.support.importance import write_imatrix
from tests.support.mlx_models import (
    bits_by_layer,
    build,
    distance,
    edit_config,
    logits_in_mlx,
    logits_in_transformers,
)

mlx_lm = pytest.importorskip("mlx_lm")


def convert(model_type="llama", to="mlx:4bit", dtype=torch.bfloat16, sizes=None, **options):
    model = build(model_type, **sizes or {}).to(dtype)
    model.save_pretrained("source")
    (output,) = hubconv.convert("source", to, output="out", **options).outputs
    return logits_in_transformers(model.float()), output


def config():
    return json.loads(Path("out/config.json").read_text())


def test_the_folder_is_as_mlx_lm_saves_one():
    Path("source").mkdir()
    write("source/tokenizer.json", "{}")
    write("source/chat_template.jinja", "{{ messages }}")
    _, output = convert(sizes={"intermediate_size": 128})
    assert output.loader == "mlx"
    settings = {"group_size": 64, "bits": 4, "mode": "affine"}
    assert config()["quantization"] == config()["quantization_config"] == settings
    assert safe_open("out/model.safetensors", "pt").metadata() == {"format": "mlx"}
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["weight_map"] == dict.fromkeys(load_all("out"), "model.safetensors")
    assert {"model.embed_tokens.scales", "lm_head.biases"} <= index["weight_map"].keys()
    assert Path("out/tokenizer.json").exists()
    assert Path("out/chat_template.jinja").read_text() == "{{ messages }}"
    card = Path("out/README.md").read_text()
    assert "library_name: mlx" in card
    assert "mlx_lm.generate --model ." in card


def test_shards_of_a_source_under_another_name_load():
    model = build("llama")
    model.save_pretrained("source")
    Path("source/model.safetensors").unlink()
    torch.save(model.state_dict(), "source/pytorch_model.bin")
    hubconv.convert("source", "mlx:8bit", output="out", max_shard_size=30_000)
    assert len(list(Path("out").glob("model-*.safetensors"))) > 1
    assert distance(logits_in_mlx("out"), logits_in_transformers(model)) < 0.03


@pytest.mark.parametrize(
    ("source", "stored"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.bfloat16), (torch.float16, torch.float16)],
)
def test_scales_and_norms_have_one_narrow_type(source, stored):
    convert("qwen3_5_text", dtype=source)
    floats = {name: each.dtype for name, each in load_all("out").items() if each.is_floating_point()}
    assert floats.pop("language_model.model.layers.0.linear_attn.A_log") == source
    assert set(floats.values()) == {stored}
    assert f"torch.{config()['dtype']}" == str(stored)


def test_a_cast_leaves_a_routers_bias_its_precision():
    convert("glm4_moe", to="bf16", dtype=torch.float32, loader="mlx")
    wide = [name for name, each in load_all("out").items() if each.dtype == torch.float32]
    assert wide == ["model.layers.1.mlp.gate.e_score_correction_bias"]


def test_a_layer_that_only_divides_by_32_gets_an_override():
    convert()
    own = {key: value for key, value in config()["quantization"].items() if isinstance(value, dict)}
    assert own == {f"model.layers.{n}.mlp.down_proj": {"group_size": 32, "bits": 4} for n in (0, 1)}


def test_a_layer_that_does_not_divide_stays_float_with_a_note():
    expected, output = convert(to="mlx:8bit", sizes={"intermediate_size": 40})
    assert "model.layers.0.mlp.down_proj" not in bits_by_layer("out")
    assert any("model.layers.0.mlp.down_proj.weight [64, 40]" in note for note in output.notes)
    assert distance(logits_in_mlx("out"), expected) < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 48}, "32, 64.* 128"),
        ({"group_size": 128}, "do not divide into groups of 128.*Leave --group-size out"),
        ({"keep": ["*"]}, "no layer left to quantize"),
        ({"output": "one.safetensors"}, "Give a folder to --output"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    build("llama").save_pretrained("source")
    refused(message, to="mlx:4bit", **options)


@pytest.mark.parametrize("pattern", ["*.experts.*.w2", "*.switch_mlp.down_proj"])
def test_keep_takes_the_names_of_the_source_and_of_mlx(pattern):
    convert("mixtral", keep=[pattern])
    stacks = {name.rpartition(".")[2] for name in bits_by_layer("out") if "switch_mlp" in name}
    assert stacks == {"gate_proj", "up_proj"}
    assert hubconv.verify("out", "source").problems == []


def test_an_importance_matrix_protects_each_experts_own_columns():
    import mlx.core as mx

    name = "model.layers.0.mlp.switch_mlp.up_proj"
    matters = np.arange(64) % 4 == np.arange(4)[:, None]
    write_imatrix("imatrix.gguf", {"blk.0.ffn_up_exps": np.where(matters, 1000.0, 1.0)})
    convert("qwen3_moe", to="fp32", loader="mlx")
    exact = np.array(mx.load("out/model.safetensors")[f"{name}.weight"])

    def error(folder, **options):
        hubconv.convert("source", "mlx:3bit", output=folder, **options)
        stored = mx.load(f"{folder}/model.safetensors")
        scales, biases = (stored[f"{name}.{kind}"].astype(mx.float32) for kind in ("scales", "biases"))
        decoded = np.array(mx.dequantize(stored[f"{name}.weight"], scales, biases, 64, 3))
        return (np.square(decoded - exact) * matters[:, None]).sum((1, 2))

    plain = error("plain")
    assert (error("weighted", imatrix="imatrix.gguf") < plain).all()
    assert (plain < error("unsearched", scale_search=False)).all()


@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3"])
def test_moved_axes_stream_from_the_hub(hub, model_type):
    convert(model_type)
    hub.add("lab/model", Path("source"))
    hubconv.convert("lab/model", "mlx:4bit", output="streamed")
    assert contents("streamed")["model.safetensors"] == contents("out")["model.safetensors"]


def test_the_config_names_no_code_of_the_repo():
    expected = logits_in_transformers(model := build("llama"))
    model.save_pretrained("source")
    write("source/own.py", "raise SystemExit")
    edit_config("source", model_file="own.py", auto_map={"AutoModelForCausalLM": "own.Model"})
    hubconv.convert("source", "fp32", loader="mlx", output="out")
    assert config().keys().isdisjoint(("model_file", "auto_map"))
    assert distance(logits_in_mlx("out"), expected) < 1e-4


def test_a_long_window_that_mlx_ignores_gets_a_note():
    _, output = convert("mistral")
    assert any("only up to 4,096 tokens" in note for note in output.notes)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("quantization", {"model.norm": {"group_size": 64, "bits": 4}}, "model.norm have scales"),
        ("quantization_config", {"bits": 8}, "differ"),
    ],
)
def test_verify_finds_a_config_that_does_not_fit_the_scales(key, change, message):
    convert()
    edit_config("out", **{key: config()[key] | change})
    assert any(message in problem for problem in hubconv.verify("out", "source").problems)


@pytest.mark.network
@pytest.mark.slow
def test_mlx_lm_generates_with_smollm2(real_environment):
    result = cli(
        "convert", "HuggingFaceTB/SmolLM2-135M-Instruct", "--to", "mlx", "-o", "out", env=real_environment
    )
    assert result.returncode == 0, result.stderr
    model, tokenizer = mlx_lm.load("out")
    assert mlx_lm.generate(model, tokenizer, "The capital of France is", max_tokens=1).strip() == "Paris"
