"""Finds the weights that a LoRA's module name means, in a model under either naming."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.renaming import NameTable, row_spans

# Wrappers that trainers and library versions add or drop.
_WRAPPER = re.compile(r"(?:^|_)(?:(?:base|text|diffusion)_)?model(?=_)|(?:^|_)_orig_mod(?=_)")
_DENOISER = re.compile(r"(?:lora_unet|lora_transformer|lycoris|transformer|unet|module)_")
_KOHYA_ENCODERS = {
    "lora_te": "text_encoder",
    "lora_te1": "text_encoder",
    "lora_te2": "text_encoder_2",
    "lora_te3": "text_encoder_3",
}


@dataclass(frozen=True)
class Slot:
    """Rows of a LoRA's result, and the rows of a weight that they are added to."""

    part: Part
    weight: Tensor
    weight_rows: range
    first_lora_row: int = 0


def _key(module: str) -> str:
    """Gives the form in which names are compared: without wrappers, and with kohya's underscores for dots."""
    return _WRAPPER.sub("", module.replace(".", "_")).lstrip("_")


class Addresses:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._modules: dict[Part, dict[str, list[list[Slot]]]] = {}
        for part in parts:
            own = defaultdict(list)
            other = defaultdict(list)
            for name, weight in _weights(part).items():
                own[_key(name)].append([Slot(part, weight, range(weight.shape[0]))])
            for name, slots in _under_other_names(part):
                other[_key(name)].append(slots)
            self._modules[part] = {**other, **own}

    def find(self, module: str) -> list[list[Slot]]:
        """Lists each way to read the module's name. More than one means that it is ambiguous."""
        key = _key(module)
        parts = list(self._modules)
        aliases = {part.folder: part.folder for part in parts if part.folder} | _KOHYA_ENCODERS
        readings = [(key, [part for part in parts if part.primary])]
        for alias, folder in aliases.items():
            if key.startswith(f"{alias}_"):
                named = [part for part in parts if folder == part.weights.folder.rpartition("/")[2]]
                readings.append((_key(key.removeprefix(f"{alias}_")), named))
        if prefix := _DENOISER.match(key):
            readings.append((_key(key[prefix.end() :]), readings[0][1]))
        for name, candidates in readings:
            if found := [slots for part in candidates for slots in self._modules[part].get(name, ())]:
                return found
        return []


def _weights(part: Part) -> dict[str, Tensor]:
    prefix = part.match.prefix
    return {
        name.removeprefix(prefix).removesuffix(".weight"): tensor
        for name, tensor in part.checkpoint.tensors.items()
        if name.endswith(".weight") and name.startswith(prefix) and tensor.shape
    }


def _under_other_names(part: Part) -> Iterator[tuple[str, list[Slot]]]:
    if not part.match.family.renames:
        return
    table = NameTable(part.match.family)
    weights = _weights(part)
    for name, weight in weights.items():
        rows = weight.shape[0]
        is_original = part.match.has_comfyui_names or part.match.wrapped_comfyui
        original = name if is_original else table.original(name)
        pieces = table.pieces(original) if original else []
        if not original or not pieces:
            continue
        if table.is_swapped(original, weight.shape):
            halves = [
                Slot(part, weight, range(rows // 2), rows // 2),
                Slot(part, weight, range(rows // 2, rows)),
            ]
            yield pieces[0] if is_original else original, halves
        elif is_original:
            for piece, span in zip(pieces, row_spans(len(pieces), weight), strict=False):
                yield piece, [Slot(part, weight, span)]
        elif name == pieces[0] and all(piece in weights for piece in pieces):
            slots = []
            start = 0
            for piece in pieces:
                slots.append(Slot(part, weights[piece], range(weights[piece].shape[0]), start))
                start += weights[piece].shape[0]
            yield original, slots
