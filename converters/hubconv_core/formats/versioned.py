"""Our own JSON formats, which say which version they are."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from hubconv_core.errors import HubconvError, InvalidFile, first_problem

Parsed = TypeVar("Parsed", bound=BaseModel)


def parse_versioned(
    kind: type[Parsed], content: Mapping[str, Any], name: str, what: str, remedy: str
) -> Parsed:
    if isinstance(version := content.get("version"), int) and version > kind.model_fields["version"].default:
        raise HubconvError(f"{name} is in format {version}, from a newer hubconv.", "Upgrade hubconv.")
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise InvalidFile(f"{name} is not a valid {what} ({first_problem(error)}).", remedy) from error
