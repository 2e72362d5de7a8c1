"""PyTorch pickles as sources."""

import os
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hubconv
from hubconv_core.formats import torch_pickle
from tests.support import transformers_models
from tests.support.files import assert_same_tensors, blocks, load_all, randn, refused, write

FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def pickled(path, content, *, zipped=True):
    Path(path).parent.mkdir(exist_ok=True)
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    return path


def awkward():
    whole = randn(40, 30)
    views = {"tied": whole, "rows": whole[7:9], "transposed": whole.T, "columns": whole[:, 3::2]}
    others = {"ids": torch.arange(5).expand(3, 5), "empty": torch.zeros(0, 2), "scalar": torch.tensor(1.5)}
    return {"whole": whole, **views, **others, "on": torch.tensor([True]), "p": torch.nn.Parameter(randn(3))}


@FORMATS
@pytest.mark.parametrize(
    ("name", "nest"),
    [
        ("a.pt", lambda state: state),
        ("a.CKPT", lambda state: {"state_dict": state, "epoch": 3, "ema": blocks()}),
        ("a.pth", lambda state: {"net": state, "step": 1}),
        ("a.bin", lambda state: {"model": {"module": state}}),
    ],
)
def test_views_ties_and_nesting(name, nest, zipped):
    hubconv.convert(pickled(name, nest(awkward()), zipped=zipped), "safetensors", output="out.safetensors")
    assert_same_tensors(load_file("out.safetensors"), {key: t.detach() for key, t in awkward().items()})
    assert hubconv.verify("out.safetensors", name).ok


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_a_sharded_repo_with_tied_weights_streams_from_the_hub(hub, model_type):
    model = transformers_models.build(model_type, tie_word_embeddings=True, vocab_size=4000)
    model.config.save_pretrained("source")
    state = model.state_dict()
    shard_of = {name: f"pytorch_model-0000{2 if '.1.' in name else 1}-of-00002.bin" for name in state}
    for file in set(shard_of.values()):
        pickled(f"source/{file}", {name: t for name, t in state.items() if shard_of[name] == file})
    repo = hub.add("lab/old", write("source/pytorch_model.bin.index.json", {"weight_map": shard_of}).parent)
    size = sum(map(len, repo.files.values()))
    hubconv.convert("lab/old", "safetensors", dry_run=True)
    assert hub.bytes_served() < size / 5
    hubconv.convert("lab/old", "safetensors", output="out")
    assert sum(tensor.nbytes for tensor in load_all("out").values()) < size
    assert not list(Path("out").glob("*.bin*"))
    assert torch.equal(*map(transformers_models.output_of, (type(model).from_pretrained("out"), model)))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("it-ran",)


@FORMATS
def test_a_pickle_that_would_run_code_is_refused_and_nothing_runs(zipped):
    pickled("evil.ckpt", {"state_dict": blocks(), "callback": Trap()}, zipped=zipped)
    refused(r"would run code \(\w+.mkdir\)", "evil.ckpt", "bf16")
    torch.load("evil.ckpt", weights_only=False)
    assert Path("it-ran").exists()


def test_pickles_that_cannot_be_trusted_to_give_the_right_bytes():
    intact = Path(pickled("a.pt", blocks())).read_bytes()
    refused("truncated", write("cut.pt", intact[:-200]), "bf16")
    refused("truncated", write("text.pt", "hello"), "bf16")
    refused(
        "no single state dict.*generator, critic",
        pickled("two.pt", {"generator": blocks(), "critic": blocks()}),
        "bf16",
    )
    refused(
        "not a pickle of plain tensors",
        pickled("huge.pt", {"x": torch.ones(1).expand(1 << 20, 1 << 20)}),
        "bf16",
    )
    for compression, message in ((zipfile.ZIP_DEFLATED, "is compressed"), (zipfile.ZIP_STORED, "damaged")):
        with zipfile.ZipFile("a.pt") as old, zipfile.ZipFile("rezipped.pt", "w", compression) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
        refused(message, "rezipped.pt", "bf16")


def test_without_torch_the_message_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(torch_pickle, "find_spec", lambda _: None)
    refused(r"pip install '\.\[torch\]'", pickled("a.pt", blocks()), "bf16")
