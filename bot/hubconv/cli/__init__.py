"""The command line. Commands import the library when they run, so that `--help` starts at once."""

import gc
import sys

from hubconv.cli import calibrate, scripts
from hubconv.cli.commands import app
from hubconv.cli.terminal import say
from hubconv.job.process import lost_answer, prepare_process

__all__ = ["main"]

app.command(epilog=calibrate.EPILOG)(calibrate.calibrate)
app.add_typer(scripts.app, name="script")


def main() -> None:
    prepare_process()
    try:
        app(prog_name="hubconv")
    finally:
        gc.freeze()
        if reason := lost_answer():
            say([f"Error: the result could not be printed ({reason}). The work that was done is kept."])
            sys.exit(1)
