"""Times whole processes against their peers and prints Markdown. Needs Linux, torch and 12 GB of disk."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from benchmarks import ggml
from benchmarks.models import ltx_shapes, write_bf16
from hubconv_core.kernels.gguf import quantize
from hubconv_core.targets.gguf_types import TENSOR_TYPES

HUBCONV = [sys.executable, "-m", "hubconv"]
PEERS = [sys.executable, Path(__file__).with_name("peers.py")]
Command = list[str | Path]


def measure(command: Command, output_folder: Path) -> tuple[float, float]:
    """Seconds and peak MB. Each run starts with an empty output folder and nothing waiting for the disk."""
    shutil.rmtree(output_folder, ignore_errors=True)
    output_folder.mkdir()
    os.sync()
    # Launched from a small process: a child's peak memory starts at its parent's.
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    seconds, kibibytes = subprocess.check_output([sys.executable, "-c", launcher, *command]).split()
    return float(seconds), int(kibibytes) * 1024 / 1e6


def compare(commands: dict[str, Command], output_folder: Path, rounds: int) -> dict[str, tuple[float, float]]:
    """Median time and largest memory. Commands take turns, after a round that fills the caches."""
    runs = [{name: measure(c, output_folder) for name, c in commands.items()} for _ in range(rounds + 1)][1:]
    return {
        name: (statistics.median(run[name][0] for run in runs), max(run[name][1] for run in runs))
        for name in commands
    }


def print_table(title: str, results: dict[str, tuple[float, float]]) -> None:
    """The first row is the peer."""
    peer_seconds, _ = next(iter(results.values()))
    print(f"| {title} | Seconds | Speed against the first | Peak memory |\n|---|---|---|---|")
    for name, (seconds, megabytes) in results.items():
        print(f"| {name} | {seconds:.1f} | {peer_seconds / seconds:.1f}x | {megabytes:,.0f} MB |")


def speed(folder: Path, rounds: int) -> None:
    source, out = write_bf16(folder / "dit.safetensors", ltx_shapes(4096, 8)), folder / "out"
    commands: dict[str, Command] = {
        "Load all, cast, save, reload": [*PEERS, "fp8", source, out / "x.safetensors"],
        "`cp`": ["cp", "--reflink=never", source, out],
        **{
            f"`--to {to}`": [*HUBCONV, "convert", source, "--to", to, "-o", out]
            for to in ("fp8", "fp8-plain", "gguf:q8_0", "gguf:q4_k_m")
        },
    }
    print_table(f"{source.stat().st_size / 1e9:.1f} GB bf16 DiT", compare(commands, out, rounds))
    source.unlink()


def memory(folder: Path, _rounds: int) -> None:
    giant = {"model.diffusion_model.transformer_blocks.0.ff.net.2.weight": (32768, 32768)}
    layouts = {
        "4 GB": ltx_shapes(4096, 8),
        "4 GB, ten times the tensors": ltx_shapes(1280, 82),
        "One 2 GB tensor": ltx_shapes(64, 1) | giant,
    }
    print("| `--to fp8` of | Tensors | Peak memory |\n|---|---|---|")
    for name, shapes in layouts.items():
        source, out = write_bf16(folder / "dit.safetensors", shapes), folder / "out"
        _, megabytes = compare({name: [*HUBCONV, "convert", source, "--to", "fp8", "-o", out]}, out, 1)[name]
        print(f"| {name} | {len(shapes):,} | {megabytes:.0f} MB |")
        source.unlink()


def merge(folder: Path, rounds: int) -> None:
    shapes = ltx_shapes(4096, 8)
    half = {
        name.replace(".diffusion_model", ""): shape
        for name, shape in list(shapes.items())[: len(shapes) // 2]
    }
    base, tuned, out = (
        write_bf16(folder / "base.safetensors", shapes),
        write_bf16(folder / "tuned.safetensors", half),
        folder / "out",
    )
    commands: dict[str, Command] = {
        "`cp` of the base": ["cp", "--reflink=never", base, out],
        "`--to comfy --onto`": [*HUBCONV, "convert", tuned, "--to", "comfy", "--onto", base, "-o", out],
    }
    sizes = [f"{path.stat().st_size / 1e9:.1f} GB" for path in (tuned, base)]
    print_table(" onto ".join(sizes), compare(commands, out, rounds))
    base.unlink()
    tuned.unlink()


def png(folder: Path, rounds: int) -> None:
    source, out = folder / "model.safetensors", folder / "out"
    generator = np.random.default_rng(0)
    save_file(
        {f"blocks.{n}.weight": generator.normal(0, 0.02, (1000, 1000)).astype(np.float32) for n in range(38)},
        source,
    )
    commands: dict[str, Command] = {
        "Load all, save with Pillow, read back": [*PEERS, "png", source, out / "model.png"],
        "`--to png`": [*HUBCONV, "convert", source, "--to", "png", "-o", out],
    }
    print_table("38M fp32 parameters", compare(commands, out, rounds))
    for name, command in commands.items():
        measure(command, out)
        print(f"\n{name}: {(out / 'model.png').stat().st_size / 1e6:.1f} MB")


def kernels(_folder: Path, rounds: int) -> None:
    llama_quantize = shutil.which("llama-quantize") or sys.exit(
        "The kernels' peer is llama.cpp. Put it on PATH."
    )
    values = np.random.default_rng(0).normal(0, 0.02, (256, 4096)).astype(np.float32)

    def rate(call: Callable[[], object]) -> float:
        return values.size / min(timeit.repeat(call, number=1, repeat=3 * rounds)) / 1e6

    print(
        "| Type | M weights/s on one core | ggml's | Speed against ggml | Error against ggml "
        "|\n|---|---|---|---|---|"
    )
    for dtype in [dtype for dtype in TENSOR_TYPES if dtype.startswith("Q")]:
        ours, theirs = (
            partial(quantize, values.ravel(), dtype),
            partial(ggml.quantize, llama_quantize, values, dtype),
        )
        kind = gguf.GGMLQuantizationType[dtype]
        errors = [
            np.linalg.norm(gguf.dequantize(out.ravel(), kind) - values.ravel())
            for out in (ours()[0], theirs())
        ]
        rates = rate(ours), rate(theirs)
        print(
            f"| {dtype} | {rates[0]:,.0f} | {rates[1]:,.0f} | {rates[0] / rates[1]:.1f}x | "
            f"{errors[0] / errors[1]:.3f} |"
        )


def startup(folder: Path, rounds: int) -> None:
    commands: dict[str, Command] = {
        "`python -c pass`": [sys.executable, "-c", "pass"],
        "`hubconv --help`": [*HUBCONV, "--help"],
    }
    print("| Start | Seconds |\n|---|---|")
    for name, (seconds, _) in compare(commands, folder / "out", 3 * rounds).items():
        print(f"| {name} | {seconds:.2f} |")


def main() -> None:
    benchmarks = {
        benchmark.__name__: benchmark for benchmark in (speed, memory, merge, png, kernels, startup)
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", help="the folder for generated files")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        for name in [options.only] if options.only else benchmarks:
            benchmarks[name](Path(folder), options.rounds)
            print(flush=True)


main()
