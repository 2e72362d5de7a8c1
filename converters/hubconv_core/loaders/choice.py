"""Chooses the loader for a model and a target. A pair that would load as garbage is refused here."""

from collections.abc import Mapping, Sequence

from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError
from hubconv_core.loaders.base import Fit, loader_named
from hubconv_core.phrases import Phrase, Setting
from hubconv_core.source.model import Model
from hubconv_core.tables.containers import Container
from hubconv_core.tables.loaders import GGUF_BY_BITS, LOADERS
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.suggestions import nearest_for
from hubconv_core.tables.targets import PLAIN_COPY, TARGETS, Target


class WrongLoader(HubconvError):
    """The loader cannot read this model as this target.

    `summary` is the short form, for a list that shows the pairs that do work beside it.
    """

    def __init__(
        self, model: Model, target: Target, refused: Mapping[str, str], asked_for: str | None
    ) -> None:
        reasons = "; ".join(refused.values())
        remedies = works_with(readers_of(model, target))
        own = [remedy for name in refused for remedy in loader_named(name).remedies(model)]
        self.summary = Phrase.joining(" ", [f"{reasons}.", *own, *remedies])
        # Someone who names a loader wants that loader, so the target is more likely the mistake.
        if asked_for and (nearest := _nearest_target(model, target, asked_for)):
            own.append(Phrase("The nearest that it reads is --to={}.", nearest))
        super().__init__(
            f"Cannot write {target.format} for {' or '.join(refused)}: {reasons}.",
            *own,
            *(remedies or [Phrase("This source works with {}.", _working_pairs(model, target))]),
        )


def works_with(loaders: Sequence[str], said: Phrase | None = None) -> list[Phrase]:
    """Gives a remedy that names the loaders, or none if what was `said` names them all already."""
    settings = [Setting("for", name) for name in loaders]
    unsaid = [each for each in settings if said is None or each not in said.settings]
    return [Phrase("It works with {}.", Phrase.joining(" or ", unsaid))] if unsaid else []


def loaders_for(model: Model) -> list[str]:
    """Lists the loaders that take the model as safetensors. The default comes first."""
    return [name for name, fit in _fits(model, PLAIN_COPY).items() if fit is not Fit.ON_REQUEST]


def readers_of(model: Model, target: Target) -> list[str]:
    """Lists the loaders that take the model as this target, the best first. A writer may still refuse."""
    return list(_fits(model, target))


def choose_loader(model: Model, target: Target, asked_for: str | None, recipe: Recipe[Blob]) -> str:
    if target.container is not Container.GGUF:
        _check_has_plain_tensors(model)
    readers = [name for name in LOADERS if target.name in loader_named(name).writers]
    name = asked_for or _default_loader(model, target, readers, recipe)
    verdicts = {each: loader_named(each).fit(model, target) for each in ([name] if name else readers)}
    if name and isinstance(verdicts[name], Fit):
        if model.chosen_gguf_component and verdicts[name] is not Fit.AS_IT_IS:
            raise HubconvError(
                f"{name} takes this model as one file, with no {model.chosen_gguf_component} of its own.",
                Phrase("Leave --component or --for out."),
            )
        if name in readers:
            return name
        raise WrongLoader(model, target, {name: f"{name} has no such format"}, asked_for)
    refused = {each: why for each, why in verdicts.items() if isinstance(why, str)}
    raise WrongLoader(model, target, refused, asked_for)


def _default_loader(model: Model, target: Target, readers: Sequence[str], recipe: Recipe[Blob]) -> str | None:
    """Chooses a loader when the user names none.

    A safetensors model stays with its own loader, even if only another one reads the target.
    """
    if recipe.calibration:
        return next(name for name in readers if LOADERS[name].needs_calibration)
    if len(readers) == 1:
        return readers[0]
    kind = PLAIN_COPY if target.container is Container.SAFETENSORS else target
    names = [name for name, fit in _fits(model, kind).items() if fit is not Fit.ON_REQUEST]
    if recipe.max_shard_size:
        names.sort(key=lambda name: loader_named(name).layout.is_single_file)
    return names[0] if names else None


def _fits(model: Model, target: Target) -> dict[str, Fit]:
    """Gives the loaders that read this model as this target, the best first."""
    readers = {name: loader_named(name) for name in LOADERS if not LOADERS[name].needs_calibration}
    verdicts = {
        name: each.fit(model, target) for name, each in readers.items() if target.name in each.writers
    }
    fits = {name: fit for name, fit in verdicts.items() if isinstance(fit, Fit)}
    return dict(sorted(fits.items(), key=lambda entry: entry[1]))


def _nearest_target(model: Model, wanted: Target, loader: str) -> str | None:
    """Gives the target most like `wanted` that the loader reads this model in, if there is any."""
    entry = LOADERS[loader]
    own = loader_named(loader)
    # `bf16` and `gguf:bf16` hold the same numbers.
    twins = [
        name for name, target in TARGETS.items() if target.scheme is wanted.scheme and not target.quantizes
    ]
    # Someone who asks for a GGUF wants one.
    if wanted.container is Container.GGUF:
        twins += [name for name in GGUF_BY_BITS.get(wanted.bits or 0, ()) if name != wanted.name]
    for name in (*twins, nearest_for(entry, wanted.bits), *entry.picks):
        if name in own.writers and isinstance(own.fit(model, TARGETS[name]), Fit):
            return name
    return None


def _working_pairs(model: Model, wanted: Target) -> Phrase:
    """Names one target for each loader that takes the model, the model's own loader first."""
    pairs: list[Phrase] = []
    for name in dict.fromkeys([*loaders_for(model)[:1], *LOADERS]):
        entry = LOADERS[name]
        # A loader that takes any tensors tells little, so it is named only if it is the model's own.
        if entry.needs_calibration or (entry.takes_any_tensors and pairs):
            continue
        if target := _nearest_target(model, wanted, name):
            pairs.append(Phrase("--for={} and --to={}", name, target))
    return Phrase.joining("; ", pairs)


def _check_has_plain_tensors(model: Model) -> None:
    if model.chosen_gguf_component:
        raise HubconvError(
            f"The {model.chosen_gguf_component} is a component only in GGUF.",
            Phrase("Use --to=gguf, or leave --component out."),
        )
    weights = model.primary_parts[0].weights
    if any(key.startswith("comfy.gguf.orig_shape.") for key in weights.checkpoint.fields):
        raise HubconvError(
            f"{weights.label} holds reshaped tensors, so it can only be requantized.",
            Phrase("Use --to=gguf."),
        )
