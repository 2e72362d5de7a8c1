"""Recognises a model in MLX's form, and refuses one that cannot be turned back."""

from contextlib import suppress
from dataclasses import replace

from hubconv_core.errors import HubconvError
from hubconv_core.source.mlx_signs import (
    CONVERT_THE_ORIGINAL,
    first_mlx_scales,
    is_saved_by_mlx,
    without_mark,
)
from hubconv_core.source.model import Model, Part
from hubconv_core.transforms.tidying import tidied


def from_mlx(model: Model) -> Model:
    """Decodes MLX's layers, and undoes what it does to each type whose rules are known."""
    notes: list[str] = []
    parts = [_as_original(part, model, notes) if part.primary else part for part in model.parts]
    return model.with_parts(parts, *notes)


def checked_against_mlx(model: Model) -> Model:
    """Refuses what `from_mlx` could not turn back, unless its tensors show that MLX changed none."""
    return model.with_parts(_checked(part) if part.primary else part for part in model.parts)


def noting_mlx_form(model: Model) -> Model:
    """Warns of a model that stays as MLX saved it."""
    return model.with_parts(model.parts, "The tensors stay in MLX's form, which transformers may not load.")


def is_changed_by_mlx(stored: Model, read: Model) -> bool:
    """Tells whether `from_mlx` had anything to undo. It raises for a model of which that is not known."""
    if any(is_saved_by_mlx(part.checkpoint) for part in read.primary_parts):
        checked_against_mlx(tidied(read))
    pairs = zip(stored.parts, read.parts, strict=True)
    return any(before.checkpoint.tensors != after.checkpoint.tensors for before, after in pairs)


def parameter_count(part: Part) -> int:
    """Counts the stored elements, or for a layer that MLX packed, the weights that they stand for."""
    if first_mlx_scales(part.checkpoint):
        from hubconv_core.models.mlx_types import mlx_type_of
        from hubconv_core.transforms.from_mlx.layers import decoded

        with suppress(HubconvError):
            part = decoded(part, mlx_type_of(part.config))
    return sum(tensor.count for tensor in part.checkpoint.tensors.values())


def _as_original(part: Part, model: Model, notes: list[str]) -> Part:
    if not part.is_transformers:
        return part
    is_sure = is_saved_by_mlx(part.checkpoint)
    # Early versions of MLX wrote no metadata, and tools that rewrite a file drop it.
    if not is_sure and not _is_unexplained(part, model):
        return part
    # Most sources are not MLX's, and need not pay for loading its rules.
    from hubconv_core.transforms.from_mlx.undoing import undone, undone_if_it_fits

    return undone(part, notes) if is_sure else undone_if_it_fits(part, notes)


def _is_unexplained(part: Part, model: Model) -> bool:
    """Tells whether it differs from its blueprint, and not just by a training wrapper's names."""
    if part.sign_of_quantization or not _fits_badly(part):
        return False
    return _fits_badly(tidied(model.with_parts([part])).parts[0])


def _fits_badly(part: Part) -> bool:
    return part.differences.are_faults or bool(part.differences.unused)


def _checked(part: Part) -> Part:
    """Tells by the blueprint. MLX moves axes and stacks experts, and in such models may add 1 to norms."""
    if not is_saved_by_mlx(part.checkpoint) or not (part.is_transformers or part.was_quantized):
        return part
    has_many_axes = any(len(tensor.shape) > 2 for tensor in part.checkpoint.tensors.values())
    if has_many_axes or not part.is_transformers or not part.placement or _fits_badly(part):
        raise HubconvError(
            f"{part.weights.label} was saved by MLX, which changes the names, axes and values of tensors in "
            "ways that hubconv does not know for this model.",
            CONVERT_THE_ORIGINAL,
        )
    return replace(part, checkpoint=without_mark(part.checkpoint))
