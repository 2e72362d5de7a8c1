"""Replaces the weights of one of the base's parts, and refuses tensors that do not fit it."""

from collections.abc import Mapping
from dataclasses import replace

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.models.recognition import recognise
from hubconv_core.phrases import Phrase
from hubconv_core.source.config_only import NoWeights
from hubconv_core.source.model import Part
from hubconv_core.tensor import Checkpoint, Tensor
from hubconv_core.tensor_views import by_new_name
from hubconv_core.units import counted

CHECK_THE_BASE = Phrase("Check that --onto is the model that it was trained from.")


def filled(base: Part, tensors: Mapping[str, Tensor], source: Part) -> tuple[Part, str]:
    """Gives the base's part with these tensors of `source`, and a report of what came from where."""
    if isinstance(base.weights, NoWeights):
        return _filled_whole(base, tensors, source)
    own = base.checkpoint.tensors
    label = base.weights.label
    if unknown := [name for name in tensors if name not in own]:
        raise HubconvError(
            f"The base's {label} has no place for {some_of(unknown)} of {source.weights.label}.",
            CHECK_THE_BASE,
        )
    if not tensors:
        raise HubconvError(f"{source.weights.label} has no tensor for the base's {label}.", CHECK_THE_BASE)
    replaced = {name: _shaped_like(own[name], tensor, source) for name, tensor in tensors.items()}
    report = f"{label}: {counted(len(replaced), 'tensor comes', 'tensors come')} from {source.weights.label}"
    if lacking := [name for name in own if name not in replaced]:
        report += f", and {len(lacking):,} that it lacks from the base ({some_of(lacking)})"
    checkpoint = Checkpoint({**own, **replaced}, base.checkpoint.metadata)
    was_quantized = source.was_quantized or (base.was_quantized and bool(lacking))
    return replace(base, checkpoint=checkpoint, was_quantized=was_quantized), f"{report}."


def _filled_whole(base: Part, tensors: Mapping[str, Tensor], source: Part) -> tuple[Part, str]:
    """Fills a base that has only a config. `check_fits_config` judges the result."""
    part = replace(
        base,
        match=recognise(tensors, base.config),
        checkpoint=Checkpoint(by_new_name(tensors.items()), {}),
        was_quantized=source.was_quantized,
    )
    subject = "The one tensor comes" if len(tensors) == 1 else f"All {len(tensors):,} tensors come"
    return part, f"{subject} from {source.weights.label}, since the base has none."


def check_fits_config(part: Part, name: str) -> None:
    """Refuses the model called `name` unless its tensors are just those that the base's config implies."""
    fit = part.denoiser_fit
    assert fit is not None
    found = fit.differences
    if unknown := [*fit.placement.unplaced, *found.unused]:
        raise HubconvError(
            f"The base's {fit.blueprint.model_type} has no place for {some_of(unknown)} of {name}.",
            CHECK_THE_BASE,
        )
    if found.misshapen:
        raise HubconvError(
            f"{name} does not fit the base's config.json: {some_of(found.misshapen)}.", CHECK_THE_BASE
        )
    if found.missing:
        raise HubconvError(
            f"{name} lacks {some_of(found.missing)}, and the base has only a config.json.",
            Phrase("Give --onto the model that it was trained from, with its weights."),
        )


def _shaped_like(old: Tensor, new: Tensor, source: Part) -> Tensor:
    if new.shape == old.shape:
        return new if new.name == old.name else replace(new, name=old.name)
    # A 1x1 convolution and a Linear layer hold the same values.
    if new.shape == (*old.shape, 1, 1) or old.shape == (*new.shape, 1, 1):
        return replace(new, name=old.name, shape=old.shape)
    raise HubconvError(
        f"{old.name} is {list(new.shape)} in {source.weights.label} and {list(old.shape)} in the base.",
        CHECK_THE_BASE,
    )
