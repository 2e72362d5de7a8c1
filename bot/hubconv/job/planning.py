"""From a request to planned outputs with their records."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hubconv.hub.address import is_url
from hubconv.job.access import Access
from hubconv.job.bundles import Bundle, PlannedOutput
from hubconv.job.fitting import plan_sizes
from hubconv.job.given_files import open_given_file
from hubconv.job.ladder import PlannedLadder, plan_ladder, size_if_quantized
from hubconv.job.request import Request
from hubconv.job.results import OPERATIONS, OnProgress, reporter
from hubconv.job.shared_imatrix import plan_targets
from hubconv.job.source import Source
from hubconv_core.blob import Blob
from hubconv_core.errors import Cancelled, HubconvError, UsageError
from hubconv_core.formats.imatrix import read_imatrix
from hubconv_core.loaders.choice import WrongLoader, works_with
from hubconv_core.models.family import built_in
from hubconv_core.phrases import Setting
from hubconv_core.plan import Output
from hubconv_core.planner import Planner
from hubconv_core.receipt.recording import planned_record
from hubconv_core.receipt.records import GivenFile, RecordedRecipe
from hubconv_core.source.tree import as_text
from hubconv_core.tables.containers import Container
from hubconv_core.tables.fit import FITTED, STANDARD_MIXES
from hubconv_core.tables.ladder import LADDER
from hubconv_core.tables.loaders import LOADERS, loader_for
from hubconv_core.tables.option import Kind, options_of
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.targets import TARGETS, Target
from hubconv_core.writers.measured_model import check_embedding


@dataclass(frozen=True)
class SuppliedImatrix:
    """The importance matrix that was measured for this job."""

    blob: Blob
    record: GivenFile
    # It only stands in, for a plan that is made before measuring.
    is_blank: bool = False


def plan_bundles(
    request: Request,
    source: Source,
    access: Access,
    progress: OnProgress | None = None,
    supplied: SuppliedImatrix | None = None,
) -> list[Bundle]:
    """Plans every target. All the outputs that can share a folder form one bundle."""
    options = _Options.of(request, access)
    measured = options.with_imatrix(supplied) if supplied else options
    # The matrix that `--fit` measures unasked serves only to choose types, and changes no other output.
    others = measured if request.asks_to_measure else options
    report = reporter("choosing types", progress, access.cancel, OPERATIONS)
    members = []
    for format in filter(FITTED.__contains__, request.to):
        for member in _fitted(request, source, format, measured, report):
            if member.gains_from_imatrix or others is measured:
                members.append(member)
            else:
                members += _fitted(
                    replace(request, fit=member.record.options.fit), source, format, others, report
                )
    members += _named(request, source, others)
    if measured.imatrix and any(member.record.options.imatrix for member in members):
        imatrix = read_imatrix(measured.imatrix)
        if imatrix.measurement:
            check_embedding(imatrix, source.planner.with_own_names().primary_parts[0])
    groups: dict[str | None, list[PlannedOutput]] = defaultdict(list)
    for member in members:
        groups[None if member.output.shares_folder else member.record.title].append(member)
    return [Bundle(members) for members in groups.values()]


@dataclass(frozen=True)
class _Options:
    """The recipe's values by their arguments. A given file is a blob for the planner, and else a record."""

    for_planner: Mapping[str, Any]
    for_receipt: Mapping[str, Any]
    is_imatrix_blank: bool = False

    @classmethod
    def of(cls, request: Request, access: Access) -> "_Options":
        values = vars(replace(request, imatrix=request.imatrix_file, fit=()))
        for_planner = {option.argument: values[option.argument] for option in options_of(Recipe)}
        for_receipt = dict(for_planner)
        for option in options_of(Recipe):
            if (place := values[option.argument]) and option.kind is Kind.GIVEN_FILE:
                opened = open_given_file(Setting(option.name), place, access)
                for_planner[option.argument], for_receipt[option.argument] = opened
        return cls(for_planner, for_receipt)

    def with_imatrix(self, supplied: SuppliedImatrix) -> "_Options":
        return _Options(
            {**self.for_planner, "imatrix": supplied.blob},
            {**self.for_receipt, "imatrix": supplied.record},
            supplied.is_blank,
        )

    @property
    def imatrix(self) -> Blob | None:
        blob: Blob | None = self.for_planner["imatrix"]
        return blob

    def recipe_for(self, target: Target) -> Recipe[Blob]:
        return Recipe(**_concerning(target, self.for_planner))


