"""A conversion to disk goes on from its last finished piece, and ends in the bytes of an unbroken run."""

import os
import random
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import hubconv
from hubconv_core.receipt import fingerprint
from tests.support.files import cli, contents, failing, llama_folder, load_all, ltx2, randn, save, write
from tests.support.llama_cpp import save_model
from tests.support.long_jobs import in_small_pieces, interrupted_after, kept_files, long_model, source_size

KEPT = Path(".out.hubconv-partial")


@pytest.fixture(autouse=True)
def model(hub, monkeypatch):
    in_small_pieces(monkeypatch)
    return long_model(hub)


def convert(source="lab/model", to="fp8", output="out", **options):
    return hubconv.convert(source, to, output=output, **options)


def is_as_unbroken(*arguments, **options):
    shutil.rmtree("fresh", ignore_errors=True)
    convert(*arguments, output="fresh", **options)
    return contents("out") == contents("fresh") and not KEPT.exists()


@pytest.mark.parametrize("shard", [None, "1MB"])
def test_a_rerun_fetches_only_what_is_left(hub, shard, notices):
    hub.fail("GET /cdn/", 503, times=9999, skip=source_size() * 7 // 10 // 100_000)
    with failing("kept failing.* of finished work was kept in .*hubconv-partial.*delete that folder"):
        convert(max_shard_size=shard)
    assert not Path("out").exists()
    hub.faults.clear()
    hub.calls.clear()
    result = convert(max_shard_size=shard)
    assert result.fetch_bytes == hub.bytes_served() < 0.4 * source_size()
    assert "Resuming: " in notices()
    assert is_as_unbroken(max_shard_size=shard)


@pytest.mark.parametrize(
    ("source", "to"),
    [
        # Scales that wait for the end of the file, are rearranged, or are shared by several tensors.
        ("ltx.safetensors", "fp8"),
        ("ltx.safetensors", "nvfp4"),
        ("tiny", "nvfp4"),
        ("tiny", "w4a16"),
        ("tiny", "mlx:4bit"),
        ("tiny", "gguf:q4_k_m,gguf:q8_0,fp8-block"),
    ],
)
def test_every_kind_of_file_can_be_cut_again_and_again(source, to, notices):
    layers = {f"model.diffusion_model.transformer_blocks.{n}.ff.net.2.weight" for n in range(2, 12)}
    save("ltx.safetensors", ltx2(width=256) | {name: randn(256, 1024, seed=len(name)) for name in layers})
    save_model("tiny", "llama", hidden_size=256, intermediate_size=512, num_hidden_layers=3)
    for _ in range(3):
        with interrupted_after(3):
            convert(source, to)
    convert(source, to)
    assert notices().count("Resuming") >= 3
    assert "damaged" not in notices()
    assert is_as_unbroken(source, to)


def test_a_picture_starts_again():
    with interrupted_after(1):
        convert(to="png")
    convert(to="png")
    assert is_as_unbroken(to="png")


def change_a_weight(hub, _monkeypatch):
    """Keeps the file's size and time, as `cp -p` and rsync can."""
    path = Path("source/model.safetensors")
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 20 * 2)
        file.write(bytes(64))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    hub.repos["lab/model"].update({path.name: path.read_bytes()})


@pytest.mark.parametrize("source", ["source", "lab/model"])
@pytest.mark.parametrize(
    "change",
    [
        change_a_weight,
        lambda *_: {"keep": "*.23.*"},
        lambda _, monkeypatch: monkeypatch.setattr(fingerprint, "__version__", "99"),
    ],
    ids=["weights", "option", "version"],
)
def test_a_change_starts_afresh(hub, monkeypatch, notices, source, change):
    with interrupted_after(30):
        convert(source)
    options = change(hub, monkeypatch) or {}
    convert(source, **options)
    assert "Starting afresh" in notices() and "Resuming" not in notices()
    assert is_as_unbroken(source, **options)


def flip(path, share):
    content = bytearray(path.read_bytes())
    content[int(len(content) * share)] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("shard", [None, "1MB"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda: flip(kept_files()[0], 0),
        lambda: flip(kept_files()[0], 0.6),
        lambda: os.truncate(kept_files()[0], 300_000),
        lambda: kept_files()[0].unlink(),
        lambda: flip(KEPT / "kept/journal", 0),
        lambda: flip(KEPT / "kept/journal", 0.5),
        lambda: write(KEPT / "kept/journal", random.Random(0).randbytes(5000)),
    ],
    ids=["head", "weights", "cut", "deleted", "heading", "line", "noise"],
)
def test_damage_is_noticed(notices, damage, shard):
    with interrupted_after(30):
        convert(max_shard_size=shard)
    damage()
    convert(max_shard_size=shard)
    assert "is damaged" in notices()
    assert is_as_unbroken(max_shard_size=shard)


