"""SmolLM2, read from the real Hub and judged by transformers."""

import json
import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from transformers import AutoTokenizer

from benchmarks import ggml, quality
from hubconv_core.kernels.gguf import quantize
from tests.hub import ALICE
from tests.support.files import cli, load_all, snippets
from tests.support.llama_cpp import MIXED_TEXT, PROSE, run, tokenize, types_of
from tests.support.programs import program

pytestmark = pytest.mark.network

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def outputs(real_environment, tmp_path_factory):
    """Each quantized form, and an exact copy to compare them with, from one read."""
    folder = tmp_path_factory.mktemp("smollm2")
    result = cli(
        "convert",
        MODEL,
        "--to",
        "fp8,int8,nvfp4,w4a16,safetensors",
        "-o",
        folder,
        "--json",
        env=real_environment,
    )
    assert result.returncode == 0, result.stderr
    return {output["target"]: Path(output["path"]) for output in json.loads(result.stdout)["outputs"]}


@pytest.mark.parametrize(
    ("target", "limit"), [("fp8", 0.02), ("int8", 0.005), ("nvfp4", 0.2), ("w4a16", 0.3)]
)
def test_kl_in_transformers(outputs, target, limit):
    assert 0 < quality.divergence(outputs["safetensors"], outputs[target]) <= limit


def test_nvfp4_weights_have_an_snr_of_21_6_db(outputs):
    (record,) = json.loads((outputs["nvfp4"] / "hubconv.json").read_text())["outputs"]
    assert -20 * np.log10(record["error"]["relative"]) >= 21.6


def test_the_copy_matches_the_hubs_tensors(outputs, real_environment):
    result = cli("verify", outputs["safetensors"], "--json", env=real_environment)
    assert json.loads(result.stdout) == {
        "ok": True,
        "problems": [],
        "files": 8,
        "tensors": 272,
        "compared": True,
    }


def test_a_pushed_model_loads_by_its_id_with_the_cards_snippet(outputs, hub):
    hub.add(MODEL, outputs["safetensors"])
    result = cli("convert", MODEL, "--to", "fp8", "--push", env={**os.environ, "HF_TOKEN": ALICE})
    assert f"Published to {hub.url}/alice/SmolLM2-135M-Instruct-FP8" in result.stderr
    files = hub.repos["alice/SmolLM2-135M-Instruct-FP8"].files
    assert files["model.safetensors"] == (outputs["fp8"] / "model.safetensors").read_bytes()
    exec(snippets(files["README.md"].decode())[0], scope := {})
    tokenizer = AutoTokenizer.from_pretrained(scope["model_id"])
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    assert "Paris" in tokenizer.decode(scope["model"](**prompt).logits[0, -1].topk(2).indices)


@pytest.mark.parametrize("dtype", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_k_quants_err_no_more_than_ggmls_on_real_weights(outputs, dtype):
    tensors = load_all(outputs["safetensors"])
    for name in (
        "embed_tokens",
        "layers.0.self_attn.q_proj",
        "layers.11.mlp.down_proj",
        "layers.29.mlp.up_proj",
    ):
        values = tensors[f"model.{name}.weight"].float().flatten()[: 256 * 301].reshape(-1, 256).numpy()
        values[0] = 0
        values[1] = 0.5
        values[2] = -0.25
        values[3, :32] = 0
        outs = quantize(values.ravel(), dtype)[0], ggml.quantize(program("llama-quantize"), values, dtype)
        ours, theirs = (
            gguf.dequantize(out.ravel(), gguf.GGMLQuantizationType[dtype]).reshape(-1, 256) - values
            for out in outs
        )
        assert np.linalg.norm(ours) <= 1.01 * np.linalg.norm(theirs)
        assert np.linalg.norm(ours[:3]) <= 1.01 * np.linalg.norm(theirs[:3])


@pytest.fixture(scope="module")
def ggufs(real_environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    result = cli("convert", MODEL, "--to", "gguf:f16,gguf:q4_k_m", "-o", folder, env=real_environment)
    assert result.returncode == 0, result.stderr
    return [folder / f"SmolLM2-135M-Instruct-{dtype}.gguf" for dtype in ("F16", "Q4_K_M")]


def test_llama_cpp_tokenizes_as_the_original_does(outputs, ggufs):
    text = f"<|im_start|>user\n{MIXED_TEXT}<|im_end|>"
    assert tokenize(ggufs[1], text) == AutoTokenizer.from_pretrained(outputs["fp8"])(text).input_ids


def test_llama_cpp_answers_and_stops(ggufs):
    question = (
        "-p",
        "Name the capital of France in one word.",
        "-cnv",
        "-st",
        "--temp",
        0,
        "-n",
        60,
        "-c",
        512,
    )
    answer = run("llama-completion", "-m", ggufs[1], *question, stdin=subprocess.DEVNULL).stdout
    assert "Paris" in answer
    assert "[end of text]" in answer


def test_q4_k_m_is_as_close_to_f16_as_llama_quantizes(ggufs):
    wide, ours = ggufs
    run("llama-quantize", wide, "theirs.gguf", "Q4_K_M", 2)
    assert types_of(ours) == types_of("theirs.gguf")
    kl, theirs = ggml.divergences(wide, [ours, Path("theirs.gguf")], PROSE, 2)
    assert 0 < kl <= 1.05 * theirs
