"""Checks the values of options by their declared kind, as people type them."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
)

from hubconv_core.errors import UsageError, first_problem
from hubconv_core.phrases import Phrase, Setting, option_name
from hubconv_core.tables.option import Kind, Option
from hubconv_core.units import parse_duration, parse_size

_MAX_LENGTH = 4096
_MAX_LISTED_LENGTH = 1000
_MAX_REPEATS = 1000


def _stripped(value: object) -> object:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        return value.strip() or None
    return value


def _listed(value: object) -> object:
    if value is None:
        return ()
    if isinstance(value, str | os.PathLike):
        value = [value]
    if isinstance(value, list | tuple):
        return [os.fspath(each) if isinstance(each, os.PathLike) else each for each in value]
    return value


def _short_enough(text: str) -> str:
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"it is over {_MAX_LENGTH:,} characters")
    return text


def _as_size(value: object) -> object:
    return parse_size(value) if isinstance(value, str) else value


def _as_seconds(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) else value


# A local path may hold bytes that are not UTF-8, which pydantic's own constraints refuse.
_PathOrAddress = Annotated[str, AfterValidator(_short_enough)]
Place = Annotated[_PathOrAddress | None, BeforeValidator(_stripped)]
Text = Annotated[Annotated[str, Field(max_length=_MAX_LENGTH)] | None, BeforeValidator(_stripped)]
_ListedText = Annotated[str, Field(max_length=_MAX_LISTED_LENGTH)]
Texts = Annotated[tuple[_ListedText, ...], Field(max_length=_MAX_REPEATS), BeforeValidator(_listed)]


def _annotation(option: Option) -> Any:
    repeats = Field(max_length=option.most or _MAX_REPEATS)
    annotations: dict[Kind, Any] = {
        Kind.TEXT: Text,
        Kind.PLACE: Place,
        Kind.GIVEN_FILE: Place,
        Kind.LOCAL_PATH: Annotated[Path | None, BeforeValidator(_stripped)],
        Kind.TEXTS: Annotated[tuple[_ListedText, ...], repeats, BeforeValidator(_listed)],
        Kind.PLACES: Annotated[tuple[_PathOrAddress, ...], repeats, BeforeValidator(_listed)],
        Kind.FLAG: bool,
        Kind.SWITCH: bool | None,
        Kind.COUNT: Annotated[int, Field(gt=0, le=option.most)] | None,
        Kind.SIZE: Annotated[Annotated[int, Field(gt=0)] | None, BeforeValidator(_as_size)],
        Kind.DURATION: Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(_as_seconds)],
    }
    # `checked_values` refuses any other number, and names the choices.
    return int | None if option.choices else annotations[option.kind]


class CheckedOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def of(cls, **given: Any) -> Self:
        try:
            return cls(**given)
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] == "string_unicode":
                raise UsageError(
                    Phrase(
                        "The value of {} is not UTF-8 text.", Setting(option_name(str(problem["loc"][0])))
                    ),
                    "Type it in a UTF-8 terminal, and rename any file that it names.",
                ) from None
            raise UsageError(f"Invalid option {first_problem(error)}.") from None


def checked_values(options: tuple[Option, ...], given: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each option's value in its usual spelling, or its default."""
    values = dict(_model_of(options).of(**given))
    for option in options:
        if option.choices and values[option.argument] not in (None, *option.choices):
            *others, last = map(str, option.choices)
            raise UsageError(
                Phrase("{} must be {} or {}.", Setting(option.name), ", ".join(others), last),
                "Choose one of those, or leave it out.",
            )
        if option.tidy and values[option.argument]:
            values[option.argument] = option.tidy(values[option.argument])
    return values


@cache
def _model_of(options: tuple[Option, ...]) -> type[CheckedOptions]:
    fields: dict[str, Any] = {option.argument: (_annotation(option), option.default) for option in options}
    return create_model("Options", __base__=CheckedOptions, **fields)
