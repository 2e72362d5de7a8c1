"""Finds the targets that `--to` names, as people type them."""

import re
from collections.abc import Sequence

from hubconv_core.errors import UsageError
from hubconv_core.phrases import Phrase
from hubconv_core.tables.fit import FITTED
from hubconv_core.tables.loaders import entries_of
from hubconv_core.tables.spelling import squeezed
from hubconv_core.tables.suggestions import ambiguous_width, unknown_target, usual_targets
from hubconv_core.tables.target_spellings import (
    GUESSES,
    GUESSES_WITHIN,
    NEED_THEIR_FORMAT,
    OWN_NAMES,
    TYPES,
    WIDTHS,
)
from hubconv_core.tables.targets import TARGETS, Target

_MOST_NAMES = 1000


def find_targets(
    entries: Sequence[str], loader: str | None = None, suffix: str = "", *, fits: bool = False
) -> list[Target]:
    """Finds each target once, in order. An entry may list several, with commas.

    A target's own name always means that target. A guessed one, such as `f16` or `4bit`, follows the name
    before it, the loader, or the `suffix` of the output file. With `fits`, a format's bare name stays bare.
    """
    names = _split(entries)
    formats = [entry.own_format for entry in entries_of(loader) if entry.own_format]
    if suffix.lower().removeprefix(".") in TYPES:
        formats = [suffix.lower().removeprefix(".")]
    found: list[Target] = []
    for name in names:
        if fits and squeezed(name) in FITTED:
            found.append(FITTED[squeezed(name)])
            continue
        carried = found[-1].format if found else _format_left_unsaid(names)
        found.append(_in_list(name, carried) or _find(name, loader, formats))
    return list(dict.fromkeys(found))


def _split(entries: Sequence[str]) -> list[str]:
    pieces = re.split(r"[,\n]", ",".join(entries), maxsplit=_MOST_NAMES)
    if len(pieces) > _MOST_NAMES:
        raise UsageError(Phrase("--to lists over {} names.", f"{_MOST_NAMES:,}"), "Give each target once.")
    names = [piece for piece in pieces if piece.strip()]
    if not names:
        raise UsageError("No target was chosen.", usual_targets())
    return names


def _format_left_unsaid(names: Sequence[str]) -> str | None:
    """Gives the format of a list that has its types without their prefix, as `f16,q8_0` has GGUF's."""
    for key in map(squeezed, names):
        target = GUESSES.get(key)
        if target and key in TYPES.get(target.format, ()):
            return target.format
    return None


def _in_list(name: str, format: str | None) -> Target | None:
    """Carries a prefix along its list, as in `gguf:q8_0,f16` and `mlx:4bit,8bit`."""
    key = squeezed(name)
    if format not in TYPES or key in OWN_NAMES:
        return None
    is_bare_width = key in WIDTHS and key not in GUESSES
    return GUESSES_WITHIN[format].get(key) if is_bare_width else TYPES[format].get(key)


def _find(name: str, loader: str | None, formats: Sequence[str]) -> Target:
    key = squeezed(name)
    if key in OWN_NAMES:
        return OWN_NAMES[key]
    meant = [GUESSES_WITHIN[format][key] for format in formats if key in GUESSES_WITHIN[format]]
    if not meant and key in GUESSES:
        return GUESSES[key]
    if not meant and key not in WIDTHS:
        error = unknown_target(name, loader)
        if typed := NEED_THEIR_FORMAT.get(key):
            raise UsageError(error.cause, *error.remedies, Phrase("For GGUF, use --to={}.", typed.name))
        raise error
    if not meant:
        meant = [TARGETS[each] for entry in entries_of(loader) for each in entry.by_bits.get(WIDTHS[key], ())]
    if len(meant) != 1:
        raise ambiguous_width(name, WIDTHS[key], loader)
    return meant[0]
