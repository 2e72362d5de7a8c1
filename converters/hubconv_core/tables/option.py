"""What the declaration of an option holds. The declarations are in `options.py`."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from typing import Any

from hubconv_core.phrases import option_name
from hubconv_core.tables.targets import Target


class Kind(Enum):
    """What an option takes. It decides how the command line parses the value, and how it is validated."""

    TEXT = auto()
    # A local path or a Hub address.
    PLACE = auto()
    # The place of one file, which is opened and hashed before planning.
    GIVEN_FILE = auto()
    LOCAL_PATH = auto()
    # The option can be repeated.
    TEXTS = auto()
    PLACES = auto()
    FLAG = auto()
    # `--name` or `--no-name`, and None if neither is given.
    SWITCH = auto()
    COUNT = auto()
    # A number of bytes, or a text such as `5GB`.
    SIZE = auto()
    # A number of seconds, or a text such as `15m`.
    DURATION = auto()


_DEFAULTS = {Kind.TEXTS: (), Kind.PLACES: (), Kind.FLAG: False}


@dataclass(frozen=True)
class Option:
    kind: Kind
    help: str
    metavar: str | None = None
    short_flag: str | None = None
    is_required: bool = False
    is_positional: bool = False
    # The largest count, or the most repeats.
    most: int | None = None
    # The only values that a count may have, if it is not free.
    choices: tuple[int, ...] = ()
    # Checks a value that was given, and returns its usual spelling.
    tidy: Callable[[Any], Any] | None = None
    # Tells which targets it applies to. None is all of them.
    concerns: Callable[[Target], bool] | None = None
    # For an option of the recipe: whether another value makes another result, and not an update of one.
    makes_another_result: bool = True
    # Its name in Python, which `options_of` takes from the field.
    argument: str = ""

    @property
    def name(self) -> str:
        """Gives its name on the command line, in a jobs file and in the Action."""
        return option_name(self.argument)

    @property
    def default(self) -> object:
        return _DEFAULTS.get(self.kind)

    @property
    def repeats(self) -> bool:
        return self.kind in (Kind.TEXTS, Kind.PLACES)

    def applies_to(self, target: Target) -> bool:
        return self.concerns is None or self.concerns(target)

    def as_words(self, value: object) -> list[str]:
        """Gives the words that set this value on the command line."""
        if value == self.default:
            return []
        if self.is_positional:
            return [str(value)]
        if isinstance(value, bool):
            return [f"--{self.name}" if value else f"--no-{self.name}"]
        values = value if isinstance(value, tuple) else (value,)
        return [word for each in values for word in (f"--{self.name}", str(each))]


def declare(kind: Kind, help: str, **details: Any) -> Any:
    """Makes a dataclass's field an option. `details` are the further fields of `Option`."""
    option = Option(kind, help, **details)
    return field(default=option.default, metadata={Option: option})


# Every request asks for its options several times, and a batch has up to a thousand requests.
_OPTIONS_BY_GROUP: dict[type, tuple[Option, ...]] = {}


def options_of(*groups: type) -> tuple[Option, ...]:
    """Lists the options that these dataclasses declare, in order."""
    for group in groups:
        if group not in _OPTIONS_BY_GROUP:
            declared = (each for each in fields(group) if Option in each.metadata)
            _OPTIONS_BY_GROUP[group] = tuple(
                replace(each.metadata[Option], argument=each.name) for each in declared
            )
    return tuple(option for group in groups for option in _OPTIONS_BY_GROUP[group])
