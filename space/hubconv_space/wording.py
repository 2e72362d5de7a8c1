"""Words options as the page's fields, and carries errors out of a worker process."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hubconv import HubconvError, OutputResult
from hubconv_core.errors import some_of
from hubconv_core.phrases import Phrase, Setting
from hubconv_core.tables.options import MEASURE_NOW
from hubconv_core.tables.targets import TARGETS
from hubconv_space.apps import APPS, format_title
from hubconv_space.fields import DESTINATIONS, LABELS, OPTIONS, VISIBILITIES

_CHOICES = DESTINATIONS | VISIBILITIES
_NO_FIELDS = {"token": "at the top of the page", "output": "download"}
# A command in backticks, or a flag and perhaps the word after it.
_FLAG = re.compile(r"`[^`]*`|(?<![\w-])--(?P<option>[a-z][a-z-]*)(?P<rest>[ =](?P<word>[\w.:-]*\w))?")


def as_field(setting: Setting) -> str:
    """Words a setting for a visitor, as in “Group size: 64”. It never gives a flag."""
    option = setting.option
    if option in _NO_FIELDS:
        return _NO_FIELDS[option]
    if option in _CHOICES:
        return f"“{_CHOICES[option]}”"
    if option not in LABELS:
        return "hubconv's command line"
    # This server measures nothing, so only a file will do.
    if setting.value in (None, MEASURE_NOW):
        return f"“{LABELS[option]}”"
    if option == "for" and setting.value in APPS:
        return f"“{APPS[setting.value].title}”"
    if option == "to":
        return f"“{format_title(str(setting.value))}”"
    return f"“{LABELS[option]}: {setting.value}”"


def reworded(note: str) -> str:
    """Replaces the flags in a note, which is plain text since a receipt stores it."""

    def as_field_if_flag(found: re.Match[str]) -> str:
        if found["option"] not in OPTIONS:
            return found[0]
        if found["option"] in ("for", "to") and found["word"] in (*APPS, *TARGETS):
            return as_field(Setting(found["option"], found["word"]))
        return as_field(Setting(found["option"])) + (found["rest"] or "")

    return _FLAG.sub(as_field_if_flag, note)


def notes_on(outputs: Sequence[OutputResult]) -> list[str]:
    """Lists each note once, reworded. One that holds for only some of the outputs names them."""
    titles = defaultdict(list)
    for output in outputs:
        for note in dict.fromkeys(output.notes):
            titles[reworded(note)].append(format_title(output.target, output.fit))
    return [
        note if len(names) == len(outputs) else f"{some_of(names)}: {note}" for note, names in titles.items()
    ]


def sentence_of(message: HubconvError | Phrase) -> str:
    return " ".join(reworded(message.worded(as_field)).split())


def error_as_json(error: HubconvError) -> list[Any]:
    """Gives the pieces of the error's message: text, or an option and its value."""
    return [
        piece if isinstance(piece, str) else [piece.option, piece.value] for piece in error.message.pieces
    ]


def error_from_json(pieces: list[Any]) -> HubconvError:
    restored = [piece if isinstance(piece, str) else Setting(*piece) for piece in pieces]
    return HubconvError(Phrase.joining("", restored))
