"""Draws each model type's blueprint, and keeps it only if transformers has then loaded hubconv's output."""

import argparse
from dataclasses import replace
from functools import partial

from benchmarks.census.judging import SCALED_TARGETS, Outcome, judge_type
from benchmarks.census.tiny_configs import model_types
from benchmarks.census.workers import for_each_type
from tools.catalogue.assembling import blueprint_of
from tools.catalogue.storing import read_catalogue, write_catalogue


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.catalogue", description=__doc__)
    parser.add_argument("types", nargs="*", help="the model types to draw again; by default all")
    chosen = parser.parse_args().types
    kept = {name: each for name, each in read_catalogue().items() if chosen and name not in chosen}
    drawn = {
        name: each for name, each in for_each_type(blueprint_of, chosen or model_types()).items() if each
    }
    write_catalogue([*kept.values(), *drawn.values()])
    for name, verdicts in for_each_type(partial(judge_type, targets=SCALED_TARGETS), list(drawn)).items():
        if verdicts is None:
            print(f"{name} was left out, since it could not be judged.")
            continue
        failing = tuple(target for target, verdict in verdicts.items() if verdict.outcome is Outcome.WRONG)
        kept[name] = replace(drawn[name], failing_targets=drawn[name].failing_targets or failing)
        for target in failing:
            print(f"{name} fails with scales in {target}: {verdicts[target].reason}")
    write_catalogue(kept.values())
    print(f"The catalogue has {len(kept)} model types.")


main()
