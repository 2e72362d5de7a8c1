"""The tables of the census of diffusers' denoisers."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import diffusers

from benchmarks.census.denoiser_configs import denoiser_classes
from benchmarks.census.denoiser_judging import TOLERANCES, judge_class
from benchmarks.census.judging import Outcome, Verdict
from benchmarks.census.report import listed, print_exceptions, print_totals
from benchmarks.census.workers import for_each_type


def denoiser_census(_folder: Path, _rounds: int) -> None:
    print_report(for_each_type(judge_class, denoiser_classes()))


def print_report(results: Mapping[str, Mapping[str, Verdict] | None]) -> None:
    built = {name: verdicts for name, verdicts in results.items() if verdicts}
    print(
        f"diffusers {diffusers.__version__} has {len(results)} transformers, UNets and ControlNets, and "
        f"{len(built)} were judged.\n"
    )
    print_totals(built, TOLERANCES)
    by_running: dict[bool, list[str]] = defaultdict(list)
    for name, verdicts in built.items():
        if verdicts["fp8"].outcome is Outcome.RIGHT:
            by_running[verdicts["fp8"].was_run].append(name)
    print(f"\n### Right in `fp8`, and also run\n\n{listed(by_running[True])}")
    print(f"\n### Right in `fp8` by their loaded values alone\n\n{listed(by_running[False])}")
    print_exceptions(built)
    if skipped := sorted(results.keys() - built.keys()):
        print(f"\n### Not judged\n\n{listed(skipped)}")
