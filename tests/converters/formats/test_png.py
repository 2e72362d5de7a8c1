"""Weights as a picture, judged by Pillow in both directions."""

import io
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from safetensors.torch import load_file

import hubconv
from tests.hub import ALICE
from tests.support.files import (
    assert_same_tensors,
    blocks,
    cli,
    contents,
    load_all,
    randn,
    refused,
    relative_error,
    save,
    snippets,
    write,
)


def decode(png, manifest):
    """As other people's loaders do."""
    pixels = np.asarray(Image.open(png).convert("RGB")).reshape(-1, 3).astype(np.uint16)
    manifest = json.loads(Path(manifest).read_text())
    assert not pixels[:, 2].any()
    assert not pixels[manifest["total_parameters"] :].any()
    values = torch.from_numpy(
        (pixels[: manifest["total_parameters"], 0] << 8 | pixels[: manifest["total_parameters"], 1]).view(
            np.float16
        )
    )
    pieces = values.split([entry["numel"] for entry in manifest["params"]])
    return {
        entry["name"]: piece.reshape(entry["shape"])
        for entry, piece in zip(manifest["params"], pieces, strict=True)
    }


def back(source):
    hubconv.convert(source, "safetensors", output="back.safetensors", overwrite=True)
    return load_file("back.safetensors")


def halves(tensors):
    return {name: tensor.half() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "shapes", [[(1,)], [(8, 8)], [(7, 9), (0, 3), (2,)], [(1300, 1111), (5,), (900, 700)]], ids=str
)
def test_pillow_reads_ours_and_the_picture_alone_is_a_source(shapes):
    source = {f"t{n}": randn(*shape, dtype=torch.float32, seed=n) for n, shape in enumerate(shapes)}
    save("source/model.safetensors", source, {"steps": "9"})
    write("source/config.json", {"dit": {"dim": 8}, "train": {}})
    (output,) = hubconv.convert("source", "PNG", output="out").outputs
    assert_same_tensors(decode("out/model.png", "out/model_png.json"), halves(source))
    Image.open("out/model.png").verify()
    assert json.loads(Path("out/model_png.json").read_text())["cfg"] == {"dim": 8}
    assert output.error.worst["t0"] == pytest.approx(
        relative_error(source["t0"].half(), source["t0"]), rel=1e-3
    )
    assert hubconv.verify("out", "source").problems == []
    assert_same_tensors(back(write("alone/picture.PNG", Path("out/model.png").read_bytes())), halves(source))
    picture, thumbnail = (np.asarray(Image.open(f"out/{name}.png")) for name in ("model", "model_thumbnail"))
    step = -(-len(picture) // 256)
    assert np.array_equal(thumbnail, picture[::step, ::step])


def test_we_read_pillows_with_every_row_filter():
    smooth = (np.add.outer(np.arange(300), np.arange(300)) ** 1.3).astype(np.uint16)
    bits = np.where(
        np.arange(300)[:, None] % 50 < 35, smooth, np.random.default_rng(0).integers(0, 9, (300, 300))
    ).astype(np.uint16)
    Image.fromarray(np.stack([bits >> 8, bits & 255, bits * 0], -1).astype(np.uint8)).save(
        "model.png", optimize=True
    )
    params = [{"name": "w", "shape": [300, 300], "numel": 90000}]
    write(
        "model_png.json",
        {"cfg": {}, "params": params, "total_parameters": 90000, "side": 300, "dtype": "float16"},
    )
    for source in (".", "model.png"):
        assert_same_tensors(back(source), {"w": torch.from_numpy(bits.view(np.float16))})


def resaved(image, *, keep_text=False, **options):
    text = PngImagePlugin.PngInfo()
    for key, value in Image.open("out/model.png").text.items() if keep_text else ():
        text.add_text(key, value)
    image.save("out/model.png", **{"format": "PNG", "pnginfo": text, **options})


def through_jpeg(image):
    image.save(buffer := io.BytesIO(), "JPEG", quality=100)
    return Image.open(buffer)


def one_pixel_changed(image):
    image.putpixel((3, 3), (1, 2, 0))
    return image


@pytest.mark.parametrize("keep_text", [False, True])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda image: image.resize((50, 50)), "was resized"),
        (through_jpeg, "recompressed.*blue"),
        (lambda image: image.quantize(), "recompressed.*RGB"),
        (one_pixel_changed, "recompressed.*checksum"),
    ],
)
def test_an_altered_picture_is_detected(edit, message, keep_text):
    hubconv.convert(save("in.safetensors", blocks()), "png", output="out")
    resaved(edit(Image.open("out/model.png")), keep_text=keep_text)
    refused(message, "out/model.png", "bf16", output="x", exclude="blocks.1")


