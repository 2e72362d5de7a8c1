"""Each kind of bad input gets one clear error, and leaves the disk as it was."""

import json
import random
import shutil
from pathlib import Path

import pytest
import safetensors
import torch

import hubconv
from hubconv import HubconvError, UsageError
from tests.support.files import blocks, llama_folder, ltx2, randn, refused, save, save_shards, write

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n"


def raw_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, stop, shape=None, dtype="U8"):
    return {
        "dtype": dtype,
        "shape": [stop - start] if shape is None else shape,
        "data_offsets": [start, stop],
    }


MALFORMED = {
    "truncated": [b"", b"\1\2", raw_file({"a": entry(0, 4)}, b"12"), raw_file({"a": entry(0, 4)})[:20]],
    "LFS pointer.*git lfs pull": [POINTER.encode(), POINTER.replace("\n", "\r\n").encode()],
    "not a safetensors file": [b"<!DOCTYPE html><html>", b"PK\3\4" + b"\xff" * 20],
    "after its last tensor": [raw_file({"a": entry(0, 1)}, b"12")],
    "overlaps": [raw_file({"a": entry(0, 2), "b": entry(1, 3)}, b"123"), raw_file({"a": entry(1, 2)}, b"12")],
    "duplicate key": [raw_file(b'{"a": 1, "a": 2}')],
    "unknown dtype": [raw_file({"a": entry(0, 1, dtype=dtype)}, b"1") for dtype in ("F7", ["U8"])],
    "invalid shape": [
        raw_file({"a": entry(0, 1, shape)}, b"1") for shape in ([-1, -1], [1.0], [True], [1] * 99)
    ],
    "do not fit its shape": [raw_file({"a": entry(0, 1, [1 << 60, 1 << 60])}, b"1")],
    "damaged header": [raw_file(text) for text in (b"[]", b"{", b"\xff", b"[" * 100_000, b'{"\\ud800": {}}')],
    "metadata": [raw_file({"__metadata__": {"a": 1}})],
}


@pytest.mark.parametrize(
    ("message", "content"),
    [(m, c) for m, cases in MALFORMED.items() for c in cases],
    ids=lambda v: str(v)[:24],
)
def test_malformed_files(message, content):
    refused(f"bad.safetensors .*{message}", write("bad.safetensors", content))


def test_no_damaged_header_passes_that_the_real_library_rejects():
    intact = save("intact.safetensors", {"a": randn(2, 3), "b": torch.arange(4)}, {"k": "v"}).read_bytes()
    rng = random.Random(0)
    verdicts = set()
    for _ in range(300):
        damaged = bytearray(intact)
        damaged[rng.randrange(len(intact) - 44)] = rng.choice(b'0123456789,"[]{}-. \xff')
        try:
            hubconv.convert(write("f.safetensors", bytes(damaged)), "safetensors", dry_run=True)
        except HubconvError:
            verdicts.add("refused")
        else:
            verdicts.add(len(safetensors.deserialize(bytes(damaged))))
    assert verdicts == {"refused", 2}


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard(with_index):
    save_shards("source", blocks(4), 3)
    Path("source/model-00002-of-00003.safetensors").unlink()
    if not with_index:
        Path("source/model.safetensors.index.json").unlink()
    refused("needs model-00002-of-00003.safetensors")


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "../secret.safetensors"}, "points outside"),
        ({"a": "/etc/secret.safetensors"}, "points outside"),
        ({"a": "..\\secret.safetensors"}, "points outside"),
        ({"ghost": "model-00001-of-00002.safetensors"}, "lists ghost"),
        ({"a": ["x"]}, "no valid weight_map"),
        ([], "no valid weight_map"),
    ],
)
def test_a_bad_index(weight_map, message):
    write(save_shards("source", blocks(), 2) / "model.safetensors.index.json", {"weight_map": weight_map})
    refused(message)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", "config.json is not usable JSON"),
        ("config.json", '{"a":' * 200 + "1" + "}" * 200, "nests deeper"),
        ("config.json", " " * 17_000_000, "over the limit"),
        ("tokenizer.json", POINTER, "tokenizer.json is a Git LFS pointer"),
        ("config.json", {"model_type": "llama", "quantization_config": {"bits": 4}}, "already quantized"),
    ],
    ids=range(5),
)
def test_bad_files_beside_the_weights(name, content, message):
    write(llama_folder("source") / name, content)
    refused(message)


