"""Tells fp8 that stands for its own values from fp8 whose scales are under names that are not known."""

import re
from collections.abc import Collection, Iterable, Mapping

from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.scaled_layers import QUANTIZER_SUFFIXES

FP8_TYPES = ("F8_E4M3", "F8_E5M2")
# ComfyUI's older form has this tensor beside the model. It leaves some fp8 tensors without a scale.
OLDER_MARKER = "scaled_fp8"
_PARAMETERS = ("weight", "bias")
_BUFFERS = ("inv_freq", "position_ids", "running_mean", "running_var", "num_batches_tracked")
# A model's own tensors have "scale" in their names too, as norms do. They have none of the others.
_QUANTIZER_WORDS = frozenset(("scales", "amax", "absmax", "fp8", "qscale", "dequant"))
_SCALE_WORDS = _QUANTIZER_WORDS | {"scale", "scaling"}
_FILLER_WORDS = _SCALE_WORDS | {"weight", "w", "data", "inv", "factor", "quant", "quantizer", ""}


def possible_scales(part: Part, names: Collection[str]) -> dict[str, str | None]:
    """Pairs each fp8 tensor among `names` with what could be its scale, or with None if nothing could."""
    tensors = part.checkpoint.tensors
    narrow = [name for name in names if tensors[name].dtype in FP8_TYPES and not name.endswith(OLDER_MARKER)]
    if not narrow:
        return {}
    older = tuple(name.removesuffix(OLDER_MARKER) for name in tensors if name.endswith(OLDER_MARKER))
    others = [name for name in names if _last(name) not in (*_PARAMETERS, *_BUFFERS, OLDER_MARKER)]
    for_any = _file_of_scales(part) or _stray(part, others)
    in_layer = _by_layer(others, tensors)
    named_alike = {_subject(name): name for name in others if _SCALE_WORDS.intersection(_words(name))}
    found: dict[str, str | None] = {}
    for name in narrow:
        layer = name.rpartition(".")[0]
        suspect = in_layer.get(layer) if _last(name) == "weight" else None
        if _last(name) in (*QUANTIZER_SUFFIXES, "weight_packed"):
            suspect = name
        elif named_alike.get(_subject(name), name) != name:
            suspect = suspect or named_alike[_subject(name)]
        is_left_unscaled = name.startswith(older) and (not suspect or _last(suspect) == "scale_input")
        found[name] = None if is_left_unscaled else suspect or for_any
    return found


def _by_layer(others: Iterable[str], tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Gives, for each module, a tensor within it that a plain layer would not have."""
    found: dict[str, str] = {}
    for name in others:
        if tensors[name].dtype in FP8_TYPES and _last(name) not in QUANTIZER_SUFFIXES:
            # It was cast with the rest, as a parameter is.
            continue
        module = name
        while module := module.rpartition(".")[0]:
            if module not in found or _last(found[module]) == "scale_input":
                found[module] = name
        if "." not in name:
            found[""] = name
    return found


def _stray(part: Part, others: Collection[str]) -> str | None:
    """Finds a tensor that could hold the scales of any layer."""
    unplaced = set(part.placement.unplaced) if part.placement and not part.has_own_code else set()
    for name in others:
        if _last(name) in QUANTIZER_SUFFIXES:
            continue
        if name in unplaced or _QUANTIZER_WORDS.intersection(_words(name)):
            return name
    return None


def _file_of_scales(part: Part) -> str | None:
    """Finds the file in which Tencent's HunyuanVideo keeps the scales of its fp8 checkpoint."""
    maps = (f"{path.rpartition('.')[0]}_map.pt" for path in sorted(part.weights.paths))
    return next((path for path in maps if path in part.weights.tree.files), None)


def _subject(name: str) -> tuple[str, ...]:
    """Gives what is left of a name without the words that tell a scale from its weight."""
    return tuple(word for word in _words(name) if word not in _FILLER_WORDS)


def _words(name: str) -> list[str]:
    return re.split(r"[._/]", name.lower())


def _last(name: str) -> str:
    return name.rpartition(".")[2]
