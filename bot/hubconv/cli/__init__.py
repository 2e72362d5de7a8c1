"""The command line. Commands import the library when they run, so that `--help` starts at once."""

import signal
import sys

from hubconv.cli.commands import app

__all__ = ["main"]


def main() -> None:
    # A scheduler's SIGTERM cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A console that cannot show a name must not fail the job.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="hubconv")
