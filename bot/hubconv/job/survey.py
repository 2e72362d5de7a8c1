"""What each target would be for one source, and where the result would run. No weights are read."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from hubconv.card.groups import picks_for
from hubconv.job.expert_sample import ExpertSample
from hubconv.job.ladder import Rung, choose
from hubconv.job.results import LadderSummary, TargetGroup, TargetSummary
from hubconv_core.errors import HubconvError
from hubconv_core.loaders.choice import WrongLoader, works_with
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Output
from hubconv_core.planner import Planner
from hubconv_core.tables.ladder import NEED_IMATRIX, RUNGS
from hubconv_core.tables.loaders import LOADERS, LoaderEntry, entries_of, loader_for
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.schemes import FP8_BLOCK, W4A16, W8A8
from hubconv_core.tables.targets import PLAIN_COPY, TARGETS, Target

# Programs rely on the exact size of every other target for its default loader.
_MAY_BE_ESTIMATED = (FP8_BLOCK, W8A8, W4A16)


@dataclass(frozen=True)
class _Trial:
    """What is kept of a plan. The plans of a model with many experts are too large to keep."""

    summary: TargetSummary
    # The loaders that this outcome holds for: those that read the files, or the one that refused.
    loaders: tuple[str, ...] = ()
    lacks_scales: bool = False
    rung: Rung | None = None
    use: str = ""

    @property
    def works(self) -> bool:
        return self.summary.refusal is None


class Survey:
    """Plans every target for its default loader, or for the one that was asked for."""

    def __init__(self, planner: Planner, asked_for: str | None, ceiling: int | None) -> None:
        """Plans. `ceiling` is the size of a source that is quantized, above which a ladder has no rung."""
        self._ceiling = ceiling
        self._planner = planner
        self._asked_for = asked_for
        self._readers = {name: planner.readers(target) for name, target in TARGETS.items()}
        self._sample = ExpertSample()
        self._usual = {name: self._usual_trial(target) for name, target in TARGETS.items()}
        entries = entries_of(asked_for) or LOADERS.values()
        self._by_loader = {entry.name: self._trials_for(entry) for entry in entries}

    def targets(self) -> list[TargetSummary]:
        """Gives each target's size, or why it is refused and any other loader that would take it."""
        return [self._with_other_loaders(trial.summary) for trial in self._usual.values()]

    def groups(self) -> list[TargetGroup]:
        """Gives the targets by where they run, for each loader that takes the model, its own first."""
        groups = [
            TargetGroup(
                loader=name,
                place=LOADERS[name].place,
                pick=_pick(LOADERS[name], trials),
                targets=[trial.summary for trial in trials.values()],
                ladder=_ladder(trials, self._ceiling),
            )
            for name, trials in self._by_loader.items()
            if trials
        ]
        own = self._planner.loaders()[:1]
        return sorted(groups, key=lambda group: (group.loader not in own, group.pick is None))

    def _usual_trial(self, target: Target) -> _Trial:
        loader = loader_for(self._asked_for, target)
        if target.scheme in _MAY_BE_ESTIMATED and not loader:
            return self._quick_trial(target, loader)
        return self._trial(target, loader)

    def _trials_for(self, entry: LoaderEntry) -> dict[str, _Trial]:
        trials = {}
        for name, usual in self._usual.items():
            if entry.name in usual.loaders:
                trials[name] = usual
            elif self._is_worth_trying(entry, TARGETS[name]):
                trials[name] = self._quick_trial(TARGETS[name], entry.name)
        return trials

    def _is_worth_trying(self, entry: LoaderEntry, target: Target) -> bool:
        """Tells whether to list a target under a loader that is not its default. Copies and casts are not."""
        if self._asked_for or entry.takes_any_tensors or not target.quantizes:
            return False
        # diffusers would be given any unknown file as a GGUF, which is no reason to suggest it.
        knows_model = entry.name in self._readers[PLAIN_COPY.name]
        return knows_model and entry.name in self._readers[target.name]

    def _trial(self, target: Target, loader: str | None) -> _Trial:
        try:
            output = self._planner.plan(target, loader, Recipe())
        except WrongLoader as refusal:
            # The pairs that work are in the rest of the summary.
            return _Trial(TargetSummary.refused(target.name, refusal.summary))
        except HubconvError as refusal:
            refusing = [loader] if loader else self._readers[target.name][:1]
            return _Trial(TargetSummary.refused(target.name, refusal.message), tuple(refusing))
        return _planned(output)

    def _quick_trial(self, target: Target, loader: str | None) -> _Trial:
        """Estimates the size of a model with many experts. Any doubt is settled by a whole plan."""
        with suppress(HubconvError):
            output = self._planner.sampling(self._sample.of).plan(target, loader, Recipe())
            if (left_out := self._sample.bytes_left_out(output)) is not None:
                return _planned(output, left_out)
        return self._trial(target, loader)

    def _with_other_loaders(self, summary: TargetSummary) -> TargetSummary:
        if summary.reason is None:
            return summary
        target = summary.target
        able = [name for name, trials in self._by_loader.items() if target in trials and trials[target].works]
        return TargetSummary.refused(
            target, Phrase.joining(" ", [summary.reason, *works_with(able, summary.reason)])
        )


def _planned(output: Output, bytes_left_out: int = 0) -> _Trial:
    summary = TargetSummary(
        target=output.target,
        loader=output.loader,
        bytes=sum(file.size for file in output.files if file.part) + bytes_left_out,
        estimated=bytes_left_out > 0 or any(file.estimate for file in output.files),
    )
    rung = Rung.of(output) if TARGETS[output.target] in RUNGS else None
    hints = output.hints
    return _Trial(summary, (output.loader, *hints.also_read_by), hints.is_unscaled, rung, hints.use)


def _ladder(trials: Mapping[str, _Trial], ceiling: int | None) -> LadderSummary | None:
    names = [target.name for target in RUNGS if target.name in trials and target.name not in NEED_IMATRIX]
    rungs = {name: rung for name in names if (rung := trials[name].rung)}
    kept = choose(rungs, ceiling).kept
    # By path, since the types may share a file.
    sizes = {path: size for name in kept for path, size in rungs[name].file_sizes.items()}
    return LadderSummary(targets=kept, bytes=sum(sizes.values())) if kept else None


def _pick(entry: LoaderEntry, trials: Mapping[str, _Trial]) -> str | None:
    """Chooses the first of the loader's picks that the model supports with its usual scales."""
    use = next((trial.use for trial in trials.values() if trial.use), "")
    for name in picks_for(entry.name, use):
        if name in trials and trials[name].works and not trials[name].lacks_scales:
            return name
    return None
