"""What `hubconv inspect` prints."""

import textwrap
from collections.abc import Iterator

from hubconv.cli.reports import columns, source_line
from hubconv.job.results import Inspection, PartSummary, TargetGroup, TargetSummary
from hubconv_core.errors import some_of
from hubconv_core.tables.ladder import LADDER
from hubconv_core.tables.loaders import USUAL_LOADERS
from hubconv_core.units import counted, format_size

_WIDTH = 80
_INDENT = "    "
_GAP = "   "


def inspection_report(result: Inspection) -> Iterator[str]:
    yield source_line(result.source)
    if result.candidates:
        yield "It holds several models. Choose one with:"
        yield from columns([(option, format_size(size)) for option, size in result.candidates.items()])
        return
    for part in result.parts:
        yield from _part_lines(part)
    yield f"Loaders: {', '.join(result.loaders)}"
    yield from _group_lines([group for group in result.groups if group.available])
    if refusals := _refusals(result):
        yield ""
    for subject, reason in refusals.items():
        yield from _wrapped(f"Not {subject}: {reason}")


def _part_lines(part: PartSummary) -> Iterator[str]:
    yield f"{part.path}: {part.family if part.role == 'model' else 'companion'}"
    counts = f"{counted(part.parameters, 'parameter')} in {counted(part.tensor_count, 'tensor')}"
    yield f"  {counts} ({', '.join(part.dtypes)}); {format_size(part.bytes)} in {counted(part.files, 'file')}"
    if part.quantized:
        yield f"  Already quantized: {part.quantized}"
    if part.components:
        sizes = (f"{name} ({format_size(size)})" for name, size in part.components.items())
        yield f"  For --component: {', '.join(sizes)}"
    if part.metadata:
        yield f"  Metadata: {some_of(part.metadata, 8)}"
    yield from columns([(t.name, t.dtype, str(t.shape)) for t in part.tensors or ()], "    ")


def _group_lines(groups: list[TargetGroup]) -> Iterator[str]:
    """Gives each group's pick a line, and fills rows with its other targets."""
    listed = [target for group in groups for target in group.available]
    name_width = max((len(target.target) for target in listed), default=0)
    size_width = max((len(target.size) for target in listed), default=0)

    def cell(target: TargetSummary) -> str:
        return f"{target.target:<{name_width}}  {target.size:>{size_width}}"

    in_a_row = (_WIDTH - len(_INDENT) + len(_GAP)) // (name_width + 2 + size_width + len(_GAP))
    for group in groups:
        yield ""
        yield f"{group.place} (--for {group.loader})"
        if group.picked:
            yield f"  * {cell(group.picked)}{_GAP}recommended"
        others = [cell(target) for target in group.available if target is not group.picked]
        for start in range(0, len(others), in_a_row):
            yield _INDENT + _GAP.join(others[start : start + in_a_row])
        if group.ladder:
            size = format_size(group.ladder.bytes)
            yield f"{_INDENT}{LADDER.name} writes {len(group.ladder.targets)} of these, {size} in all"


def _refusals(result: Inspection) -> dict[str, str]:
    """Adds why a loader that people look for has no group, if no target's refusal says so."""
    refusals = result.refusals()
    usual = [entry.name for entry in USUAL_LOADERS]
    for group in result.groups:
        reason = group.targets[0].refusal
        if reason and group.loader in usual and not group.available and reason not in refusals.values():
            refusals[f"for {group.loader}"] = reason
    return refusals


def _wrapped(sentence: str) -> list[str]:
    # An option such as `--for` or a target such as `fp8-block` stays in one piece.
    return textwrap.wrap(
        sentence, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
