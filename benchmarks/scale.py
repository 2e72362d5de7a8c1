"""Checkpoints larger than memory, with very many tensors, and behind a slow connection."""

import json
import os
import shutil
import sys
from pathlib import Path

from benchmarks.large_hub import LargeHub
from benchmarks.measuring import HUBCONV, compare, measure, print_table
from benchmarks.models import Shapes, llama_folder, ltx_shapes, write_bf16

_LATENCY = 0.05


def larger_than_memory(folder: Path, _rounds: int) -> None:
    hub = LargeHub(folder)
    source = folder / "source"
    out = folder / "out"
    print("| `--to fp8` of a DiT | From | Seconds | Seconds per GB | Peak memory |\n|---|---|---|---|---|")
    for blocks in (8, 30, 60):
        source.mkdir()
        size = write_bf16(source / "dit.safetensors", ltx_shapes(4096, blocks)).stat().st_size / 1e9
        hub.serve("lab/dit", source)
        for place, location in (("disk", source), ("the test Hub", "lab/dit")):
            _drop_from_page_cache(source / "dit.safetensors")
            seconds, megabytes = measure(
                hub.as_client(out, *HUBCONV, "convert", location, "--to", "fp8", "-o", out / "fp8"), out
            )
            print(
                f"| {size:.0f} GB | {place} | {seconds:.0f} | {seconds / size:.2f} | {megabytes:.0f} MB |",
                flush=True,
            )
        hub.repos.clear()
        hub.forget_uploads()
        shutil.rmtree(source)
    hub.close()


def _drop_from_page_cache(path: Path) -> None:
    """So that sizes that fit in memory have no head start."""
    os.sync()
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _mixture(folder: Path, tensors: int) -> Path:
    folder.mkdir()
    names = [
        f"model.layers.{n // 1500}.mlp.experts.{n % 1500 // 3}.{('gate', 'up', 'down')[n % 3]}_proj.weight"
        for n in range(tensors)
    ]
    count = -(-tensors * 160 // 150_000)
    weight_map = {}
    for number in range(count):
        shapes: Shapes = dict.fromkeys(
            names[tensors * number // count : tensors * (number + 1) // count], (2048, 1024)
        )
        shard = write_bf16(folder / f"model-{number + 1:05}-of-{count:05}.safetensors", shapes, sparse=True)
        weight_map |= dict.fromkeys(shapes, shard.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text('{"model_type": "qwen3_moe"}')
    return folder


def many_tensors(folder: Path, _rounds: int) -> None:
    hub = LargeHub(folder)
    out = folder / "out"
    print("| Planning `--to fp8` of | From | Seconds | Peak memory |\n|---|---|---|---|")
    for tensors in (15_000, 150_000):
        source = _mixture(folder / "mixture", tensors)
        hub.serve("lab/mixture", source)
        shards = list(source.glob("*.safetensors"))
        size = sum(shard.stat().st_size for shard in shards) / 1e9
        about = f"{tensors:,} tensors in {len(shards)} shards, {size:.0f} GB"
        for place, location in (("disk", source), ("the test Hub", "lab/mixture")):
            seconds, megabytes = measure(
                hub.as_client(out, *HUBCONV, "convert", location, "--to", "fp8", "--dry-run"), out
            )
            print(f"| {about} | {place} | {seconds:.1f} | {megabytes:.0f} MB |", flush=True)
        shutil.rmtree(source)
    hub.close()


def slow_hub(folder: Path, rounds: int) -> None:
    hub = LargeHub(folder)
    out = folder / "out"
    hub.serve("lab/llama", llama_folder(folder / "llama", layers=32))
    hub.latency = _LATENCY
    commands = {
        "`hf download`": hub.as_client(out, Path(sys.executable).with_name("hf"), "download", "lab/llama"),
        "`--to fp8`": hub.as_client(out, *HUBCONV, "convert", "lab/llama", "--to", "fp8", "-o", out / "fp8"),
    }
    print_table("4.4 GB from the test Hub, 50 ms a request", compare(commands, out, rounds))
    hub.close()
    shutil.rmtree(folder / "llama")
