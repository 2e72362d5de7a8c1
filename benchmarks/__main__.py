"""Measures hubconv against its peers and prints Markdown. Needs Linux, torch, llama.cpp and 12 GB of disk."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.gguf_targets import gguf_quality, kernels, llama
from benchmarks.quality import calibration, quality
from benchmarks.safetensors_targets import int8_and_nvfp4, memory, merge, png, speed, startup


def main() -> None:
    benchmarks = {
        benchmark.__name__: benchmark
        for benchmark in (
            speed,
            int8_and_nvfp4,
            quality,
            calibration,
            memory,
            merge,
            png,
            kernels,
            llama,
            gguf_quality,
            startup,
        )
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
