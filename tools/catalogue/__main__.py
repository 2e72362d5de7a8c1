"""Draws each model's blueprint, and keeps it only if its library has then loaded hubconv's output."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from benchmarks.census.denoiser_configs import denoiser_classes
from benchmarks.census.denoiser_judging import judge_class
from benchmarks.census.judging import SCALED_TARGETS, Outcome, Verdict, judge_type
from benchmarks.census.tiny_configs import model_types
from benchmarks.census.workers import for_each_type
from hubconv_core.models.catalogue import CATALOGUE_FILE, DENOISERS_FILE
from tools.catalogue.assembling import blueprint_of
from tools.catalogue.denoisers import blueprint_of_denoiser
from tools.catalogue.storing import read_catalogue, write_catalogue

_ALL_DENOISERS = "diffusers"
_LOADS_LIKE = {"fp8-block": "fp8", "w4a16": "int8"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.catalogue", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"transformers' model types and diffusers' classes to draw again, or `{_ALL_DENOISERS}` for "
        "all of its classes; by default everything",
    )
    names = parser.parse_args().names
    classes = [name for name in names if name in denoiser_classes()]
    types = [name for name in names if name not in (*classes, _ALL_DENOISERS)]
    if not names or _ALL_DENOISERS in names:
        _draw_denoisers([])
    elif classes:
        _draw_denoisers(classes)
    if types or not names:
        _draw_transformers(types)


def _draw_transformers(chosen: Sequence[str]) -> None:
    """Draws the chosen model types, or all if none is chosen."""
    old = read_catalogue(CATALOGUE_FILE)
    kept = {name: each for name, each in old.items() if chosen and name not in chosen}
    drawn = {
        name: each for name, each in for_each_type(blueprint_of, chosen or model_types()).items() if each
    }
    write_catalogue(CATALOGUE_FILE, [*kept.values(), *drawn.values()])
    for name, verdicts in for_each_type(partial(judge_type, targets=SCALED_TARGETS), list(drawn)).items():
        if verdicts is None:
            print(f"{name} was left out, since it could not be judged.")
            continue
        wrong = [target for target, verdict in verdicts.items() if verdict.outcome is Outcome.WRONG]
        failing = drawn[name].failing_targets or _failing_targets(verdicts)
        kept[name] = replace(drawn[name], failing_targets=failing)
        for target in wrong:
            print(f"{name} fails with scales in {target}: {verdicts[target].reason}")
    write_catalogue(CATALOGUE_FILE, kept.values())
    print(f"The catalogue has {len(kept)} model types.")


def _failing_targets(verdicts: Mapping[str, Verdict]) -> tuple[str, ...]:
    """Lists the wrong targets, and those that the tiny model did not fit and that load like a wrong one."""
    wrong = {target for target, verdict in verdicts.items() if verdict.outcome is Outcome.WRONG}
    untried = {target for target in _LOADS_LIKE if verdicts[target].outcome is Outcome.REFUSED}
    wrong |= {target for target in untried if _LOADS_LIKE[target] in wrong}
    return tuple(target for target in verdicts if target in wrong)


def _draw_denoisers(chosen: Sequence[str]) -> None:
    """Draws the chosen classes, or all if none is chosen."""
    old = read_catalogue(DENOISERS_FILE)
    kept = {name: each for name, each in old.items() if chosen and name not in chosen}
    results = for_each_type(blueprint_of_denoiser, chosen or denoiser_classes())
    drawn = {name: each for name, each in results.items() if each}
    write_catalogue(DENOISERS_FILE, [*kept.values(), *drawn.values()])
    for name, verdicts in for_each_type(judge_class, list(drawn)).items():
        if verdicts is None:
            print(f"{name} was left out, since it could not be judged.")
            continue
        kept[name] = drawn[name]
        for target, verdict in verdicts.items():
            if verdict.outcome is Outcome.WRONG:
                print(f"{name} is wrong in {target}: {verdict.reason}")
    write_catalogue(DENOISERS_FILE, kept.values())
    print(f"The catalogue has {len(kept)} denoiser classes.")


main()
