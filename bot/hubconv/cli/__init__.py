"""The command line. Commands import the library when they run, so that `--help` starts at once."""

import gc
import os
import signal
import sys

from hubconv.cli import calibrate, scripts
from hubconv.cli.commands import app

__all__ = ["main", "prepare_process"]

app.command(epilog=calibrate.EPILOG)(calibrate.calibrate)
app.add_typer(scripts.app, name="script")


def main() -> None:
    prepare_process()
    try:
        app(prog_name="hubconv")
    finally:
        gc.freeze()


def prepare_process() -> None:
    """For a process that does nothing but run hubconv."""
    # A scheduler's SIGTERM cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A console that cannot show a name must not fail the job.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Our workers fill the cores already, and OpenBLAS's idle threads would spin on them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The Hub client's own bars and retry warnings would garble ours, and they show signed URLs.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # Imports and plans make many objects and no garbage. Collecting among them is a fifth of the start-up.
    gc.set_threshold(200_000)
