"""Speed and memory of the targets other than GGUF."""

import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.measuring import HUBCONV, LLMCOMPRESSOR_PEERS, PEERS, Command, compare, measure, print_table
from benchmarks.models import llama_folder, ltx_shapes, write_bf16


def speed(folder: Path, rounds: int) -> None:
    source = write_bf16(folder / "dit.safetensors", ltx_shapes(4096, 8))
    out = folder / "out"
    commands: dict[str, Command] = {
        "Load all, cast, save, reload": [*PEERS, "fp8", source, out / "x.safetensors"],
        "`cp`": ["cp", "--reflink=never", source, out],
        **{
            f"`--to {to}`": [*HUBCONV, "convert", source, "--to", to, "-o", out]
            for to in ("fp8", "fp8-plain", "w4a8", "gguf:q8_0", "gguf:q4_k_m")
        },
    }
    print_table(f"{source.stat().st_size / 1e9:.1f} GB bf16 DiT", compare(commands, out, rounds))
    source.unlink()


def int8_and_nvfp4(folder: Path, rounds: int) -> None:
    source = llama_folder(folder / "llama")
    out = folder / "out"
    for target, scheme in (("int8", "W8A16"), ("nvfp4", "NVFP4A16")):
        commands: dict[str, Command] = {
            f"llm-compressor's `model_free_ptq`, {scheme}": [
                *LLMCOMPRESSOR_PEERS,
                "model_free_ptq",
                source,
                out,
                scheme,
            ],
            f"`--to {target}`": [*HUBCONV, "convert", source, "--to", target, "-o", out],
        }
        if target == "nvfp4":
            commands["`--to nvfp4 --no-scale-search`"] = [*commands["`--to nvfp4`"], "--no-scale-search"]
        print_table("Llama with 1.2B parameters", compare(commands, out, rounds))
        print()
    shutil.rmtree(source)


def memory(folder: Path, _rounds: int) -> None:
    giant = {"model.diffusion_model.transformer_blocks.0.ff.net.2.weight": (32768, 32768)}
    layouts = {
        "4 GB": ltx_shapes(4096, 8),
        "4 GB, ten times the tensors": ltx_shapes(1280, 82),
        "One 2 GB tensor": ltx_shapes(64, 1) | giant,
    }
    print("| `--to fp8` of | Tensors | Peak memory |\n|---|---|---|")
    for name, shapes in layouts.items():
        source = write_bf16(folder / "dit.safetensors", shapes)
        out = folder / "out"
        _, megabytes = compare({name: [*HUBCONV, "convert", source, "--to", "fp8", "-o", out]}, out, 1)[name]
        print(f"| {name} | {len(shapes):,} | {megabytes:.0f} MB |")
        source.unlink()


def merge(folder: Path, rounds: int) -> None:
    shapes = ltx_shapes(4096, 8)
    half = {
        name.replace(".diffusion_model", ""): shape
        for name, shape in list(shapes.items())[: len(shapes) // 2]
    }
    base = write_bf16(folder / "base.safetensors", shapes)
    tuned = write_bf16(folder / "tuned.safetensors", half)
    out = folder / "out"
    commands: dict[str, Command] = {
        "`cp` of the base": ["cp", "--reflink=never", base, out],
        "`--to comfy --onto`": [*HUBCONV, "convert", tuned, "--to", "comfy", "--onto", base, "-o", out],
    }
    sizes = [f"{path.stat().st_size / 1e9:.1f} GB" for path in (tuned, base)]
    print_table(" onto ".join(sizes), compare(commands, out, rounds))
    base.unlink()
    tuned.unlink()


def png(folder: Path, rounds: int) -> None:
    source = folder / "model.safetensors"
    out = folder / "out"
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


def startup(folder: Path, rounds: int) -> None:
    commands: dict[str, Command] = {
        "`python -c pass`": [sys.executable, "-c", "pass"],
        "`hubconv --help`": [*HUBCONV, "--help"],
    }
    small = write_bf16(folder / "small.safetensors", ltx_shapes(256, 1))
    out = folder / "out"
    for target in ("fp8", "gguf:q4_k_m"):
        command: Command = [*HUBCONV, "convert", small, "--to", target, "-o", out / "converted"]
        commands[f"`--to {target}` of 2 MB"] = command
        commands[f"`--to {target}` of 2 MB, the first time"] = [
            "env",
            f"NUMBA_CACHE_DIR={out / 'kernels'}",
            *command,
        ]
    print("| Start | Seconds |\n|---|---|")
    for name, (seconds, _) in compare(commands, out, rounds).items():
        print(f"| {name} | {seconds:.2f} |")
