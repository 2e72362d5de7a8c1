"""Renames, fuses and cuts a denoiser's tensors between diffusers' layout and the original one.

The tables agree with the converters in loaders/single_file_utils.py of diffusers 0.43.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.globs import Globs
from hubconv_core.models.family import Family
from hubconv_core.phrases import Phrase
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import by_new_name, joined, some_rows, stacked
from hubconv_core.transforms.name_table import NameTable, Renamer

Tensors = Mapping[str, Tensor]


def to_original_names(tensors: Tensors, family: Family, table: NameTable | None = None) -> dict[str, Tensor]:
    """Takes bare names in diffusers' layout. A part of a UNet needs the `table` of the whole."""
    tensors = _split(_without(tensors, family.dropped), family)
    table = table or NameTable(family, tensors)
    if unknown := [name for name in tensors if table.original(name) is None]:
        raise no_place_in_comfyui(family, unknown)
    renamed = []
    for original, names, tensor in _fused(tensors, table):
        if len(names) == 1:
            tensor = _in_other_order(tensor, original, _weight_beside(tensors, names[0]), table)
        renamed.append((original, _reshaped(tensor, original, family, for_diffusers=False)))
    return by_new_name(renamed)


def _without(tensors: Tensors, globs: Iterable[str]) -> Tensors:
    unwanted = Globs(globs)
    return {name: tensor for name, tensor in tensors.items() if not unwanted.match(name)}


def _split(tensors: Tensors, family: Family) -> Tensors:
    """Cuts the layers that are fused in diffusers, and separate in the original."""
    if not family.splits:
        return tensors
    splits = Renamer(family.splits, other_names_stay=True)
    pieces: list[tuple[str, Tensor]] = []
    for name, tensor in tensors.items():
        names = splits.pieces(name)
        if len(names) == 1:
            pieces.append((names[0], tensor))
        elif tensor.shape and (spans := row_spans(len(names), tensor)):
            pieces += _cut(tensor, names, spans)
        else:
            raise no_place_in_comfyui(family, [name])
    return by_new_name(pieces)


def no_place_in_comfyui(family: Family, names: Sequence[str]) -> HubconvError:
    return HubconvError(
        f"ComfyUI's {family.title} has no place for {some_of(names)}.",
        Phrase("This is another variant of the model: convert it --for=diffusers."),
    )


def needs_repair(tensors: Tensors, family: Family) -> bool:
    """Tells whether some of these bare original names are in a spelling that ComfyUI does not read."""
    repairs = Renamer(family.repairs, other_names_stay=False)
    return bool(family.repairs) and any(repairs.original(name) for name in tensors)


def repaired(tensors: Tensors, family: Family) -> Tensors:
    """Gives such tensors the names that ComfyUI reads, which may mean fusing q, k and v."""
    if not needs_repair(tensors, family):
        return tensors
    return _fused_by(tensors, family.repairs)


def _fused_by(tensors: Tensors, renames: Mapping[str, str | Sequence[str]]) -> dict[str, Tensor]:
    table = Renamer(renames, other_names_stay=True)
    return by_new_name((original, tensor) for original, _, tensor in _fused(tensors, table))


def _fused(tensors: Tensors, table: Renamer) -> Iterator[tuple[str, list[str], Tensor]]:
    """Yields each original name, the names that it comes from, and their tensor."""
    groups = defaultdict(list)
    for name in tensors:
        groups[str(table.original(name))].append(name)
    for original, found in groups.items():
        names = table.pieces(original)
        if len(names) < 2 or found == [original]:
            yield from ((original, [name], tensors[name]) for name in found)
            continue
        pieces = [tensors[name] for name in names if name in tensors]
        have_same_rows = all(piece.shape for piece in pieces) and len({p.shape[1:] for p in pieces}) == 1
        if sorted(names) != sorted(found) or not have_same_rows:
            raise HubconvError(
                f"{original} is made of {', '.join(names)}, which are not all there or do not fit.",
                "Check the source.",
            )
        yield original, names, stacked(original, pieces)


