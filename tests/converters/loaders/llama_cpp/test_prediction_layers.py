"""Layers for multi-token prediction, which transformers does not build, so that the tests add them."""

import json
from pathlib import Path

import pytest
import torch

import hubconv
from tests.support.files import load_all, save, write
from tests.support.language_models import CASES, error_in_llama_cpp
from tests.support.llama_cpp import fields_of, save_model, tensors_of
from tests.support.prediction_layers import add_prediction_layer

pytestmark = pytest.mark.usefixtures("_library_in_this_process")


def converted():
    (output,) = hubconv.convert("source", "gguf:f32", output="out.gguf").outputs
    return " ".join(output.notes)


@pytest.mark.parametrize("case", ["qwen3_5_text", "qwen3_5_moe", "glm4_moe", "glm_moe_dsa"])
def test_llama_cpp_loads_the_layer_and_computes_as_before(case):
    model = save_model("source", CASES[case][0], **CASES[case][1])
    add_prediction_layer("source")
    assert "draft-mtp" in converted()
    fields = {key.partition(".")[2]: value for key, value in fields_of("out.gguf").items()}
    assert (fields["block_count"], fields["nextn_predict_layers"]) == (3, 1)
    assert error_in_llama_cpp("out.gguf", model) < 2e-3
    assert hubconv.verify("out.gguf", "source").problems == []


def test_qwens_layer_is_changed_as_its_other_layers_are():
    save_model("source", "qwen3_5_text", **CASES["qwen3_5_text"][1])
    add_prediction_layer("source")
    converted()
    stored = {name: torch.tensor(tensor.data) for name, tensor in tensors_of("out.gguf").items()}
    assert torch.equal(
        stored["blk.2.nextn.hnorm.weight"], load_all("source")["mtp.pre_fc_norm_hidden.weight"] + 1
    )
    copies = [name for name in stored if name.startswith("blk.1.")]
    assert all(torch.equal(stored[name], stored[name.replace("blk.1", "blk.2")]) for name in copies)


@pytest.mark.parametrize("case", ["qwen3_next", "deepseek_v3"])
def test_layers_that_older_builds_reject_get_a_file_of_their_own(case):
    model = save_model("source", CASES[case][0], **CASES[case][1])
    add_prediction_layer("source")
    (output,) = hubconv.convert("source", "gguf:f32", output="out").outputs
    assert [file.path for file in output.files] == ["source-F32.gguf", "mtp-source-F32.gguf"]
    assert error_in_llama_cpp("out/source-F32.gguf", model) < 2e-3
    blocks = {name.split(".")[1] for name in tensors_of("out/mtp-source-F32.gguf") if name.startswith("blk.")}
    assert blocks == {"2"}
    assert "llama-completion -m source-F32.gguf" in Path("out/README.md").read_text(encoding="utf-8")
    assert hubconv.verify("out", "source").problems == []
    assert "give a folder" in converted()


def test_an_output_of_the_first_release_verifies_without_the_layer():
    save_model("source", "qwen3_5_text", **CASES["qwen3_5_text"][1])
    hubconv.convert("source", "gguf:f32", output="out")
    add_prediction_layer("source")
    assert "missing from the output" in " ".join(hubconv.verify("out", "source").problems)
    receipt = json.loads(Path("out/hubconv.json").read_text())
    del receipt["outputs"][0]["contents"]
    write("out/hubconv.json", receipt)
    assert hubconv.verify("out", "source").problems == []


def test_an_incomplete_layer_is_left_out():
    model = save_model("source", "qwen3_5_text", **CASES["qwen3_5_text"][1])
    add_prediction_layer("source")
    save("source/model.safetensors", {n: t for n, t in load_all("source").items() if n != "mtp.fc.weight"})
    assert "left out, since they are incomplete" in converted()
    assert error_in_llama_cpp("out.gguf", model) < 2e-3