def test_a_kill_in_the_middle_of_a_line_or_a_piece_is_no_damage(notices):
    with interrupted_after(30):
        convert()
    journal = KEPT / "kept/journal"
    os.truncate(journal, journal.stat().st_size - 9)
    with kept_files()[0].open("ab") as file:
        file.write(b"half a tensor")
    convert()
    assert "Resuming" in notices() and "damaged" not in notices()
    assert is_as_unbroken()


def test_a_rerun_that_is_refused_or_stopped_early_loses_nothing(notices):
    convert(to="fp16")
    older = contents("out")
    with interrupted_after(30):
        convert(overwrite=True)
    assert older.items() < contents("out").items()
    with failing("already exists"):
        convert()
    cancel = threading.Event()
    with failing("Earlier work was kept", hubconv.Cancelled):
        convert(overwrite=True, cancel=cancel, progress=lambda _: cancel.set())
    convert(overwrite=True)
    assert "Resuming" in notices()
    assert is_as_unbroken()


def test_the_work_is_found_after_someone_made_the_folder(notices):
    with interrupted_after(30):
        convert()
    Path("out").mkdir()
    convert()
    assert "Resuming" in notices()
    assert is_as_unbroken()


def test_only_the_rest_must_fit_on_the_disk(monkeypatch):
    with interrupted_after(40):
        size = convert(dry_run=True).outputs[0].weight_bytes
        convert()
    usage = shutil.disk_usage(".")._replace(free=1_200_000 + size - kept_files()[0].stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with failing("too little disk"):
        convert(output="other")
    assert convert().outputs[0].status == "converted"


def test_nothing_is_kept_of_weights_that_cannot_be_converted():
    tensors = load_all("source")
    tensors["model.layers.9.mlp.up_proj.weight"][0, 0] = torch.nan
    save("source/model.safetensors", tensors)
    with failing("NaN"):
        convert("source")
    assert os.listdir() == ["source"]


def test_a_proxy_that_spoils_a_range_costs_no_finished_work(hub, monkeypatch):
    monkeypatch.setattr("hubconv.hub.remote_blob._MAX_BYTES_WITHOUT_RANGES", 0)
    hub.fail("GET /cdn/", "ignore range", skip=90)
    with failing("ignores Range.* of finished work was kept"):
        convert()


def test_a_kill_just_after_the_output_appeared_leaves_nothing_in_it():
    script = """
import os, pathlib, hubconv
rename = pathlib.Path.rename
pathlib.Path.rename = lambda *paths: (rename(*paths), os._exit(9))
hubconv.convert("lab/model", "fp8", output="out")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    with failing("already exists, and holds the same"):
        convert()
    assert is_as_unbroken()


def test_a_server_keeps_nothing():
    with interrupted_after(30):
        convert(hub_only=True)
    assert os.listdir() == ["source"]


def test_work_that_nobody_came_back_to_in_a_week_is_cleared():
    for output, days in (("old", 8), ("recent", 6)):
        with interrupted_after(30):
            convert(output=output)
        folder = Path(f".{output}.hubconv-partial")
        for path in (*folder.rglob("*"), folder):
            os.utime(path, (time.time() - days * 86400,) * 2)
    convert()
    assert sorted(os.listdir()) == [".recent.hubconv-partial", "out", "source"]


@pytest.mark.slow
def test_a_real_kill_and_the_command_lines_words(hub):
    hub.add("lab/big", llama_folder("big", layers=24, width=1536))
    arguments = ["convert", "lab/big", "--to", "fp8", "-o", "out"]

    def kill_once_a_piece_is_noted(_call):
        while b'"after"' not in (KEPT / "kept/journal").read_bytes():
            time.sleep(0.01)
        process.kill()

    last_block = Path("big/model.safetensors").stat().st_size // (8 << 20)
    hub.fail("GET /cdn/", kill_once_a_piece_is_noted, skip=last_block + 2)
    with subprocess.Popen([sys.executable, "-m", "hubconv", *arguments]) as process:
        pass
    assert process.returncode == -9 and not Path("out").exists()
    assert "Resuming: " in cli(*arguments).stderr
    assert is_as_unbroken("lab/big")
