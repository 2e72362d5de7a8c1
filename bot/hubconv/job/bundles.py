"""From a request to planned outputs, their records, and the folders that they go in."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hubconv.hub.address import is_url
from hubconv.job.given_files import open_given_file
from hubconv.job.ladder import PlannedLadder, plan_ladder, size_if_quantized
from hubconv.job.placeholders import safe_name
from hubconv.job.request import Request
from hubconv.job.results import OutputResult, Result, TensorGroup
from hubconv.job.shared_imatrix import plan_targets
from hubconv.job.sources import Access, Source
from hubconv_core.blob import Blob
from hubconv_core.errors import Cancelled, HubconvError, UsageError
from hubconv_core.loaders.choice import WrongLoader, works_with
from hubconv_core.models.family import built_in
from hubconv_core.phrases import Setting
from hubconv_core.plan import Item, Output, PlannedFile
from hubconv_core.planner import Planner
from hubconv_core.receipt.recording import planned_record
from hubconv_core.receipt.records import GivenFile, OutputRecord, RecordedRecipe
from hubconv_core.source.tree import as_text
from hubconv_core.tables.ladder import LADDER
from hubconv_core.tables.loaders import LOADERS, loader_for
from hubconv_core.tables.option import Kind, Option, options_of
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.targets import TARGETS, Target, capitalized, label_of


@dataclass(frozen=True, eq=False)
class PlannedOutput:
    output: Output
    record: OutputRecord
    # Notes on the job, which the result has and the card does not.
    remarks: Sequence[str] = ()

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
        labels = {label_of(member.output.target) for member in self.members}
        return labels.pop() if len(labels) == 1 else "converted"

    @property
    def files(self) -> list[PlannedFile]:
        return [file for member in self.members for file in member.output.files]

    @property
    def records(self) -> list[OutputRecord]:
        return [member.record for member in self.members]


def plan_bundles(request: Request, source: Source, access: Access) -> list[Bundle]:
    """Plans every target. All the outputs that can share a folder form one bundle."""
    for_planner: dict[Option, object] = {}
    for_receipt: dict[Option, object] = {}
    for option in options_of(Recipe):
        value = getattr(request, option.argument)
        if value and option.kind is Kind.GIVEN_FILE:
            for_planner[option], for_receipt[option] = open_given_file(Setting(option.name), value, access)
        else:
            for_planner[option] = value
            for_receipt[option] = value
    source_notes = [note for each in source.with_others for note in each.notes]
    groups: dict[str | None, list[PlannedOutput]] = defaultdict(list)
    ladder = _ladder(request, source, Recipe(**_concerning(LADDER, for_planner)))
    recipes: list[tuple[Target, Recipe[Blob]]] = [
        (target, Recipe(**_concerning(target, for_planner)))
        for target in request.targets
        if target.name in request.to or target in ladder.outputs
    ]

    def plan(target: Target, recipe: Recipe[Blob]) -> Output:
        return ladder.outputs.get(target) or _plan(request, source.planner, target, recipe)

    for each in plan_targets(plan, recipes):
        target = each.target
        output = replace(each.output, notes=[*source_notes, *each.output.notes])
        recorded: RecordedRecipe[GivenFile] = RecordedRecipe(
            **_concerning(target, for_receipt), **_chosen_family(request, source)
        )
        if not each.has_imatrix:
            recorded = replace(recorded, imatrix=None)
        if recorded.imatrix and is_url(str(request.imatrix)) and not recorded.imatrix.address:
            output = _withholding_imatrix(output)
        record = planned_record(output, source.origin, recorded)
        planned = PlannedOutput(output, record, ladder.remarks.get(target.name, ()))
        groups[None if output.shares_folder else target.name].append(planned)
    return [Bundle(members) for members in groups.values()]


def _ladder(request: Request, source: Source, recipe: Recipe[Blob]) -> PlannedLadder:
    if LADDER.name not in request.to:
        return PlannedLadder({}, {})

    def plan(target: Target, loader: str | None) -> Output:
        return _plan(replace(request, loader=loader or request.loader), source.planner, target, recipe)

    named = [TARGETS[name] for name in request.to if name != LADDER.name]
    beside = [target for target in named if target.container is LADDER.container]
    ceiling = size_if_quantized((source.base or source).model)
    return plan_ladder(plan, beside, ceiling, has_imatrix=recipe.imatrix is not None)


def _withholding_imatrix(output: Output) -> Output:
    withheld = output.without_imatrix_file()
    if len(withheld.files) == len(output.files):
        return output
    note = "The importance matrix is in a private or gated repo, so it was not copied."
    return replace(withheld, notes=[*output.notes, note])


def _plan(request: Request, planner: Planner, target: Target, recipe: Recipe[Blob]) -> Output:
    """Plans one target. If its default loader refuses the model, the error names any that would not."""
    try:
        return planner.plan(target, loader_for(request.loader, target), recipe, request.file_name)
    except HubconvError as refusal:
        if request.loader or isinstance(refusal, UsageError | WrongLoader | Cancelled):
            raise
        able = _other_able_loaders(planner, target, recipe, request.file_name)
        if remedies := works_with(able, refusal.message):
            raise HubconvError(refusal.cause, *refusal.remedies, *remedies) from refusal
        raise


def _other_able_loaders(
    planner: Planner, target: Target, recipe: Recipe[Blob], file_name: str | None
) -> list[str]:
    able = []
    for loader in planner.readers(target)[1:]:
        # A loader that checks nothing would also take a damaged source.
        if LOADERS[loader].takes_any_tensors:
            continue
        with suppress(HubconvError):
            planner.plan(target, loader, recipe, file_name)
            able.append(loader)
    return able


def _concerning(target: Target, values: Mapping[Option, object]) -> dict[str, Any]:
    return {option.argument: value for option, value in values.items() if option.applies_to(target)}


def _chosen_family(request: Request, source: Source) -> dict[str, Any]:
    """Gives what the receipt says about `--family`. It holds a copy of a family file, and no local path."""
    family = source.choice.family
    if not request.family or not family:
        return {}
    if request.family.lower() in built_in():
        return {"family": request.family.lower(), "family_sha256": family.digest}
    name = as_text(Path(request.family).name)
    return {"family": name, "family_sha256": family.digest, "family_rules": family.rules}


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
    return OutputResult.of(record, path=path, status=status, converted=converted, kept=kept, notes=notes)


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
