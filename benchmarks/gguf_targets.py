"""GGUF against llama.cpp: kernels, a whole model, and quality."""

import os
import shutil
import subprocess
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import hubconv
from benchmarks import ggml
from benchmarks.measuring import HUBCONV, Command, compare, print_table, program
from benchmarks.models import llama_folder
from benchmarks.quality import PROSE, SMOLLM2
from hubconv_core.kernels.gguf import quantize
from hubconv_core.tables.schemes import GGUF_SCHEMES

ROOT = Path(__file__).parents[1]


def kernels(_folder: Path, rounds: int) -> None:
    llama_quantize = program("llama-quantize")
    values = np.random.default_rng(0).normal(0, 0.02, (256, 4096)).astype(np.float32)

    def rate(call: Callable[[], object]) -> float:
        return values.size / min(timeit.repeat(call, number=1, repeat=3 * rounds)) / 1e6

    print(
        "| Type | M weights/s on one core | ggml's | Speed against ggml | Error against ggml "
        "|\n|---|---|---|---|---|"
    )
    for dtype in [dtype for dtype, scheme in GGUF_SCHEMES.items() if scheme.quantizes]:
        ours = partial(quantize, values.ravel(), dtype)
        theirs = partial(ggml.quantize, llama_quantize, values, dtype)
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


def llama(folder: Path, rounds: int) -> None:
    source = llama_folder(folder / "llama")
    wide = folder / "f16.gguf"
    out = folder / "out"
    hubconv.convert(source, "gguf:f16", output=wide)
    threads = str(os.cpu_count())
    commands: dict[str, Command] = {
        "`llama-quantize`, from a ready F16 file": [
            program("llama-quantize"),
            wide,
            out / "x.gguf",
            "Q4_K_M",
            threads,
        ],
        "`--to gguf:q4_k_m`, from safetensors": [
            *HUBCONV,
            "convert",
            source,
            "--to",
            "gguf:q4_k_m",
            "--threads",
            threads,
            "-o",
            out,
        ],
    }
    print_table("Llama with 1.2B parameters", compare(commands, out, rounds))
    shutil.rmtree(source)
    wide.unlink()


def gguf_quality(folder: Path, _rounds: int) -> None:
    wide = folder / "smol-f16.gguf"
    imatrix = folder / "imatrix.gguf"
    hubconv.convert(SMOLLM2, "gguf:f16", output=wide)
    calibration = "-f", ROOT / "LICENSE", "-c", "256", "--chunks", "8"
    subprocess.run(
        [program("llama-imatrix"), "-m", wide, *calibration, "-o", imatrix], check=True, capture_output=True
    )
    print(
        "| SmolLM2-135M | Importance matrix | KL | llama-quantize's | KL against it | Size against it "
        "|\n|---|---|---|---|---|---|"
    )
    for dtype in ("Q8_0", "Q4_K_M", "Q2_K"):
        for importance in (None, imatrix):
            files = [folder / "ours.gguf", folder / "theirs.gguf"]
            hubconv.convert(SMOLLM2, f"gguf:{dtype}", imatrix=importance, output=files[0], overwrite=True)
            options = ["--imatrix", importance] if importance else []
            subprocess.run(
                [program("llama-quantize"), *options, wide, files[1], dtype], check=True, capture_output=True
            )
            ours, theirs = ggml.divergences(program("llama-perplexity"), wide, files, PROSE, 4)
            size = files[0].stat().st_size / files[1].stat().st_size
            print(
                f"| {dtype} | {'yes' if importance else 'no'} | {ours:.4f} | {theirs:.4f} | "
                f"{ours / theirs:.3f} | {size:.4f} |"
            )