def _named(request: Request, source: Source, options: _Options) -> Iterator[PlannedOutput]:
    ladder = _ladder(request, source, options.recipe_for(LADDER))
    recipes = [
        (target, options.recipe_for(target))
        for target in request.targets
        if target.name in request.to or target in ladder.outputs
    ]

    def plan(target: Target, recipe: Recipe[Blob]) -> Output:
        return ladder.outputs.get(target) or _plan(request, source.planner, target, recipe)

    for each in plan_targets(plan, recipes, is_used_elsewhere=bool(request.fit)):
        changes: dict[str, Any] = {} if each.has_imatrix else {"imatrix": None}
        member = _recorded(request, source, options, each.output, changes)
        gains = each.has_imatrix and _searches_scales(each.output)
        yield replace(member, remarks=ladder.remarks.get(each.target.name, ()), gains_from_imatrix=gains)


def _searches_scales(output: Output) -> bool:
    """Tells whether an importance matrix that the output accepts changes it. Any GGUF accepts one."""
    if TARGETS[output.target].container is not Container.GGUF:
        return True
    # Other conversions never pay for importing gguf.
    from hubconv_core.writers.gguf_facts.imatrix import is_guided

    return is_guided(output.items)


def _fitted(
    request: Request,
    source: Source,
    format: str,
    options: _Options,
    report: Callable[[int, int], None],
) -> Iterator[PlannedOutput]:
    target = STANDARD_MIXES[format][0]
    recipe = options.recipe_for(target)
    widest = _plan(request, source.planner, target, recipe)
    for fitted in plan_sizes(
        source.planner,
        widest,
        replace(recipe, fit=request.fit),
        request.file_name,
        report,
        awaits_sensitivities=options.is_imatrix_blank,
    ):
        member = _recorded(request, source, options, fitted.output, {"fit": (fitted.size,)})
        yield replace(member, gains_from_imatrix=fitted.has_a_choice)


def _recorded(
    request: Request, source: Source, options: _Options, output: Output, changes: Mapping[str, Any]
) -> PlannedOutput:
    """Gives the output with its record. `changes` are the options in which it differs from the job's."""
    source_notes = [note for each in source.with_others for note in each.notes]
    output = replace(output, notes=[*source_notes, *output.notes])
    values = _concerning(TARGETS[output.target], {**options.for_receipt, **changes})
    recorded: RecordedRecipe[GivenFile] = RecordedRecipe(**values, **_chosen_family(request, source))
    if options.is_imatrix_blank:
        output = output.without_imatrix_file()
    elif recorded.imatrix and is_url(str(request.imatrix)) and not recorded.imatrix.address:
        output = _withholding_imatrix(output)
    return PlannedOutput(output, planned_record(output, source.origin, recorded))


def _ladder(request: Request, source: Source, recipe: Recipe[Blob]) -> PlannedLadder:
    if LADDER.name not in request.to:
        return PlannedLadder({}, {})

    def plan(target: Target, loader: str | None) -> Output:
        return _plan(replace(request, loader=loader or request.loader), source.planner, target, recipe)

    named = [TARGETS[name] for name in request.to if name in TARGETS]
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


def _concerning(target: Target, values: Mapping[str, Any]) -> dict[str, Any]:
    arguments = [option.argument for option in options_of(Recipe) if option.applies_to(target)]
    return {argument: values[argument] for argument in arguments}


def _chosen_family(request: Request, source: Source) -> dict[str, Any]:
    """Gives what the receipt says about `--family`. It holds a copy of a family file, and no local path."""
    family = source.choice.family
    if not request.family or not family:
        return {}
    if request.family.lower() in built_in():
        return {"family": request.family.lower(), "family_sha256": family.digest}
    name = as_text(Path(request.family).name)
    return {"family": name, "family_sha256": family.digest, "family_rules": family.rules}
