"""GGUF against llama.cpp: kernels, a whole model, and quality."""

import os
import shutil
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import gguf
import numpy as np

import hubconv
from benchmarks import ggml
from benchmarks.measuring import HUBCONV, Command, compare, measure, print_table, program
from benchmarks.models import llama_folder
from benchmarks.quality import PROSE, SMOLLM2, measured_imatrix
from hubconv_core.dtypes import Floats, to_float32
from hubconv_core.kernels.gguf import quantize
from hubconv_core.tables.schemes import GGUF_SCHEMES, GridBounds, LevelBounds

_IQ_AND_MXFP4 = (LevelBounds, GridBounds)


def _rate(call: Callable[[], object], count: int, rounds: int) -> float:
    """Gives the millions of weights for each second of CPU time, in the best of several calls."""
    return count / min(timeit.repeat(call, timer=time.process_time, number=1, repeat=3 * rounds)) / 1e6


def _speeds(values: Floats, dtype: str, importance: Floats | None, rounds: int) -> str:
    ours = _rate(partial(quantize, values.ravel(), dtype, importance), values.size, rounds)
    peer = partial(ggml.quantize, program("llama-quantize"), values, dtype, importance)
    theirs = _rate(peer, values.size, rounds)
    return f"{ours:,.0f} | {theirs:,.{0 if theirs >= 10 else 1}f} | {ours / theirs:.1f}x"


def _error_against_ggml(values: Floats, dtype: str, importance: Floats | None) -> float:
    """Compares the roots of the squared errors, each column's weighted by its importance."""
    ours = quantize(values.ravel(), dtype, importance)[0]
    theirs = ggml.quantize(program("llama-quantize"), values, dtype, importance).ravel()
    weights = 1 if importance is None else np.sqrt(importance)
    errors = [(to_float32(out, dtype).reshape(values.shape) - values) * weights for out in (ours, theirs)]
    return float(np.linalg.norm(errors[0]) / np.linalg.norm(errors[1]))


def _gaussian_weights() -> Floats:
    return np.random.default_rng(0).normal(0, 0.02, (256, 4096)).astype(np.float32)


def kernels(_folder: Path, rounds: int) -> None:
    values = _gaussian_weights()
    print(
        "| Type | M weights/s on one core | ggml's | Speed against ggml | Error against ggml "
        "|\n|---|---|---|---|---|"
    )
    for dtype, scheme in GGUF_SCHEMES.items():
        if scheme.quantizes and not isinstance(scheme.tolerance, _IQ_AND_MXFP4):
            error = _error_against_ggml(values, dtype, None)
            print(f"| {dtype} | {_speeds(values, dtype, None, rounds)} | {error:.3f} |")


def iq_kernels(folder: Path, rounds: int) -> None:
    values = _gaussian_weights()
    made_up = np.random.default_rng(1).lognormal(0, 1, values.shape[1]).astype(np.float32)
    layers = _real_layers(folder)
    print(
        "| Type | Importance | M weights/s on one core | ggml's | Speed against ggml | Error against ggml "
        "| The same, in SmolLM2's worst layer |\n|---|---|---|---|---|---|---|"
    )
    for dtype, scheme in GGUF_SCHEMES.items():
        if not isinstance(scheme.tolerance, _IQ_AND_MXFP4):
            continue
        for is_weighted in (False, True):
            importance = _importance_for(dtype, made_up, is_weighted=is_weighted)
            error = _error_against_ggml(values, dtype, importance)
            worst = max(
                _error_against_ggml(rows, dtype, _importance_for(dtype, sums, is_weighted=is_weighted))
                for rows, sums in layers
            )
            speeds = _speeds(values, dtype, importance, rounds)
            print(f"| {dtype} | {'yes' if is_weighted else 'no'} | {speeds} | {error:.3f} | {worst:.3f} |")


def _importance_for(dtype: str, sums: Floats, *, is_weighted: bool) -> Floats | None:
    if is_weighted:
        return sums
    return np.ones_like(sums) if dtype in ggml.DEMANDING_IMPORTANCE else None


def _real_layers(folder: Path) -> list[tuple[Floats, Floats]]:
    """Gives some rows of each of SmolLM2's down projections, with their measured importance."""
    wide = _wide_smollm2(folder)
    sums = {tensor.name: tensor.data for tensor in gguf.GGUFReader(measured_imatrix(wide)).tensors}
    return [
        (tensor.data[::36].astype(np.float32), sums[f"{tensor.name}.in_sum2"].ravel().copy())
        for tensor in gguf.GGUFReader(wide).tensors
        if "ffn_down" in tensor.name
    ]


def _wide_smollm2(folder: Path) -> Path:
    wide = folder / "smol-f16.gguf"
    hubconv.convert(SMOLLM2, "gguf:f16", output=wide)
    return wide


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
    _print_quality(folder, ("Q8_0", "Q4_K_M", "Q2_K"))


def iq_quality(folder: Path, _rounds: int) -> None:
    _print_quality(folder, ("IQ4_XS", "IQ3_M"), only_weighted=("IQ2_XS",))


def _print_quality(folder: Path, mixes: Sequence[str], only_weighted: Sequence[str] = ()) -> None:
    wide = _wide_smollm2(folder)
    imatrix = measured_imatrix(wide)
    cases = [*product(mixes, (None, imatrix)), *product(only_weighted, (imatrix,))]
    files = [folder / "ours.gguf", folder / "theirs.gguf"]
    print(
        "| SmolLM2-135M | Importance matrix | KL | llama-quantize's | KL against it | Size against it "
        "|\n|---|---|---|---|---|---|"
    )
    for mix, importance in cases:
        hubconv.convert(SMOLLM2, f"gguf:{mix}", imatrix=importance, output=files[0], overwrite=True)
        options = ["--imatrix", importance] if importance else []
        subprocess.run(
            [program("llama-quantize"), *options, wide, files[1], mix], check=True, capture_output=True
        )
        ours, theirs = ggml.divergences(wide, files, PROSE, 4)
        size = files[0].stat().st_size / files[1].stat().st_size
        print(
            f"| {mix} | {'yes' if importance else 'no'} | {ours:.4f} | {theirs:.4f} | "
            f"{ours / theirs:.3f} | {size:.4f} |"
        )


def iq_memory(folder: Path, _rounds: int) -> None:
    """Measures each target twice, since the first run compiles its kernels into an empty cache."""
    imatrix = measured_imatrix(_wide_smollm2(folder))
    # By its name, the model would come from the Hub or from its cache, which take different memory.
    source = folder / "source"
    hubconv.convert(SMOLLM2, "safetensors", output=source)
    out = folder / "out"
    print("| SmolLM2-135M from disk, with `--imatrix` | Peak memory, compiling the kernels | After that |")
    print("|---|---|---|")
    for target in ("gguf:iq4_xs", "gguf:iq3_m", "gguf:iq2_m"):
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            command: Command = ["env", f"NUMBA_CACHE_DIR={cache}", *HUBCONV, "convert", source]
            command += ["--to", target, "--imatrix", imatrix, "-o", out]
            first, later = (measure(command, out)[1] for _ in range(2))
        print(f"| `{target}` | {first:,.0f} MB | {later:,.0f} MB |")
