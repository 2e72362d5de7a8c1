"""Results as lines of text."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from hubconv.card.quality import figures_of
from hubconv.job.results import (
    BatchResult,
    CalibrationResult,
    ImatrixResult,
    OutputResult,
    Result,
    TensorGroup,
    Verification,
)
from hubconv_core.errors import some_of
from hubconv_core.receipt.records import FileRecord, SourceRecord
from hubconv_core.units import counted, format_size


def columns(rows: Sequence[Sequence[str]], indent: str = "  ") -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        yield (indent + "  ".join(cells)).rstrip()


def source_line(source: SourceRecord) -> str:
    return f"Source: {source.name}" + (f" at {source.commit[:12]}" if source.commit else "")


def conversion_report(result: Result) -> Iterator[str]:
    dry_run = any(output.status == "planned" for output in result.outputs)
    if dry_run:
        yield source_line(result.source)
    for output in result.outputs:
        # The source's size is that of the language model alone.
        size = output.weight_bytes - output.projector_bytes
        share = size / max(output.source_bytes, 1)
        sizes = f"{format_size(output.source_bytes)} -> {format_size(size)} ({share:.0%})"
        if output.projector_bytes:
            sizes += f" and an mmproj of {format_size(output.projector_bytes)}"
        error = f", weight error {output.error.relative * 100:.3g}%" if output.error else ""
        quality = f", {figures_of(output.evaluation)}" if output.evaluation else ""
        yield f"{output.title} for {output.loader}: {sizes}{quality}{error}"
        if output.evidence:
            yield f"  Measured: {output.evidence}"
        if dry_run:
            yield from _plan_lines(output)
        yield from (f"  Note: {note}" for note in output.notes)
        yield from _destination_lines(output)
    if dry_run:
        for reason in dict.fromkeys(result.left_out.values()):
            paths = [path for path, why in result.left_out.items() if why == reason]
            yield f"Left out ({reason}): {some_of(paths)}"
        fetch = format_size(result.fetch_bytes)
        scratch = format_size(result.scratch_bytes)
        yield f"To fetch: {fetch}. Scratch space: {scratch}."


def _destination_lines(output: OutputResult) -> Iterator[str]:
    is_plan = output.status == "planned"
    link = f"{output.url} ({output.visibility})" if output.url else None
    if output.status == "up to date":
        yield f"  Already up to date: {link or output.path}"
    else:
        if output.path:
            yield f"  {'Would write to' if is_plan else 'Written to'} {output.path}"
        if link:
            yield f"  {'Would publish to' if is_plan else 'Published to'} {link}"
    if output.updated:
        yield f"  {'Would be updated' if is_plan else 'Earlier files were updated'}:"
        yield from (f"    {'Would replace' if is_plan else 'Replaced'} {path}" for path in output.replaced)
        yield from (f"    {'Would delete' if is_plan else 'Deleted'} {path}" for path in output.deleted)


def _plan_lines(output: OutputResult) -> Iterator[str]:
    def row(action: str, group: TensorGroup) -> tuple[str, ...]:
        return action, f"{group.tensors:,}", format_size(group.source_bytes), some_of(group.examples, 2)

    yield f"  Family: {output.family}"
    yield f"  Format: {output.description}"
    yield from columns(
        [row(f"Convert to {group.label}", group) for group in output.converted]
        + [row(f"Keep: {group.label}", group) for group in output.kept]
    )
    yield from _type_lines(output)
    yield from columns([_file_row(file) for file in output.files if file.part])
    if others := [file.path for file in output.files if not file.part]:
        yield f"  With: {some_of(others, 8)}"


def _type_lines(output: OutputResult) -> Iterator[str]:
    """Shows the types that `--fit` chose, counted over the layers."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name, kind in output.types.items():
        counts[re.sub(r"\.\d+\.", ".*.", name)][kind] += 1
    if counts:
        yield "  Chosen types:"
    rows = [
        (name, ", ".join(f"{count} x {kind}" for kind, count in kinds.most_common()))
        for name, kinds in counts.items()
    ]
    yield from columns(rows, "    ")


def _file_row(file: FileRecord) -> tuple[str, ...]:
    size = f"{file.bytes:,} bytes"
    if file.estimated:
        size += " (estimate)"
    return file.path, size, file.format


def imatrix_report(result: ImatrixResult) -> Iterator[str]:
    weights = f"{counted(result.entries, 'weight')} of {result.source.name}"
    yield f"Measured {weights} on {result.tokens:,} tokens ({result.device})."
    yield from (f"  Note: {note}" for note in result.notes)
    yield f"  Written to {result.path}"


def calibration_report(result: CalibrationResult) -> Iterator[str]:
    counts = ", ".join(f"{counted(count, 'layer')} of {name}" for name, count in result.layers.items())
    yield f"{result.format} with {result.algorithm}: {counts}"
    if result.evidence:
        yield f"  {result.evidence}"
    yield from (f"  Note: {note}" for note in result.notes)
    yield from (
        f"  Written to {path}"
        for path in (result.path, *result.checkpoints, result.hf_checkpoint, *result.onnx)
        if path
    )


def verification_report(result: Verification) -> Iterator[str]:
    files = f"{counted(result.files, 'file matches', 'files match')} the receipt"
    if not result.ok:
        yield "Error: the output failed verification. Convert it again, or check that the source is the same."
        yield from (f"  {problem}" for problem in result.problems)
    elif result.compared:
        yield f"OK: {files}, and {counted(result.tensors, 'tensor matches', 'tensors match')} the source."
    else:
        yield f"OK: {files}, and {counted(result.tensors, 'tensor decodes', 'tensors decode')}."
    yield from result.not_compared


def batch_report(result: BatchResult) -> Iterator[str]:
    rows = [("Job", "Source", "Target", "Status", "Size", "Result")]
    for number, job in enumerate(result.jobs, 1):
        if job.error:
            rows.append((str(number), job.source, ", ".join(job.to), "failed", "", job.error))
        for output in job.outputs:
            place = f"{output.url} ({output.visibility})" if output.url else str(output.path)
            size = format_size(output.weight_bytes)
            rows.append((str(number), job.source, output.title, output.outcome, size, place))
            figures = [f"{figures_of(output.evaluation)}."] if output.evaluation else []
            yield from (f"Job {number}, {output.title}: {line}" for line in (*figures, *output.remarks))
    yield from columns(rows, "")
