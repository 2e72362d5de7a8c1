"""The errors that users see. Each carries its cause and its remedies."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from hubconv_core.phrases import Phrase, Wording, as_argument

if TYPE_CHECKING:
    from pydantic import ValidationError


class HubconvError(Exception):
    """The job failed or was refused.

    `str(error)` names options as the Python API does. Other front ends call `worded`.
    """

    def __init__(self, cause: str | Phrase, *remedies: str | Phrase) -> None:
        self.cause = Phrase("{}", cause)
        self.remedies = [Phrase("{}", remedy) for remedy in remedies]
        super().__init__(self.worded(as_argument))

    @property
    def message(self) -> Phrase:
        """Gives the cause, the remedies, and any remarks on what the job finished or left behind."""
        return Phrase.joining(" ", [self.cause, *self.remedies, *getattr(self, "__notes__", ())])

    def worded(self, wording: Wording) -> str:
        return self.message.worded(wording)

    def __str__(self) -> str:
        return self.worded(as_argument)


class UsageError(HubconvError):
    """The options are wrong, whatever the source holds."""


class InvalidFile(HubconvError):
    """A file was read, and is not what its name says."""


class OutsideFailure(HubconvError):
    """The Hub, a cluster or a disk failed or refused. The job itself is sound, and may well succeed later."""


class Cancelled(HubconvError):
    """The caller asked to stop."""

    def __init__(self, message: str = "Cancelled.") -> None:
        super().__init__(message)


def missing_extra(extra: str, purpose: str | Phrase) -> HubconvError:
    return HubconvError(
        Phrase("{} needs the {} extra.", purpose, extra),
        f"In hubconv's folder, run: pip install '.[{extra}]'",
    )


def some_of(names: Iterable[str], limit: int = 3) -> str:
    """Lists the first few names and counts the rest, so that they fit in a sentence."""
    listed = list(names)
    shown = ", ".join(name[:200] for name in listed[:limit])
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit} more"


def first_problem(error: "ValidationError") -> str:
    """Words pydantic's first finding without its input, which may be huge or secret."""
    problem = error.errors(include_url=False, include_context=False, include_input=False)[0]
    message = problem["msg"].removeprefix("Value error, ")
    return f"{'.'.join(map(str, problem['loc']))}: {message}" if problem["loc"] else message
