"""The errors that users see. Each message names the cause and the remedy."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class HubconvError(Exception):
    """The job failed or was refused."""


class UsageError(HubconvError):
    """The options are wrong, whatever the source holds."""


class InvalidFile(HubconvError):
    """A file was read, and is not what its name says."""


class Cancelled(HubconvError):
    """The caller asked to stop."""

    def __init__(self, message: str = "Cancelled.") -> None:
        super().__init__(message)


def missing_extra(extra: str, purpose: str) -> HubconvError:
    return HubconvError(
        f"{purpose} needs the {extra} extra. In hubconv's folder, run: pip install '.[{extra}]'"
    )


def some_of(names: Iterable[str], limit: int = 3) -> str:
    """A list short enough for one sentence."""
    listed = list(names)
    shown = ", ".join(name[:200] for name in listed[:limit])
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit} more"


def first_problem(error: "ValidationError") -> str:
    """One of pydantic's findings, without the input, which may be huge or secret."""
    problem = error.errors(include_url=False, include_context=False, include_input=False)[0]
    message = problem["msg"].removeprefix("Value error, ")
    return f"{'.'.join(map(str, problem['loc']))}: {message}" if problem["loc"] else message
