"""The census's tables, which are the list of models in the docs."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import transformers

from benchmarks.census.judging import TOLERANCES, Outcome, Verdict, judge_type
from benchmarks.census.tiny_configs import model_types
from benchmarks.census.workers import for_each_type
from hubconv_core.models.layer_choice import CONV1D, FUSED_EXPERTS, NOT_LINEAR, REARRANGED

Verdicts = Mapping[str, Mapping[str, Verdict]]
# A piece of each refusal, and the heading that it is listed under.
_REFUSALS = {
    FUSED_EXPERTS: "Most of it is fused experts, which transformers cannot load with scales",
    REARRANGED: "Most of it is split or joined as it is loaded",
    CONV1D: "Most of it is Conv1D layers",
    NOT_LINEAR: "Most of it is matrices that are not Linear layers",
    "convolutions": "It is nearly all convolutions",
    "no Linear layer": "It has no Linear layer in its blocks",
    "experts in MXFP8": "transformers cannot load its stacked experts in this format",
    "a scale for each block": "transformers cannot load its stacked experts in this format",
    "do not fit": "Most rows of the tiny model are not whole groups or blocks",
    "joins several": "transformers cannot load the tensors that it joins beside packed weights",
    "rightly": "transformers loaded this format wrongly, or not at all",
}


def census(_folder: Path, _rounds: int) -> None:
    print_report(for_each_type(judge_type, model_types()))


def print_report(results: Mapping[str, Mapping[str, Verdict] | None]) -> None:
    built = {name: verdicts for name, verdicts in results.items() if verdicts}
    print(
        f"transformers {transformers.__version__} has {len(results)} model types, and {len(built)} were "
        "judged.\n"
    )
    print_totals(built, TOLERANCES)
    print(
        "\n### Right in `fp8`\n\nThe share of the tiny model's bytes that was converted follows each type.\n"
    )
    right = {name: each["fp8"] for name, each in built.items() if each["fp8"].outcome is Outcome.RIGHT}
    print(", ".join(f"`{name}` {verdict.share:.0%}" for name, verdict in right.items()))
    print_exceptions(built)
    print(f"\n### Not judged\n\n{listed(sorted(results.keys() - built.keys()))}")


def print_totals(built: Verdicts, targets: Iterable[str]) -> None:
    print("| `--to` | Right | Refused | Wrong | Right, and also run | Median share of bytes converted |")
    print("|---|---|---|---|---|---|")
    for target in targets:
        _print_row(target, [verdicts[target] for verdicts in built.values()])


def _print_row(target: str, verdicts: list[Verdict]) -> None:
    counts = Counter(verdict.outcome for verdict in verdicts)
    right = [verdict for verdict in verdicts if verdict.outcome is Outcome.RIGHT]
    print(
        f"| `{target}` | {len(right)} ({len(right) / len(verdicts):.1%}) | {counts[Outcome.REFUSED]} "
        f"| {counts[Outcome.WRONG]} | {sum(verdict.was_run for verdict in right)} "
        f"| {statistics.median(verdict.share for verdict in right):.0%} |"
    )


def print_exceptions(built: Verdicts) -> None:
    rows: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, verdicts in built.items():
        targets: dict[str, list[str]] = defaultdict(list)
        for target, verdict in verdicts.items():
            if verdict.outcome is not Outcome.RIGHT or verdict.is_unscaled:
                targets[_heading(verdict)].append(target)
        for heading, which in targets.items():
            rows[heading, listed(which)].append(name)
    print("\n### Exceptions\n\n| Why | In | Model types |\n|---|---|---|")
    for (heading, targets_text), names in sorted(rows.items()):
        print(f"| {heading} | {targets_text} | {listed(names)} |")


def _heading(verdict: Verdict) -> str:
    if verdict.outcome is Outcome.WRONG:
        return "**Wrong**"
    if verdict.outcome is Outcome.RIGHT:
        return "Right, but with no scales"
    return next(
        (heading for piece, heading in _REFUSALS.items() if piece in verdict.reason), "Another reason"
    )


def listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
