"""Each name under which a trainer may have known a model's weights, with the rows that it stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hubconv_core.models.clip_names import TRANSPOSED_PROJECTION, transformers_names
from hubconv_core.models.family import Family
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.lora.slots import Slot, cut, row_count, with_halves_swapped
from hubconv_core.transforms.name_table import NameTable, Renamer
from hubconv_core.transforms.renaming import row_spans

# The names are those of tensors, without the prefix of their component.
Naming = dict[str, list[Slot]]

# XLabs trains only the q, k and v rows of the layer that also feeds a single block's MLP.
_FUSED_WITH_MLP = ".linear1.weight"
_ITS_ATTENTION = ".linear1_qkv.weight"


def own_naming(part: Part, prefix: str) -> Naming:
    """Names the tensors under a prefix as the part does. A bias is reached through its weight."""
    return {
        name.removeprefix(prefix): [Slot(part, tensor, range(tensor.shape[0]))]
        for name, tensor in part.checkpoint.tensors.items()
        if name.startswith(prefix) and tensor.shape and tensor.count and not name.endswith(".bias")
    }


def denoiser_namings(own: Naming, family: Family) -> tuple[Naming, Naming]:
    """Gives further spellings in the denoiser's own naming, and then the other naming."""
    if not family.has_name_table:
        return _with_spellings(own, family), {}
    table = NameTable(family, own)
    splits = Renamer(family.splits, other_names_stay=True)
    if _has_diffusers_names(own, table):
        originals = _fused(_in_pieces(own, splits), table)
        return own, _with_spellings(_reordered(originals, table), family, table)
    originals = own | _fused(own, Renamer(family.repairs, other_names_stay=False))
    others = _in_pieces(_reordered(originals, table), table)
    return _with_spellings(originals, family, table), _fused(others, splits)


def clip_naming(own: Naming) -> Naming:
    """Names a CLIP text model's weights as transformers does, which all trainers follow."""
    naming: Naming = {}
    for name, slots in own.items():
        names = transformers_names(name)
        if name == TRANSPOSED_PROJECTION:
            naming[names[0]] = [replace(slot, is_transposed=True) for slot in slots]
        else:
            naming |= _cut_into(names, slots)
    return naming


def _has_diffusers_names(own: Naming, table: NameTable) -> bool:
    """Counts the names of each kind, since a trainer's wrapper or a missing layer can hide a signature."""
    only_diffusers = [name for name in own if table.original(name) not in (None, name)]
    only_original = [name for name in own if table.pieces(name) not in ([], [name])]
    return len(only_diffusers) > len(only_original)


def _with_spellings(originals: Naming, family: Family, table: NameTable | None = None) -> Naming:
    """Adds the names that ComfyUI gives these tensors, those of their authors, and those of their pieces."""
    spelled: Naming = {}
    for name, slots in originals.items():
        spelled[family.as_comfyui_spells(name)] = slots
        if table and (reading := table.read(name)):
            spelled[reading.spelled(reading.entry)] = slots
        attention = range(3 * slots[0].weight.shape[-1])
        if name.endswith(_FUSED_WITH_MLP):
            spelled[name.removesuffix(_FUSED_WITH_MLP) + _ITS_ATTENTION] = cut(slots, attention)
    spelled |= originals
    return _in_pieces(spelled, Renamer(family.repairs, other_names_stay=False)) | spelled


def _reordered(originals: Naming, table: NameTable) -> Naming:
    """Swaps the halves that the two namings keep in different orders."""
    result = {}
    for name, slots in originals.items():
        if len(table.pieces(name)) > 1 or not table.is_swapped(name, _as_one(slots).shape):
            result[name] = slots
        elif row_count(slots) % 2 == 0:
            result[name] = with_halves_swapped(slots)
    return result


def _in_pieces(naming: Mapping[str, list[Slot]], renamer: Renamer) -> Naming:
    pieces: Naming = {}
    for name, slots in naming.items():
        pieces |= _cut_into(renamer.pieces(name), slots)
    return pieces


def _cut_into(names: Sequence[str], slots: list[Slot]) -> Naming:
    if len(names) < 2:
        return dict.fromkeys(names, slots)
    spans = row_spans(len(names), _as_one(slots))
    return {name: cut(slots, rows) for name, rows in zip(names, spans, strict=False)}


def _fused(naming: Naming, renamer: Renamer) -> Naming:
    """Gives each original name whose pieces are all there."""
    fused = {}
    for name, slots in naming.items():
        original = renamer.original(name)
        if original is None:
            continue
        pieces = renamer.pieces(original)
        if len(pieces) < 2 or name == original:
            fused[original] = slots
        elif all(piece in naming for piece in pieces):
            fused[original] = _stacked([naming[piece] for piece in pieces])
    return fused


def _stacked(pieces: Sequence[list[Slot]]) -> list[Slot]:
    stacked: list[Slot] = []
    for slots in pieces:
        stacked += cut(slots, range(row_count(slots)), row_count(stacked))
    return stacked


def _as_one(slots: Sequence[Slot]) -> Tensor:
    """Gives a tensor of the shape that the slots make together. It is not for reading."""
    weight = slots[0].weight
    return replace(weight, shape=(row_count(slots), *weight.shape[1:]))
