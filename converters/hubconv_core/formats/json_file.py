"""JSON from a stranger: bounded, and with errors that name the file."""

import json
from typing import Any, TypeVar

from hubconv_core.blob import Blob
from hubconv_core.errors import InvalidFile
from hubconv_core.formats.lfs import refuse_pointer
from hubconv_core.units import format_size

MAX_CONFIG_BYTES = 16_000_000
MAX_CONFIG_VALUES = 300_000
MAX_DEPTH = 64
_Container = TypeVar("_Container", dict[str, Any], list[Any])


def read_object(
    blob: Blob, limit: int = MAX_CONFIG_BYTES, most_values: int = MAX_CONFIG_VALUES
) -> dict[str, Any]:
    return _read(blob, dict, limit, most_values)


def read_list(blob: Blob) -> list[Any]:
    return _read(blob, list, MAX_CONFIG_BYTES, MAX_CONFIG_VALUES)


def _read(blob: Blob, kind: type[_Container], limit: int, most_values: int) -> _Container:
    if blob.size > limit:
        raise InvalidFile(
            f"{blob.name} is {format_size(blob.size)}, over the limit of {format_size(limit)}.",
            "Check that it is the right file.",
        )
    text = blob.read(0, blob.size)
    refuse_pointer(blob.name, text)
    try:
        check_value_count(text, most_values)
        value = json.loads(text)
        if not isinstance(value, kind):
            raise ValueError("it is not an object" if kind is dict else "it is not a list")
        _check_depth(value)
    except (ValueError, RecursionError) as error:
        raise InvalidFile(
            f"{blob.name} is not usable JSON ({error}).", "Repair it, or download it again."
        ) from error
    return value


def count_values(text: bytes) -> int:
    """Gives an upper bound on the number of values in the text, without parsing it."""
    return sum(map(text.count, (b",", b"[", b"{")))


def check_value_count(text: bytes, most: int) -> None:
    """Refuses a text with too many values.

    Parsing costs about 100 bytes a value, and three bytes of text make one.
    """
    if count_values(text) > most:
        raise ValueError(f"it has over {most:,} values")


def _check_depth(value: object) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    if level:
        raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")


def dump(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
