"""Sentences that name options, so that each front end can word the options in its own terms."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

# A command in backticks, an option with or without a value, or a place for a filler.
_TOKEN = re.compile(r"`[^`{]*`|--(?P<option>[a-z][a-z-]*)(?:=(?P<value>\{\}|[\w:=/-]*\w))?|\{\}")


@dataclass(frozen=True)
class Setting:
    """An option under its command-line name, such as `max-shard-size`, and perhaps a value to give it."""

    option: str
    value: str | None = None


Wording = Callable[[Setting], str]


class Phrase:
    """Text and settings, in order.

    The template writes a setting as `--keep` or `--to=fp16`. Each `{}` takes the next filler. A filler is
    never searched for options, so a stranger's file name belongs there and not in the template.
    """

    def __init__(self, template: str, *fillers: object) -> None:
        self.pieces = tuple(_pieces(template, iter(fillers)))

    @classmethod
    def joining(cls, separator: str, parts: "Sequence[str | Setting | Phrase]") -> "Phrase":
        return cls(separator.join("{}" for _ in parts), *parts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Phrase) and self.pieces == other.pieces

    def __hash__(self) -> int:
        return hash(self.pieces)

    @property
    def settings(self) -> list[Setting]:
        return [piece for piece in self.pieces if isinstance(piece, Setting)]

    def worded(self, wording: Wording) -> str:
        return "".join(wording(piece) if isinstance(piece, Setting) else piece for piece in self.pieces)


def _pieces(template: str, fillers: Iterator[object]) -> Iterator[str | Setting]:
    position = 0
    for token in _TOKEN.finditer(template):
        yield template[position : token.start()]
        position = token.end()
        if token["option"]:
            value = str(next(fillers)) if token["value"] == "{}" else token["value"]
            yield Setting(token["option"], value)
        elif token[0] == "{}":
            yield from _pieces_of_filler(next(fillers))
        else:
            yield token[0]
    yield template[position:]


def _pieces_of_filler(filler: object) -> tuple[str | Setting, ...]:
    if isinstance(filler, Phrase):
        return filler.pieces
    if isinstance(filler, Setting):
        return (filler,)
    return (str(filler),)


def as_flag(setting: Setting) -> str:
    """Words a setting for the command line, as in `--to fp16`."""
    if setting.option == "token":
        return "`hf auth login` or HF_TOKEN"
    if setting.value is None:
        return f"--{setting.option}"
    return f"--{setting.option} {shlex.quote(setting.value)}"


def as_argument(setting: Setting) -> str:
    """Words a setting for Python, as in `to="fp16"`."""
    name = argument_name(setting.option)
    if setting.option == "token":
        return "`token`, `hf auth login` or HF_TOKEN"
    if setting.value is None:
        return f"`{name}`"
    return f"`{name}={json.dumps(setting.value, ensure_ascii=False)}`"


def as_key(setting: Setting) -> str:
    """Words a setting for the YAML of a jobs file or a workflow, as in `to: fp16`."""
    if setting.option == "token":
        return as_flag(setting)
    if setting.value is None:
        return f"`{setting.option}`"
    return f"`{setting.option}: {setting.value}`"


def argument_name(option: str) -> str:
    """Gives an option's name in Python, where `for` is a keyword."""
    return "loader" if option == "for" else option.replace("-", "_")


def option_name(argument: str) -> str:
    """Gives the command line's name for an argument of the Python API."""
    return "for" if argument == "loader" else argument.replace("_", "-")
