"""Compares a denoiser's tensors with the layers that ComfyUI builds, which the family's name table lists.

ComfyUI only logs a missing or an extra tensor, and then computes with whatever was in memory.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.globs import Globs
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Part
from hubconv_core.transforms.comfy_names import denoiser_tensors
from hubconv_core.transforms.name_table import NameTable, Reading
from hubconv_core.transforms.renaming import no_place_in_comfyui

# A file that lacks more of the layers than this is a partial fine-tune, and not another variant.
_SHARE_THAT_A_VARIANT_LACKS = 1 / 3


def check_completeness(part: Part, *, is_from_diffusers: bool = False, is_merged: bool = False) -> list[str]:
    """Refuses a variant that ComfyUI does not build, and gives a note on a file that is only incomplete."""
    family = part.family
    if family.optional is None or not part.match.has_comfyui_names:
        return []
    found = _compared(part)
    if found.strays and is_from_diffusers and not family.other_names_stay:
        raise no_place_in_comfyui(family, found.strays)
    if not found.missing:
        return []
    lacking = f"{part.weights.label} lacks {some_of(found.missing)}, which ComfyUI's {family.title} needs."
    if len(found.missing) > _SHARE_THAT_A_VARIANT_LACKS * found.needed:
        # Merging one partial fine-tune onto another is a step on the way, and no mistake.
        return [] if is_merged else [f"{lacking} If it is a partial fine-tune, complete it with --onto."]
    if is_from_diffusers:
        raise HubconvError(
            lacking, Phrase("If it is another variant of the model, convert it --for=diffusers.")
        )
    blocks = set(map(_block_of, found.missing)) - {""}
    if in_their_place := [name for name in found.strays if _block_of(name) in blocks]:
        raise HubconvError(
            f"{lacking} It has {some_of(in_their_place)}, which ComfyUI would ignore.",
            Phrase("Convert it --for=native, or give their names in a file for --family."),
        )
    return [f"{lacking} Give a whole model to --onto to complete it."]


@dataclass(frozen=True)
class _Comparison:
    # How many layers ComfyUI builds for the blocks that the file has, and those of them that it lacks.
    needed: int
    missing: list[str]
    # The file's matrices that ComfyUI has no layer for.
    strays: list[str]


def _compared(part: Part) -> _Comparison:
    family = part.family
    no_layers = Globs([*family.dropped, *family.only_in_comfyui])
    tensors = {name: tensor for name, tensor in denoiser_tensors(part).items() if not no_layers.match(name)}
    table = NameTable(family, tensors)
    readings = {name: table.read(name) for name in tensors}
    known = [reading for reading in readings.values() if reading]
    present = {name for reading in known for name in _with_modules_above(_layer_of(reading))}
    optional = Globs(family.optional or ())
    needed = [name for name, entry in _layers(table, known) if not any(map(optional.match, (name, entry)))]
    return _Comparison(
        needed=len(needed),
        missing=[name for name in needed if name not in present],
        strays=[name for name, reading in readings.items() if not reading and len(tensors[name].shape) > 1],
    )


def _layers(table: NameTable, found: Iterable[Reading]) -> list[tuple[str, str]]:
    """Lists the layers of the whole model, each with its entry, for the blocks that the file has."""
    numbers: dict[str, dict[tuple[str, ...], None]] = defaultdict(dict, {"": {(): None}})
    for reading in found:
        numbers[_stack_of(reading.entry)][reading.numbers] = None
    return [
        (_layer_of(Reading(entry, each, "")), entry)
        for entry in table.entries
        for each in numbers[_stack_of(entry)]
    ]


def _layer_of(reading: Reading) -> str:
    return reading.spelled(reading.entry).removesuffix(reading.rest)


def _with_modules_above(layer: str) -> list[str]:
    words = layer.split(".")
    return [".".join(words[:depth]) for depth in range(1, len(words) + 1)]


def _stack_of(entry: str) -> str:
    """Gives `blocks.{}` for `blocks.{}.ffn.0`, and nothing for a layer outside the blocks."""
    stack, placeholder, _ = entry.rpartition("{}")
    return stack + placeholder


def _block_of(name: str) -> str:
    """Gives `blocks.3` for `blocks.3.ffn.0`, and nothing for a layer outside the blocks."""
    words = name.split(".")
    depth = next((place + 1 for place, word in enumerate(words) if word.isdecimal()), 0)
    return ".".join(words[:depth])