def to_diffusers_names(tensors: Tensors, family: Family, like: Tensors | None = None) -> dict[str, Tensor]:
    """Takes bare original names. `like` is a model in diffusers' layout, whose shapes say where to cut.

    Markers and constants are left out, since diffusers has them in its configs and its code.
    """
    tensors = repaired(_without(tensors, [*family.dropped, *family.only_in_comfyui]), family)
    table = NameTable(family, like or tensors)
    renamed: list[tuple[str, Tensor]] = []
    for name, tensor in tensors.items():
        others = table.pieces(name)
        weight = _weight_beside(tensors, name)
        if len(others) == 1:
            tensor = _in_other_order(tensor, name, weight, table)
            renamed.append((others[0], _reshaped(tensor, name, family, for_diffusers=True)))
            continue
        spans = _spans_like(others, tensor, like or {})
        if not spans and weight and others and tensor.shape[:1] == weight.shape[:1]:
            spans = row_spans(len(others), weight)
        if not spans:
            raise HubconvError(
                f"diffusers' {family.title} has no place for {name}.", Phrase("Convert it --for=comfyui.")
            )
        renamed += _cut(tensor, others, spans)
    result = by_new_name(renamed)
    return _fused_by(result, family.splits) if family.splits else result


def _cut(tensor: Tensor, names: Sequence[str], spans: Sequence[range]) -> Iterator[tuple[str, Tensor]]:
    for name, rows in zip(names, spans, strict=True):
        yield name, some_rows(name, tensor, rows)


def row_spans(pieces: int, weight: Tensor) -> list[range]:
    """Gives the rows of each piece of a fused weight, or nothing if it does not divide so."""
    rows = weight.shape[0]
    columns = weight.shape[-1]
    if pieces == 3 and rows < 3 * columns:
        # With grouped queries, q is square, and k and v are narrower.
        heights = [columns, (rows - columns) // 2, (rows - columns) // 2]
    elif pieces == 4:
        # q, k and v are square, and the input of the MLP takes the rest.
        heights = [columns, columns, columns, rows - 3 * columns]
    else:
        heights = [rows // pieces] * pieces
    return _spans_of(heights, rows)


def _spans_like(names: Sequence[str], fused: Tensor, like: Tensors) -> list[range]:
    if not names or not fused.shape or not all(name in like and like[name].shape for name in names):
        return []
    return _spans_of([like[name].shape[0] for name in names], fused.shape[0])


def _spans_of(heights: Sequence[int], rows: int) -> list[range]:
    if sum(heights) != rows or min(heights) < 1:
        return []
    starts = [sum(heights[:count]) for count in range(len(heights) + 1)]
    return [range(start, stop) for start, stop in pairwise(starts)]


def _weight_beside(tensors: Tensors, name: str) -> Tensor | None:
    weight = tensors.get(f"{name.rpartition('.')[0]}.weight")
    return weight if weight and weight.shape else None


def _in_other_order(tensor: Tensor, original: str, weight: Tensor | None, table: NameTable) -> Tensor:
    if not table.is_swapped(original, weight.shape if weight else ()):
        return tensor
    half = tensor.count // 2
    return joined(tensor.name, tensor.shape, [(tensor, range(half, tensor.count)), (tensor, range(half))])


def _reshaped(tensor: Tensor, original: str, family: Family, *, for_diffusers: bool) -> Tensor:
    rule = next((rule for rule in family.reshaped if Globs(rule.tensors).match(original)), None)
    if rule is None:
        return tensor
    sizes = rule.diffusers if for_diffusers else rule.original
    rest = tensor.count // max(abs(math.prod(sizes)), 1)
    shape = tuple(rest if size == -1 else size for size in sizes)
    if math.prod(shape) != tensor.count or min(shape, default=0) < 0:
        raise HubconvError(
            f"{tensor.name} {list(tensor.shape)} cannot take the shape {list(sizes)}.", "Check the source."
        )
    return joined(tensor.name, shape, [(tensor, range(tensor.count))])
