"""Applies the rules in `models/mlx/` backwards."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hubconv_core.errors import HubconvError
from hubconv_core.globs import Globs
from hubconv_core.models.mlx_types import MlxType, mlx_type_of
from hubconv_core.models.recognition import recognise
from hubconv_core.source.mlx_signs import CONVERT_THE_ORIGINAL, without_mark
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import by_new_name, mapped
from hubconv_core.transforms.from_mlx.configs import with_own_type, with_tied_head, without_dropped_modules
from hubconv_core.transforms.from_mlx.layers import decoded
from hubconv_core.transforms.from_mlx.names import with_own_prefix, with_own_words
from hubconv_core.transforms.from_mlx.stacks import unstacked, with_cut_joined
from hubconv_core.transforms.to_mlx.axes import with_axes

_UNDONE_NOTE = (
    "The source was saved by MLX. Its tensors were given the names and the form that transformers has."
)
_NO_TOWER_NOTE = "MLX saved only the language model, so only text will work."


def undone(part: Part, notes: list[str]) -> Part:
    """Gives the part as transformers has it. A type without rules is only decoded, and stays marked."""
    result = _undone(_recognised(replace(part, config=with_own_type(part.config))), notes)
    # A family of the user's choice has no blueprint, which the undoing needs.
    has_chosen_family = part.match.blueprint is None and _recognised(part).match.blueprint is not None
    return replace(result, match=part.match) if has_chosen_family else result


def _undone(part: Part, notes: list[str]) -> Part:
    rules = mlx_type_of(part.config)
    part = decoded(part, rules)
    if rules is None or part.sign_of_quantization:
        return part
    stored = part.checkpoint.tensors
    result = _renamed(part, _with_own_values(stored, rules), rules)
    if rules.axes:
        # Some tools write MLX's metadata or layers, and leave the rest for mlx-lm to change as it loads.
        unmoved = _renamed(part, stored, rules)
        if _count_misfits(unmoved) < _count_misfits(result):
            _check_norms_are_told(part, rules)
            result = unmoved
    result = with_tied_head(without_dropped_modules(result, rules), rules)
    if result.checkpoint.tensors != stored:
        notes.append(_UNDONE_NOTE)
    if rules.towers and not any(map(Globs(rules.towers).match, stored)) and not _has_tower(result):
        notes.append(_NO_TOWER_NOTE)
    return replace(result, checkpoint=without_mark(result.checkpoint))


def undone_if_it_fits(part: Part, notes: list[str]) -> Part:
    """Takes a part without MLX's signs for MLX's if that explains tensors which nothing else does."""
    if mlx_type_of(part.config) is None:
        return part
    own_notes: list[str] = []
    try:
        result = undone(part, own_notes)
    except HubconvError:
        return part
    is_changed = result.checkpoint.tensors != part.checkpoint.tensors
    is_better = part.differences.are_faults or len(result.differences.unused) < len(part.differences.unused)
    if not is_changed or not is_better or result.differences.are_faults:
        return part
    notes += own_notes
    return result


def _with_own_values(tensors: Mapping[str, Tensor], rules: MlxType) -> dict[str, Tensor]:
    """Moves axes back, and takes the 1 out of the norms. MLX does both to a model, or neither."""
    shifted = Globs(rules.plus_one)
    orders = [(Globs([pattern]), order) for pattern, order in rules.axes.items()]
    result = {}
    for name, tensor in tensors.items():
        for moved, order in orders:
            if len(tensor.shape) == len(order) and moved.match(name):
                tensor = with_axes(tensor, tuple(map(int, np.argsort(order))))
                break
        if len(tensor.shape) == 1 and shifted.match(name):
            tensor = replace(mapped(tensor, lambda values: values - np.float32(1)), dtype=tensor.dtype)
        result[name] = tensor
    return result


def _renamed(part: Part, tensors: Mapping[str, Tensor], rules: MlxType) -> Part:
    named = by_new_name((with_own_prefix(name, rules), each) for name, each in tensors.items())
    if rules.plus_one:
        # MLX runs none of these, so nothing tells whether their norms hold the 1.
        dropped = Globs(rules.dropped)
        named = {name: each for name, each in named.items() if not dropped.match(name)}
    for cut in rules.cuts:
        named = with_cut_joined(named, cut)
    experts, others = unstacked(named, rules.experts) if rules.experts else ([], list(named.values()))
    renamed = [(with_own_words(each.name, rules), each) for each in others]
    return _recognised(part.with_tensors(by_new_name([*renamed, *((each.name, each) for each in experts)])))


def _recognised(part: Part) -> Part:
    return replace(part, match=recognise(part.checkpoint.tensors, part.config))


def _count_misfits(part: Part) -> int:
    return len(part.differences.misshapen) + len(part.differences.missing)


def _has_tower(part: Part) -> bool:
    sections = part.placement.sections if part.placement else ()
    return any(each.is_tower and each.names for each in sections)


def _check_norms_are_told(part: Part, rules: MlxType) -> None:
    """Refuses unmoved axes where norms may hold a 1. To a quantized one, MLX adds the 1 as it loads."""
    if rules.plus_one and not part.was_quantized:
        raise HubconvError(
            f"{part.weights.label} is marked as saved by MLX, which adds 1 to such a model's norms, but its "
            "convolutions are as transformers saves them. So nothing tells what the norms hold.",
            CONVERT_THE_ORIGINAL,
        )
