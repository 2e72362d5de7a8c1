"""A family's table between diffusers' names and the original ones, which ComfyUI reads.

The tables agree with the converters in loaders/single_file_utils.py of diffusers 0.43.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.globs import Globs
from hubconv_core.models.family import Family
from hubconv_core.phrases import Phrase
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import by_new_name, joined

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


class NameTable:
    """An entry names a module, or a tensor, with `{}` for a block's number. The longest entry wins."""

    def __init__(self, family: Family) -> None:
        self._others = {
            name: [others] if isinstance(others, str) else others for name, others in family.renames.items()
        }
        self._originals = {other: name for name, others in self._others.items() for other in others}
        self._swapped = Globs(family.swapped_halves)
        self._rest_stays = family.other_names_stay

    def original(self, other: str) -> str | None:
        for entry, number, rest in _readings(other):
            if entry in self._originals:
                return self._originals[entry].replace("{}", number) + rest
        return other if self._rest_stays else None

    def pieces(self, original: str) -> list[str]:
        """Gives the other names whose rows, one after another, make this tensor."""
        for entry, number, rest in _readings(original):
            if entry in self._others:
                return [other.replace("{}", number) + rest for other in self._others[entry]]
        return [original] if self._rest_stays else []

    def is_swapped(self, original: str, weight_shape: Sequence[int]) -> bool:
        """Tells whether it is a modulation of just a shift and a scale, which diffusers swaps."""
        has_two_halves = len(weight_shape) == 2 and weight_shape[0] == 2 * weight_shape[1]
        return has_two_halves and self._swapped.match(original)


def _readings(name: str) -> Iterator[tuple[str, str, str]]:
    """Yields each way to read a name as a table entry, a block number and the rest, the longest first."""
    first = _NUMBER.search(name)
    for end in [len(name), *reversed([dot.start() for dot in re.finditer(r"\.", name)])]:
        yield name[:end], "", name[end:]
        if first and first.end() <= end:
            yield f"{name[: first.start()]}{{}}{name[first.end() : end]}", first[0], name[end:]


def to_original_names(tensors: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
    table = NameTable(family)
    originals = {name: table.original(name) for name in tensors}
    if unknown := [name for name, original in originals.items() if original is None]:
        raise HubconvError(
            f"ComfyUI's {family.title} has no place for {some_of(unknown)}.",
            Phrase("This is another variant of the model: convert it --for=diffusers."),
        )
    groups: dict[str, list[str]] = {}
    for name, original in originals.items():
        groups.setdefault(str(original), []).append(name)
    return by_new_name(_assembled(groups.items(), tensors, table))


def _assembled(
    groups: Iterable[tuple[str, list[str]]], tensors: Mapping[str, Tensor], table: NameTable
) -> Iterator[tuple[str, Tensor]]:
    for original, found in groups:
        names = table.pieces(original)
        if len(names) > 1:
            pieces = [tensors[name] for name in names if name in tensors]
            if (
                sorted(names) != sorted(found)
                or len({p.shape[1:] for p in pieces}) > 1
                or not all(p.shape for p in pieces)
            ):
                raise HubconvError(
                    f"{original} is made of {', '.join(names)}, which are not all there or do not fit.",
                    "Check the source.",
                )
            shape = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])
            yield original, joined(original, shape, [(piece, range(piece.count)) for piece in pieces])
            continue
        for name in found:
            yield original, _in_other_order(tensors, name, original, table)


def to_diffusers_names(tensors: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
    table = NameTable(family)
    renamed = []
    for name, tensor in tensors.items():
        others = table.pieces(name)
        weight = _weight_beside(tensors, name)
        if len(others) == 1:
            renamed.append((others[0], _in_other_order(tensors, name, name, table)))
            continue
        spans = []
        if weight and others and tensor.shape[:1] == weight.shape[:1]:
            spans = row_spans(len(others), weight)
        if not spans:
            raise HubconvError(
                f"diffusers' {family.title} has no place for {name}.", Phrase("Convert it --for=comfyui.")
            )
        width = tensor.count // tensor.shape[0]
        for other, rows in zip(others, spans, strict=True):
            run = range(rows.start * width, rows.stop * width)
            renamed.append((other, joined(other, (len(rows), *tensor.shape[1:]), [(tensor, run)])))
    return by_new_name(renamed)


def row_spans(pieces: int, weight: Tensor) -> list[range]:
    """Gives the rows of each piece of a fused weight, or nothing if it does not divide so.

    q, k and v are square, and a fourth piece takes the rest.
    """
    rows = weight.shape[0]
    columns = weight.shape[-1]
    divides = rows == 3 * columns if pieces == 3 else rows > 3 * columns
    if pieces > 1 and not (columns and divides):
        return []
    starts = [number * columns for number in range(pieces)]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], rows], strict=True)]


def _weight_beside(tensors: Mapping[str, Tensor], name: str) -> Tensor | None:
    weight = tensors.get(f"{name.rpartition('.')[0]}.weight")
    return weight if weight and weight.shape else None


def _in_other_order(tensors: Mapping[str, Tensor], name: str, original: str, table: NameTable) -> Tensor:
    tensor = tensors[name]
    weight = _weight_beside(tensors, name)
    if not weight or not table.is_swapped(original, weight.shape):
        return tensor
    half = tensor.count // 2
    return joined(name, tensor.shape, [(tensor, range(half, tensor.count)), (tensor, range(half))])
