"""What `--imatrix` does to a conversion to safetensors, and where it is refused."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf

import hubconv
from tests.support.files import contents, llama_folder, load_all, ltx2, refused, save
from tests.support.importance import uneven, write_imatrix
from tests.support.llama_cpp import save_model

INPUTS = {"attn_q": "self_attn.q_proj", "ffn_down": "mlp.down_proj"}


def write_small_imatrix(seed=0):
    return write_imatrix(Path("imatrix.gguf"), {"blk.0.ffn_up": uneven(64, seed=seed)})


@pytest.mark.parametrize("to", ["fp8", "int8", "w8a8", "fp8-block"])
def test_transformers_loads_weights_with_a_lower_weighted_error(to):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    original = save_model("source", "llama", **sizes).model.layers[0]
    sums = {role: uneven(256, seed=seed) for seed, role in enumerate(INPUTS)}
    imatrix = write_imatrix(Path("imatrix.gguf"), {f"blk.0.{role}": each for role, each in sums.items()})

    def weighted_errors(folder, **options):
        [output] = hubconv.convert("source", to, output=folder, **options).outputs
        model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model(input_ids=torch.tensor([[3]]))
        errors = []
        for role, name in INPUTS.items():
            difference = (
                model.model.layers[0].get_submodule(name).weight - original.get_submodule(name).weight
            )
            errors.append((difference.square() * torch.from_numpy(sums[role])).sum())
        return torch.stack(errors), output.notes

    plain, _ = weighted_errors("plain")
    searched, notes = weighted_errors("searched", imatrix=imatrix)
    assert (searched < plain).all()
    # A block's one scale serves 128 rows, so it gains less than a row's.
    assert searched.sum() < plain.sum() * (0.95 if to == "fp8-block" else 0.7)
    assert len([note for note in notes if "got the plain fit" in note]) == 1
    assert hubconv.verify("searched", "source").problems == []
    without_entry = "model.layers.0.mlp.up_proj.weight_scale"
    assert torch.equal(load_all("searched")[without_entry], load_all("plain")[without_entry])


def test_the_fingerprint_covers_the_importance(upstream, hub):
    def fingerprint(**options):
        hubconv.convert("lab/model", "fp8", output="out", overwrite=True, **options)
        return json.loads(Path("out/hubconv.json").read_text())["outputs"][0]["key"]

    first = fingerprint(imatrix=write_small_imatrix())
    hub.add("lab/data", {"imatrix.gguf": Path("imatrix.gguf").read_bytes()})
    assert fingerprint(imatrix="hf://lab/data/imatrix.gguf") == first
    assert len({first, fingerprint(), fingerprint(imatrix=write_small_imatrix(seed=1))}) == 3


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("nvfp4", {"scale_search": False}, "--imatrix guides the search .* --scale-search is turned off"),
        ("fp8", {"loader": "native"}, "fp8 for native does not use an importance matrix"),
        ("fp8,int8", {"source": "denoiser.safetensors"}, "fp8 for comfyui does not use an importance matrix"),
    ],
)
def test_an_importance_that_would_be_ignored_is_refused(to, options, message):
    llama_folder("source")
    save("denoiser.safetensors", ltx2())
    refused(message, to=to, imatrix=write_small_imatrix(), **options)


def test_a_target_goes_without_the_matrix_if_another_uses_it():
    save_model("source", "llama")
    # GGUF takes the entries that fit, and does not count the layers.
    imatrix = write_imatrix(Path("imatrix.gguf"), {f"blk.{layer}.ffn_up": uneven(64) for layer in range(3)})
    refused("made for another model", imatrix=imatrix)
    gguf, fp8 = hubconv.convert("source", "gguf:q4_0,fp8", imatrix=imatrix, output="both").outputs
    assert any("without the importance matrix. imatrix.gguf measures 3 layers" in note for note in fp8.notes)
    assert "--imatrix" in (gguf.path / "README.md").read_text()
    assert "--imatrix" not in (fp8.path / "README.md").read_text()
    hubconv.convert("source", "fp8", output="plain")
    assert contents(fp8.path)["model.safetensors"] == contents("plain")["model.safetensors"]