def test_a_lossless_copy_works_with_its_manifest_and_not_without():
    hubconv.convert(save("in.safetensors", blocks()), "png", output="out")
    expected = back("out")
    resaved(Image.open("out/model.png"))
    assert_same_tensors(back("out/model.png"), expected)
    Path("out/model_png.json").unlink()
    refused("has no manifest", "out/model.png", "bf16", output="x")


def test_damage_anywhere_is_an_error_or_harmless():
    hubconv.convert(save("in.safetensors", blocks(width=8)), "png", output="x.png")
    intact = Path("x.png").read_bytes()
    expected = {n: t.clone() for n, t in back("x.png").items()}
    rng = random.Random(0)
    errors = 0
    for _ in range(150):
        damaged = bytearray(intact[: rng.choice([len(intact), rng.randrange(1, len(intact))])])
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        try:
            assert_same_tensors(back(write("bad.png", bytes(damaged))), expected)
        except hubconv.HubconvError:
            errors += 1
    assert errors > 100


def test_buffers_are_named_and_integers_survive():
    source = {
        **blocks(),
        "norm.running_mean": randn(4),
        "scale": torch.tensor(2.0),
        "on": torch.tensor([True]),
    }
    (output,) = hubconv.convert(save("in.safetensors", source), "png", output="x.png").outputs
    assert all(name in output.notes[0] for name in ("steps", "norm.running_mean", "scale", "--exclude"))
    assert_same_tensors(
        back("x.png"), {name: t.half() if t.is_floating_point() else t for name, t in source.items()}
    )


def test_a_trained_batch_norm_loads_without_its_counter():
    norm = torch.nn.BatchNorm1d(4)
    norm.running_mean += 0.5
    norm.num_batches_tracked += 1_000_000
    hubconv.convert(save("in.safetensors", dict(norm.state_dict())), "png", output="x.png")
    assert hubconv.verify("x.png", "in.safetensors").ok
    (loaded := torch.nn.BatchNorm1d(4)).load_state_dict(back("x.png"))
    assert torch.equal(loaded.running_mean, norm.running_mean)


def test_values_beyond_fp16_are_refused():
    refused(
        "Tensor big has values too large.*--exclude",
        save("a.safetensors", {"big": torch.tensor([1e5])}),
        "png",
    )
    refused("Tensor ids has integers", save("b.safetensors", {"ids": torch.tensor([2049])}), "png")


@pytest.mark.parametrize(
    ("count", "note"), [(9459**2, None), (9459**2 + 1, "warns about"), (13377**2 + 1, "refuses")]
)
def test_pillows_pixel_limit_is_foreseen(count, note):
    header = json.dumps({"w": {"dtype": "F16", "shape": [count], "data_offsets": [0, 2 * count]}}).encode()
    with write("big.safetensors", len(header).to_bytes(8, "little") + header).open("r+b") as file:
        file.truncate(8 + len(header) + 2 * count)
    (output,) = hubconv.convert("big.safetensors", "png", dry_run=True).outputs
    assert output.files[0].estimated
    assert [note in text for text in output.notes] == ([True] if note else [])


def test_published_it_loads_by_its_snippet_and_converts_from_the_hub(hub, upstream, scratch):
    hubconv.convert("lab/model", "png", push=True, token=ALICE)
    card = hub.repos["alice/model-PNG"].files["README.md"].decode()
    assert "(model_thumbnail.png)" in card
    exec(snippets(card)[0], scope := {})
    expected = halves(load_all("source"))
    assert_same_tensors(
        {name: torch.from_numpy(array) for name, array in scope["state_dict"].items()}, expected
    )
    assert hubconv.convert("alice/model-PNG", "fp16", output="out").outputs[0].loader == "transformers"
    assert_same_tensors(load_all("out"), expected)


def test_the_script_has_its_originals_defaults_and_stores_parameters_only():
    save("model.safetensors", blocks())
    write("config.json", {"dit": {"dim": 8}})
    for _ in range(2):
        assert cli("script", "weights-to-png").returncode == 0
    assert contents(".").keys() == {"model.safetensors", "config.json", "model.png", "model_png.json"}
    assert_same_tensors(
        decode("model.png", "model_png.json"), halves({n: t for n, t in blocks().items() if n != "steps"})
    )
