"""Output streams, errors and exit statuses."""

import json
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

import typer

from hubconv.job.failures import remarks_on
from hubconv_core.errors import Cancelled, HubconvError, UsageError
from hubconv_core.markdown import printable
from hubconv_core.phrases import as_flag

if TYPE_CHECKING:
    from pydantic import BaseModel

    from hubconv.job.results import OnProgress


def say(lines: Iterable[str], stream: TextIO | None = None) -> None:
    """Prints lines, by default on stderr, with any control characters from a repo's names escaped."""
    print("\n".join(map(printable, lines)), file=stream or sys.stderr, flush=True)


def emit(result: "BaseModel", report: Iterable[str], *, as_json: bool, is_answer: bool) -> None:
    """Prints a result.

    Its report goes to stdout if it is the answer that was asked for, and else to stderr.
    """
    if as_json:
        print(json.dumps(result.model_dump(mode="json"), indent=2))
    if not (as_json and is_answer):
        say(report, sys.stdout if is_answer else sys.stderr)


@contextmanager
def session(*, verbose: bool) -> Iterator["OnProgress"]:
    """Shows progress, and turns any failure into a message and an exit status."""
    try:
        from hubconv.cli.progress import progress_display

        with progress_display() as progress:
            yield progress
    except (KeyboardInterrupt, Cancelled) as interruption:
        say([" ".join(["Interrupted.", *(remarks_on(interruption) or ["Nothing unfinished was kept."])])])
        raise typer.Exit(130) from None
    except Exception as error:
        if verbose:
            say(traceback.format_exc().splitlines())
        if isinstance(error, HubconvError):
            first, *rest = error.worded(as_flag).split("\n  ")
            say([f"Error: {first}", *(f"  {line}" for line in rest)])
        else:
            say([f"Error: hubconv hit a bug ({type(error).__name__}). Please report it, with --verbose."])
            if remarks := remarks_on(error):
                say(remarks)
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None
