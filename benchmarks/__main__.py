"""Measures hubconv against its peers, and writes each table between its markers in docs/."""

import argparse
import io
import os
import re
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.census.denoiser_report import denoiser_census
from benchmarks.census.gguf_report import gguf_census
from benchmarks.census.mlx_report import mlx_census
from benchmarks.census.report import census
from benchmarks.cluster import ray_workers
from benchmarks.fitting import fit_quality, imatrix_agreement, imatrix_memory
from benchmarks.gguf_targets import gguf_quality, iq_kernels, iq_memory, iq_quality, kernels, llama
from benchmarks.hostile_files import hostile_files
from benchmarks.long_jobs import larger_than_disk, outages, random_kills, resuming
from benchmarks.mlx_targets import mlx_quality, mlx_speed
from benchmarks.quality import calibration, quality
from benchmarks.real_repos import real_repos
from benchmarks.release import against_release
from benchmarks.safetensors_targets import int8_and_nvfp4, memory, merge, png, speed, startup
from benchmarks.scale import larger_than_memory, many_tensors, slow_hub
from benchmarks.w4a8 import w4a8
from benchmarks.w4a16 import w4a16

DOCS = Path(__file__).parents[1] / "docs"
BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        speed,
        int8_and_nvfp4,
        w4a16,
        mlx_speed,
        w4a8,
        merge,
        png,
        llama,
        kernels,
        iq_kernels,
        startup,
        memory,
        larger_than_memory,
        many_tensors,
        slow_hub,
        against_release,
        resuming,
        random_kills,
        outages,
        larger_than_disk,
        ray_workers,
        quality,
        mlx_quality,
        gguf_quality,
        iq_quality,
        iq_memory,
        fit_quality,
        imatrix_agreement,
        imatrix_memory,
        calibration,
        real_repos,
        census,
        mlx_census,
        gguf_census,
        denoiser_census,
        hostile_files,
    )
}


def replace_table(name: str, table: str) -> None:
    between = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    (page,) = [page for page in DOCS.glob("*.md") if between.search(page.read_text(encoding="utf-8"))]
    text = between.sub(lambda found: f"{found[1]}{table}\n{found[2]}", page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", choices=BENCHMARKS, nargs="+", default=list(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", help="the folder for generated files")
    parser.add_argument("--dry-run", action="store_true", help="print the tables, and leave docs/ alone")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for name in options.only:
        with (
            tempfile.TemporaryDirectory(dir=options.scratch) as folder,
            redirect_stdout(io.StringIO()) as printed,
        ):
            BENCHMARKS[name](Path(folder), options.rounds)
        print(printed.getvalue(), flush=True)
        if not options.dry_run:
            replace_table(name, printed.getvalue().strip() + "\n")


main()
