"""Chooses the rungs of `gguf:ladder` that are worth writing for one model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from hubconv_core.errors import Cancelled, HubconvError, some_of
from hubconv_core.loaders.base import loader_named
from hubconv_core.phrases import Phrase, as_flag
from hubconv_core.plan import Output
from hubconv_core.receipt.fingerprint import digest_of
from hubconv_core.source.model import Model
from hubconv_core.tables.ladder import LADDER, NEED_IMATRIX, RUNGS
from hubconv_core.tables.loaders import GGUF_BY_BITS
from hubconv_core.tables.targets import TARGETS, Target

# The types that people and apps look for first.
_BEST_KNOWN = [names[0] for names in GGUF_BY_BITS.values()]


@dataclass(frozen=True)
class Rung:
    """What a plan of one type comes to."""

    # A hash of every tensor's type. Two plans of one model with the same hash write the same tensors.
    types: str
    tensor_bytes: int
    # False if no tensor has the type that names it, as when no row is a whole number of its blocks.
    is_as_named: bool
    file_sizes: Mapping[str, int]

    @classmethod
    def of(cls, output: Output) -> Self:
        files = [file for file in output.files if file.part]
        specs = [item.specs[0] for file in files for item in file.items]
        scheme = TARGETS[output.target].scheme
        return cls(
            types=digest_of([(spec.name, spec.dtype) for spec in specs]),
            tensor_bytes=sum(spec.size for spec in specs),
            is_as_named=scheme is not None and any(spec.dtype == scheme.dtype for spec in specs),
            file_sizes={file.path: file.size for file in files},
        )


@dataclass
class Choice:
    kept: list[str] = field(default_factory=list)
    # The skipped rungs, by the target that has the same tensors.
    twins: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    too_large: list[str] = field(default_factory=list)


def size_if_quantized(model: Model) -> int | None:
    """Gives the bytes of a quantized source's tensors. No larger file could be more precise than it is."""
    parts = model.primary_parts
    if not any(part.sign_of_quantization for part in parts):
        return None
    return sum(tensor.size for part in parts for tensor in part.checkpoint.tensors.values())


def choose(rungs: Mapping[str, Rung], ceiling: int | None, named: Collection[str] = ()) -> Choice:
    """Keeps one of each set of twins. The targets that were `named` beside the ladder always stay."""

    def rank(name: str) -> tuple[bool, ...]:
        return name not in named, not rungs[name].is_as_named, name not in _BEST_KNOWN

    choice = Choice()
    for name, rung in rungs.items():
        best = min((other for other in rungs if rungs[other].types == rung.types), key=rank)
        if name in named:
            choice.kept.append(name)
        elif ceiling is not None and rung.tensor_bytes > ceiling:
            choice.too_large.append(name)
        elif best != name:
            choice.twins[best].append(name)
        else:
            choice.kept.append(name)
    return choice


@dataclass(frozen=True)
class PlannedLadder:
    outputs: Mapping[Target, Output]
    # What to tell the user with each output, by its target's name.
    remarks: Mapping[str, list[str]]


def plan_ladder(
    plan: Callable[[Target, str | None], Output],
    named: Collection[Target],
    ceiling: int | None,
    *,
    has_imatrix: bool,
) -> PlannedLadder:
    """Plans the rungs, and the GGUF targets `named` beside them. `plan` takes a target and a loader."""
    outputs = {target: plan(target, None) for target in dict.fromkeys([RUNGS[0], *named])}
    loader = outputs[RUNGS[0]].loader
    skipped: dict[str, list[str]] = defaultdict(list)
    for target in RUNGS:
        if target in outputs:
            continue
        if target.name not in loader_named(loader).writers:
            skipped[f"{loader} does not read them."].append(target.name)
        elif target.name in NEED_IMATRIX and not has_imatrix:
            skipped["They need --imatrix."].append(target.name)
        else:
            try:
                outputs[target] = plan(target, loader)
            except Cancelled:
                raise
            except HubconvError as refusal:
                skipped[refusal.cause.worded(as_flag)].append(target.name)
    rungs = {each.name: Rung.of(outputs[each]) for each in (*RUNGS, *named) if each in outputs}
    choice = choose(rungs, ceiling, [target.name for target in named])
    if not choice.kept:
        raise HubconvError(
            f"Every type of {LADDER.name} would be larger than this source, which is already quantized.",
            Phrase("Convert the full-precision original, or name a type with --to."),
        )
    if choice.too_large:
        skipped["The source is already quantized, and smaller."] = choice.too_large
    remarks = {
        name: [_skipped(twins, f"The tensors would be the same as those of {name}.")]
        for name, twins in choice.twins.items()
    }
    remarks.setdefault(choice.kept[-1], []).extend(_skipped(names, why) for why, names in skipped.items())
    return PlannedLadder({TARGETS[name]: outputs[TARGETS[name]] for name in choice.kept}, remarks)


def _skipped(names: list[str], reason: str) -> str:
    return f"The ladder skips {some_of(names, len(RUNGS))}. {reason}"