@pytest.mark.parametrize("target", ["fp8", "fp8-plain", "bf16"])
def test_a_source_that_is_already_quantized(target):
    unknown = {name: tensor.to(torch.float8_e4m3fnuz) for name, tensor in ltx2().items()}
    save("small.safetensors", unknown)
    refused("already quantized .*full-precision original", "small.safetensors", target)


def test_sources_with_nothing_to_convert():
    refused("does not exist", "./nowhere")
    refused("does not exist", "models/typo.safetensors")
    write("source/photo.png", "x")
    refused("has no weights")
    refused("nearly all convolutions", save("cnn.safetensors", {"conv.weight": randn(32, 32, 3, 3)}))
    refused("no Linear layer.*adapter", save("lora.safetensors", {"blocks.0.lora_A.weight": randn(32, 64)}))
    refused("Most matrices.*experts.w", save("moe.safetensors", {**blocks(), "experts.w": randn(8, 64, 64)}))


def test_a_convolutional_transformers_model_is_not_cast_to_unscaled_fp8_unasked():
    save("source/model.safetensors", {"stages.0.convolution.weight": randn(64, 64, 3, 3)})
    write("source/config.json", {"model_type": "resnet"})
    refused("nearly all convolutions", to="fp8-plain")
    assert hubconv.convert("source", "fp8-plain", loader="native").outputs[0].error.relative > 0


def test_options_that_do_not_fit_the_source():
    llama_folder("source")
    refused("--keep nothing matches no tensor", keep=["*.up_proj", "nothing"])
    refused("--exclude nothing matches no tensor", exclude="nothing")
    refused("Narrow --keep", keep="*")
    refused("No tensor .* is left", to="bf16", exclude="*")
    refused("garbage from the weights file alone", output="x.safetensors")
    refused("transformers has no such format. It works with --for native", to="fp8-e5m2")
    refused("no component vae", component="vae")
    refused("other.safetensors is not in source", file="other.safetensors")
    refused("not a family file .*linaer", family=write("f.toml", 'title = "x"\nlinaer = []'))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "fp7"}, "no target called 'fp7'"),
        ({"to": []}, "No target was chosen"),
        ({"source": " "}, "The source is empty"),
        ({"loader": "vlm"}, "no loader called 'vlm'"),
        ({"max_shard_size": "big"}, "'big' is not a size"),
        ({"max_shard_size": 0}, "max_shard_size: Input should be greater than 0"),
        ({"family": "nothing"}, "no family or file called nothing"),
        ({"revision": "main"}, "--revision does not apply"),
        ({"file": "a", "component": "b"}, "--file and --component both choose"),
        ({"to": ["fp16", "fp32"], "output": "x.safetensors"}, "do not fit in one file"),
        ({"output": "x.gguf"}, "--output must end in .safetensors"),
    ],
    ids=str,
)
def test_wrong_usage(options, message):
    llama_folder("source")
    refused(message, kind=UsageError, **options)


def test_an_output_that_exists():
    llama_folder("source")
    write("out/notes.txt", "mine")
    refused("already exists.*--overwrite")
    refused("already exists", to="bf16", output=write("x.safetensors", "mine"))
    refused("is a file where a folder must go", output="out/notes.txt", overwrite=True)


def test_an_output_that_is_the_source():
    llama_folder("source")
    Path("alias").symlink_to("source")
    for output in ("source", "alias", "source/model.safetensors", "alias/../alias/model.safetensors"):
        refused("would overwrite the source", to="fp16", output=output, overwrite=True)
    refused("would overwrite the source", "source/model.safetensors", output="source", overwrite=True)


def test_too_little_disk(monkeypatch):
    llama_folder("source")
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10_000))
    refused("too little disk space.*10.0 kB is free")
