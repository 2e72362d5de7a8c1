"""SmolLM2, read from the real Hub and judged by transformers."""

import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.hub import ALICE
from tests.support.files import cli, snippets

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def outputs(real_environment, tmp_path_factory):
    """fp8, and an exact copy to compare it with, from one read."""
    folder = tmp_path_factory.mktemp("smollm2")
    result = cli(
        "convert", MODEL, "--to", "fp8", "--to", "safetensors", "-o", folder, "--json", env=real_environment
    )
    assert result.returncode == 0, result.stderr
    return {output["target"]: Path(output["path"]) for output in json.loads(result.stdout)["outputs"]}


@torch.no_grad()
def log_probabilities(folder, tokens):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits[0].log_softmax(-1)


def test_fp8_stays_within_kl_0_02(outputs):
    prose = (Path(__file__).parent / "support" / "prose.txt").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(outputs["fp8"])(prose, return_tensors="pt").input_ids[:, :1024]
    assert tokens.numel() == 1024
    original, converted = (log_probabilities(outputs[name], tokens) for name in ("safetensors", "fp8"))
    kl = (original.exp() * (original - converted)).sum(-1).mean().item()
    print(f"KL {kl:.4f}")
    assert 0 < kl <= 0.02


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
