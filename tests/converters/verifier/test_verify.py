"""`verify` fails on each kind of damage, also when the receipt was made to match it."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

import hubconv
from tests.support.files import failing, llama_folder, load_all, randn, save, write

WEIGHT = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def output():
    hubconv.convert(llama_folder("source"), "fp8", output="out")


def problems(against="source"):
    result = hubconv.verify("out", against)
    assert result.ok == (not result.problems)
    return " ".join(result.problems)


def edit_receipt(change):
    receipt = json.loads(Path("out/hubconv.json").read_text())
    change(receipt)
    write("out/hubconv.json", receipt)


def tamper(change):
    tensors = {name: tensor.clone() for name, tensor in load_all("out").items()}
    change(tensors)
    data = save("out/model.safetensors", tensors).read_bytes()
    facts = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    edit_receipt(lambda receipt: receipt["outputs"][0]["files"][0].update(facts))


def test_an_intact_output_passes_and_says_whether_values_were_compared():
    tamper(lambda _: None)
    assert hubconv.verify("out", "source").model_dump() == {
        "ok": True,
        "problems": [],
        "files": 4,
        "tensors": 3,
        "compared": True,
    }
    assert not hubconv.verify("out/model.safetensors").compared


def test_damaged_files():
    write("out/tokenizer.json", "[]")
    Path("out/LICENSE").unlink()
    write("out/model.safetensors", Path("out/model.safetensors").read_bytes()[:-1])
    write("out/model-00001-of-00002.safetensors", "stale")
    for expected in (
        "tokenizer.json does not have the SHA-256",
        "LICENSE is missing",
        "truncated",
        "not in the receipt",
    ):
        assert expected in problems(None)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda t: t.pop("model.embed_tokens.weight"), "missing from the output: model.embed_tokens"),
        (lambda t: t.update(stray=randn(2)), "extra tensors that the source lacks: stray"),
        (
            lambda t: t[WEIGHT].view(torch.uint8)[7, 7].bitwise_xor_(2),
            f"{WEIGHT} in model.safetensors differs",
        ),
        (lambda t: t[f"{WEIGHT}_scale"][3].mul_(2), "differs"),
        (lambda t: t[f"{WEIGHT}_scale"][3].zero_(), "differs"),
        (lambda t: t.pop(f"{WEIGHT}_scale"), "differs"),
        (lambda t: t["model.embed_tokens.weight"].view(torch.uint8)[0, 0].bitwise_xor_(1), "differs"),
        (lambda t: t.update({"model.embed_tokens.weight": randn(64, 32)}), "but BF16 [32, 64] in the source"),
    ],
)
def test_damaged_tensors(change, expected):
    tamper(change)
    assert expected in problems()


def test_nan_is_found_without_the_source():
    tamper(lambda tensors: tensors[WEIGHT].view(torch.uint8)[0, 0].fill_(0x7F))
    assert "is not finite" in problems(None)


def test_another_model_is_not_the_source():
    assert "differs" in problems(llama_folder("other", seed=5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r.update(version=2), "newer hubconv"),
        (lambda r: r.update(outputs=[]), "lists no weights"),
        (
            lambda r: r["outputs"][0]["files"][0].update(path="../source/model.safetensors"),
            "leaves the output",
        ),
    ],
)
def test_unusable_receipts(change, message):
    edit_receipt(change)
    with failing(message):
        hubconv.verify("out")


def test_a_folder_without_a_receipt():
    with failing("has no receipt"):
        hubconv.verify("source")
