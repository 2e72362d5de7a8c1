"""Planned outputs, the folders that they go in, and the results that describe them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hubconv.job.fitting import type_of
from hubconv.job.placeholders import safe_name
from hubconv.job.request import Request
from hubconv.job.results import OutputResult, Result, TensorGroup
from hubconv.job.source import Source
from hubconv_core.plan import Item, Output, PlannedFile
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.tables.targets import capitalized


@dataclass(frozen=True, eq=False)
class PlannedOutput:
    output: Output
    record: OutputRecord
    # Notes on the job, which the result has and the card does not.
    remarks: Sequence[str] = ()
    # Whether its bytes depend on the importance matrix that it was planned with.
    gains_from_imatrix: bool = False

    def remarking(self, *remarks: str) -> "PlannedOutput":
        return replace(self, remarks=[*self.remarks, *remarks])

    def comparable_to(self, old: OutputRecord) -> "PlannedOutput":
        """Gives the plan whose bytes an earlier output must have, to be up to date."""
        if not old.is_of_first_release or not any(file.bare_head for file in self.output.files):
            return self
        output = self.output.bare()
        sizes = {file.path: file.size for file in output.files}
        files = [
            file.model_copy(update={"bytes": sizes[file.path]})
            for file in self.record.files
            if file.path in sizes
        ]
        return PlannedOutput(output, self.record.model_copy(update={"files": files}))


@dataclass(frozen=True, eq=False)
class Bundle:
    """The outputs that share one folder or repo, with one card and one receipt."""

    members: Sequence[PlannedOutput]

    @property
    def label(self) -> str:
        labels = {member.record.label for member in self.members}
        return labels.pop() if len(labels) == 1 else "converted"

    @property
    def files(self) -> list[PlannedFile]:
        return [file for member in self.members for file in member.output.files]

    @property
    def records(self) -> list[OutputRecord]:
        return [member.record for member in self.members]


def default_name(source_name: str, label: str, suffix: str = "") -> str:
    return f"{safe_name(source_name, suffix)}-{capitalized(label)}"


def output_path(request: Request, source: Source, bundle: Bundle, bundles: Sequence[Bundle]) -> Path:
    if request.output is None:
        component = source.record.component
        name = source.record.name + (f"-{component.replace('/', '-')}" if component else "")
        return Path(default_name(name, bundle.label, source.suffix)).absolute()
    path = request.output.expanduser()
    path = path.parent.resolve() / path.name if request.file_name else path.resolve()
    return path / bundle.label if len(bundles) > 1 else path


def job_result(source: Source, outputs: list[OutputResult], fetch_bytes: int, scratch_bytes: int) -> Result:
    left_out = dict(source.model.left_out)
    return Result(
        source=source.record,
        base=source.origin.base,
        loras=source.origin.loras,
        outputs=outputs,
        left_out=left_out,
        fetch_bytes=fetch_bytes,
        scratch_bytes=scratch_bytes,
    )


def output_result(
    member: PlannedOutput, record: OutputRecord, path: Path | None, status: str
) -> OutputResult:
    converted, kept = _tensor_groups(member.output)
    notes = [*record.notes, *member.remarks]
    fitted = [file for file in member.output.files if file.part and file.head and record.fit]
    return OutputResult.of(
        record,
        path=path,
        status=status,
        converted=converted,
        kept=kept,
        notes=notes,
        types={item.tensor.name: type_of(item) for file in fitted for item in file.items if _is_typed(item)},
        evaluation=member.record.evaluation or record.evaluation,
    )


def _is_typed(item: Item) -> bool:
    return not item.kept and len(item.tensor.shape) > 1


def _tensor_groups(output: Output) -> tuple[list[TensorGroup], list[TensorGroup]]:
    """Groups the converted tensors by their new type, and the kept ones by the reason."""
    converted: dict[str, list[Item]] = defaultdict(list)
    kept: dict[str, list[Item]] = defaultdict(list)
    for file in output.files:
        if not file.part:
            continue
        for item in file.items:
            if item.kept or not file.head:
                kept[item.kept or "other component, copied as files"].append(item)
            else:
                converted[item.specs[0].dtype].append(item)
    return _groups(converted.items()), _groups(kept.items())


def _groups(grouped: Iterable[tuple[str, list[Item]]]) -> list[TensorGroup]:
    groups = [
        TensorGroup(
            label=label,
            tensors=len(items),
            source_bytes=sum(item.tensor.size for item in items),
            examples=list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", item.tensor.name) for item in items))[:12],
        )
        for label, items in grouped
    ]
    return sorted(groups, key=lambda group: -group.source_bytes)
