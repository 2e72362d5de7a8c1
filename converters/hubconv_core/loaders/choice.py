"""Chooses the loader for a model and a target. A pair that would load as garbage is refused here."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError
from hubconv_core.loaders.base import Fit, loader_named
from hubconv_core.phrases import Phrase, Setting
from hubconv_core.source.model import Model
from hubconv_core.tables.containers import Container
from hubconv_core.tables.loaders import LOADERS
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.targets import PLAIN_COPY, TARGETS, Target


class WrongLoader(HubconvError):
    """The loader cannot read this model as this target.

    `summary` is the short form, for a list that shows the pairs that do work beside it.
    """

    def __init__(self, model: Model, target: Target, refused: Mapping[str, str]) -> None:
        reasons = "; ".join(refused.values())
        working = [Setting("for", name) for name in _fits(model, target)]
        remedies = [Phrase("It works with {}.", Phrase.joining(" or ", working))] if working else []
        own = [remedy for name in refused for remedy in loader_named(name).remedies(model)]
        self.summary = Phrase.joining(" ", [f"{reasons}.", *own, *remedies])
        super().__init__(
            f"Cannot write {target.format} for {' or '.join(refused)}: {reasons}.",
            *own,
            *(remedies or [Phrase("This source works with {}.", _working_pairs(model))]),
        )


def loaders_for(model: Model) -> list[str]:
    """Lists the loaders that take the model as safetensors. The default comes first."""
    return [name for name, fit in _fits(model, PLAIN_COPY).items() if fit is not Fit.ON_REQUEST]


def choose_loader(model: Model, target: Target, asked_for: str | None, recipe: Recipe[Blob]) -> str:
    if target.container is not Container.GGUF:
        _check_has_plain_tensors(model)
    readers = [name for name in LOADERS if target.name in loader_named(name).writers]
    name = asked_for or _default_loader(model, target, readers, recipe)
    verdicts = {each: loader_named(each).fit(model, target) for each in ([name] if name else readers)}
    if name and isinstance(verdicts[name], Fit):
        if name in readers:
            return name
        raise WrongLoader(model, target, {name: f"{name} has no such format"})
    raise WrongLoader(model, target, {each: why for each, why in verdicts.items() if isinstance(why, str)})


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


def _working_pairs(model: Model) -> Phrase:
    formats: dict[str, dict[str, None]] = defaultdict(dict)
    for target in TARGETS.values():
        for name in _fits(model, target):
            formats[name][target.format] = None
    pairs = []
    for name, (first, *others) in formats.items():
        pairs.append(Phrase("--for={} and {}", name, Phrase.joining(", ", [Setting("to", first), *others])))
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
