"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hubconv.job.results import OnProgress, Progress
from hubconv_core.units import format_size

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_display() -> Iterator[OnProgress]:
    if not sys.stderr.isatty():
        yield PlainLines()
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    lines = PlainLines()
    tasks: dict[str, progress.TaskID] = {}
    with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:

        def update(state: Progress) -> None:
            if state.unit != "bytes":
                lines(state)
                return
            if state.stage not in tasks:
                tasks[state.stage] = bar.add_task(state.stage.capitalize(), total=state.total)
            bar.update(tasks[state.stage], completed=state.done, total=state.total)

        yield update


class PlainLines:
    def __init__(self) -> None:
        self._started: dict[str, float] = {}
        self._printed: dict[str, tuple[float, int]] = {}

    def __call__(self, state: Progress) -> None:
        now = time.monotonic()
        if state.done < self._printed.get(state.stage, (0, 0))[1]:
            # The next job of a batch.
            del self._started[state.stage], self._printed[state.stage]
        started = self._started.setdefault(state.stage, now)
        printed_at, printed_done = self._printed.get(state.stage, (-_SECONDS_BETWEEN_LINES, -1))
        finished = state.done == state.total and state.done != printed_done
        if not finished and now - printed_at < _SECONDS_BETWEEN_LINES:
            return
        self._printed[state.stage] = (now, state.done)
        line = f"{state.stage.capitalize()}: {format_size(state.done)} of {format_size(state.total)}"
        if state.unit != "bytes":
            line = f"{state.stage.capitalize()}: {state.done} of {state.total} {state.unit}"
        elif state.done and now > started:
            speed = state.done / (now - started)
            line += f", {format_size(speed)}/s, {(state.total - state.done) / speed:.0f} s left"
        print(line, file=sys.stderr, flush=True)
