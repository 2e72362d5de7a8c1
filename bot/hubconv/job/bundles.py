"""From a request to planned outputs, their records, and the folders that they go in."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hubconv.job.given_files import open_given_file
from hubconv.job.request import Request, takes_calibration
from hubconv.job.results import OutputResult, Result, TensorGroup
from hubconv.job.sources import Access, Source
from hubconv_core.blob import Blob
from hubconv_core.models.family import built_in
from hubconv_core.plan import Item, Output, PlannedFile, Recipe
from hubconv_core.receipt.recording import planned_record
from hubconv_core.receipt.records import GivenFile, OptionsRecord, OutputRecord
from hubconv_core.source.tree import as_text
from hubconv_core.targets import TARGETS, Target, format_of


@dataclass(frozen=True, eq=False)
class Planned:
    output: Output
    record: OutputRecord


@dataclass(frozen=True, eq=False)
class Bundle:
    """The outputs that share one folder or repo, with one card and one receipt."""

    members: Sequence[Planned]

    @property
    def label(self) -> str:
        formats = {format_of(member.output.target) for member in self.members}
        return formats.pop() if len(formats) == 1 else "converted"

    @property
    def files(self) -> list[PlannedFile]:
        return [file for member in self.members for file in member.output.files]

    @property
    def records(self) -> list[OutputRecord]:
        return [member.record for member in self.members]


def plan_bundles(request: Request, source: Source, access: Access) -> list[Bundle]:
    imatrix = open_given_file("--imatrix", request.imatrix, access) if request.imatrix else None
    calibration = (
        open_given_file("--calibration", request.calibration, access) if request.calibration else None
    )
    planned = []
    for target in map(TARGETS.__getitem__, request.to):
        recipe, options = _recipe(request, source, target, imatrix)
        if calibration and takes_calibration(target.name):
            recipe, options = (
                replace(recipe, calibration=calibration[0]),
                options.model_copy(update={"calibration": calibration[1]}),
            )
        output = source.planner.plan(target, request.loader, recipe)
        output = replace(
            output, notes=[*(note for each in source.with_others for note in each.notes), *output.notes]
        )
        planned.append(Planned(output, planned_record(output, source.origin, options)))
    sharing = [entry for entry in planned if entry.output.shares_folder]
    bundles = [Bundle([entry]) for entry in planned if entry not in sharing] + [Bundle(sharing)] * bool(
        sharing
    )
    return sorted(bundles, key=lambda bundle: planned.index(bundle.members[0]))


def _recipe(
    request: Request, source: Source, target: Target, imatrix: tuple[Blob, GivenFile] | None
) -> tuple[Recipe, OptionsRecord]:
    """The options that concern this target, for the planner and for the receipt."""
    family, family_name = source.choice.family, request.family and request.family.lower()
    scale_search = request.scale_search if target.name == "nvfp4" else None
    recipe = Recipe(
        request.keep, request.exclude, request.max_shard_size, request.file_name, scale_search=scale_search
    )
    is_built_in = family_name in built_in()
    options = OptionsRecord(
        keep=list(request.keep),
        exclude=list(request.exclude),
        family=request.family and (family_name if is_built_in else as_text(Path(request.family).name)),
        family_sha256=family.digest if family else None,
        family_rules=family.rules if family and not is_built_in else None,
        max_shard_size=request.max_shard_size,
        scale_search=scale_search,
    )
    if not target.is_gguf:
        return recipe, options
    types = tuple(
        (glob, dtype) for glob, _, dtype in (entry.rpartition("=") for entry in request.tensor_type)
    )
    blob, record = imatrix or (None, None)
    own = {"tensor_type": list(request.tensor_type), "arch": request.arch, "imatrix": record}
    return replace(recipe, tensor_types=types, arch=request.arch, imatrix=blob), options.model_copy(
        update=own
    )


def default_name(source_name: str, label: str, suffix: str = "") -> str:
    """Valid for a folder and for a Hub repo. `suffix` names any LoRAs, and is never cut off."""
    name = re.sub(r"(?:[^A-Za-z0-9_]){2,}|[^A-Za-z0-9_.]", "-", source_name.rpartition("/")[2])
    return f"{name[: 80 - len(suffix)].strip('.-') or 'model'}{suffix}-{format_of(label).upper()}"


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


def output_result(output: Output, record: OutputRecord, path: Path | None, status: str) -> OutputResult:
    converted, kept = _tensor_groups(output)
    return OutputResult.of(record, path=path, status=status, converted=converted, kept=kept)


def _tensor_groups(output: Output) -> tuple[list[TensorGroup], list[TensorGroup]]:
    """The converted tensors by their new type, and the kept ones by the reason."""
    converted: dict[str, list[Item]] = defaultdict(list)
    kept: dict[str, list[Item]] = defaultdict(list)
    for file in output.files:
        for item in file.items if file.part else ():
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
