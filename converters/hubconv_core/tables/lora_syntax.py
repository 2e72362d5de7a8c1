"""Reads and writes the value of `--lora`: `SOURCE[:STRENGTH][:COMPONENT]`."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from hubconv_core.errors import UsageError
from hubconv_core.phrases import Phrase

_MEANT_AS_STRENGTH = re.compile(r"[-+\d.,e\s]*|\s*[-+]?(nan|inf)", re.IGNORECASE)
_STRENGTH = re.compile(r"[-+]?(\d{1,6}\.?\d*|\.\d+)([eE]-\d)?")
_COMPONENT = re.compile(r"[^/\\:]{1,200}")
_WEIGHTS_FILE = re.compile(r"\.(safetensors|gguf|bin|pt|pth|ckpt|png|json)$", re.IGNORECASE)


@dataclass(frozen=True)
class LoraChoice:
    source: str
    strength: float = 1
    # The part of the model that it is for, as the user named it.
    component: str | None = None


def split_lora(text: str, is_path: Callable[[str], bool] = lambda _: False) -> LoraChoice:
    """Splits the value. The source may hold colons of its own, and one that `is_path` is taken whole."""
    source, strength = _without_strength(text.strip())
    component = None
    if not is_path(source):
        source, component = _without_component(source)
    if component and strength is None:
        source, strength = _without_strength(source)
    return LoraChoice(source, 1 if strength is None else strength, component)


def join_lora(source: str, strength: str, component: str | None) -> str:
    return f"{source}:{strength}:{component}" if component else f"{source}:{strength}"


def _without_strength(text: str) -> tuple[str, float | None]:
    source, colon, strength = text.rpartition(":")
    if text and not (colon and _MEANT_AS_STRENGTH.fullmatch(strength)):
        return text, None
    if not source.strip() or not _STRENGTH.fullmatch(strength.strip()):
        raise UsageError(
            Phrase(
                "--lora takes a source, perhaps a strength with a decimal point, and perhaps a component, "
                "as in org/style:0.8 or low.safetensors:0.8:transformer_2."
            )
        )
    return source.strip(), float(strength)


def _without_component(text: str) -> tuple[str, str | None]:
    source, _, component = (piece.strip() for piece in text.rpartition(":"))
    if not source or not _COMPONENT.fullmatch(component) or _MEANT_AS_STRENGTH.fullmatch(component):
        return text, None
    # `C:style` is a path on a drive, and `run:b.safetensors` is one file's name.
    is_drive = len(source) == 1
    is_complete = _WEIGHTS_FILE.search(source) or _STRENGTH.fullmatch(source.rpartition(":")[2])
    if is_drive or (_WEIGHTS_FILE.search(component) and not is_complete):
        return text, None
    return source, component
