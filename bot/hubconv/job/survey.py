"""What each target would be for one source, and where the result would run. No weights are read."""

from dataclasses import dataclass

from hubconv.job.results import TargetGroup, TargetSummary
from hubconv_core.errors import HubconvError
from hubconv_core.loaders.choice import WrongLoader, works_with
from hubconv_core.phrases import Phrase
from hubconv_core.planner import Planner
from hubconv_core.tables.loaders import LOADERS, LoaderEntry, entries_of, loader_for
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.targets import PLAIN_COPY, TARGETS, Target


@dataclass(frozen=True)
class _Trial:
    """What is kept of a plan. The plans of a model with many experts are too large to keep."""

    summary: TargetSummary
    # The loaders that read its files, its own first. It is empty for a refusal.
    readers: tuple[str, ...] = ()
    lacks_scales: bool = False
    # Whether a refusal names the loaders that take this target.
    names_other_loaders: bool = False


class Survey:
    """Plans every target for its default loader, or for the one that was asked for."""

    def __init__(self, planner: Planner, loader: str | None) -> None:
        self._planner = planner
        self._loader = loader
        self._first = {name: self._trial(each, loader_for(loader, each)) for name, each in TARGETS.items()}
        self._readers = {name: planner.readers(target) for name, target in TARGETS.items()}
        self._by_loader = {
            entry.name: self._trials_for(entry) for entry in entries_of(loader) or LOADERS.values()
        }

    def targets(self) -> list[TargetSummary]:
        """Gives each target's size, or why it is refused."""
        return [self._with_other_loaders(trial) for trial in self._first.values()]

    def groups(self) -> list[TargetGroup]:
        """Gives the targets by where they run, for each loader that takes the model, its own first."""
        groups = [
            TargetGroup(
                loader=name,
                place=LOADERS[name].place,
                pick=_pick(LOADERS[name], trials),
                targets=[trial.summary for trial in trials.values()],
            )
            for name, trials in self._by_loader.items()
            if trials
        ]
        own = self._planner.loaders()[:1]
        return sorted(groups, key=lambda group: (group.loader not in own, group.pick is None))

    def _trials_for(self, entry: LoaderEntry) -> dict[str, _Trial]:
        trials = {}
        for name, first in self._first.items():
            target = TARGETS[name]
            if first.summary.loader == entry.name:
                trials[name] = first
            elif self._is_worth_listing(entry, target):
                # With many experts a plan takes a second, so the same files are not planned twice.
                trials[name] = first if entry.name in first.readers else self._trial(target, entry.name)
        return trials

    def _is_worth_listing(self, entry: LoaderEntry, target: Target) -> bool:
        """Tells whether to list a target under a loader that is not its default. Copies and casts are not."""
        if self._loader or entry.takes_any_tensors or not target.quantizes:
            return False
        # diffusers would be given any unknown file as a GGUF, which is no reason to suggest it.
        knows_model = entry.name in self._readers[PLAIN_COPY.name]
        return knows_model and entry.name in self._readers[target.name]

    def _trial(self, target: Target, loader: str | None) -> _Trial:
        try:
            output = self._planner.plan(target, loader, Recipe())
        except WrongLoader as refusal:
            # The pairs that work are in the rest of the summary.
            return _Trial(TargetSummary.refused(target.name, refusal.summary), names_other_loaders=True)
        except HubconvError as refusal:
            return _Trial(TargetSummary.refused(target.name, refusal.message))
        summary = TargetSummary(
            target=target.name,
            loader=output.loader,
            bytes=sum(file.size for file in output.files if file.part),
            estimated=any(file.estimate for file in output.files),
        )
        return _Trial(summary, (output.loader, *output.hints.also_read_by), output.hints.is_unscaled)

    def _with_other_loaders(self, trial: _Trial) -> TargetSummary:
        summary = trial.summary
        if summary.reason is None or trial.names_other_loaders:
            return summary
        target = summary.target
        able = [
            name for name, trials in self._by_loader.items() if target in trials and trials[target].readers
        ]
        if not able:
            return summary
        return TargetSummary.refused(target, Phrase("{} {}", summary.reason, works_with(able)))


def _pick(entry: LoaderEntry, trials: dict[str, _Trial]) -> str | None:
    """Chooses the first of the loader's picks that the model supports with its usual scales."""
    for name in entry.picks:
        if name in trials and trials[name].readers and not trials[name].lacks_scales:
            return name
    return None
