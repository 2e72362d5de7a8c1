"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hubconv.job.results import OPERATIONS, OnProgress, Progress
from hubconv_core.units import counted, format_duration, format_size

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_display() -> Iterator[OnProgress]:
    if not sys.stderr.isatty():
        yield PlainLines()
        return
    from rich import console, progress, text

    class Amount(progress.ProgressColumn):
        def render(self, task: progress.Task) -> text.Text:
            if task.fields["unit"] == OPERATIONS:
                return text.Text(f"{task.percentage:.0f}%", "progress.percentage")
            speed = progress.TransferSpeedColumn().render(task)
            return text.Text(" ").join([progress.DownloadColumn().render(task), speed])

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        Amount(),
        progress.TimeRemainingColumn(),
    )
    lines = PlainLines()
    tasks: dict[str, progress.TaskID] = {}
    with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:

        def update(state: Progress) -> None:
            if state.unit not in ("bytes", OPERATIONS):
                lines(state)
                return
            if state.stage not in tasks:
                tasks[state.stage] = bar.add_task(
                    state.stage.capitalize(), total=state.total, unit=state.unit
                )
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
        print(f"{state.stage.capitalize()}: {_amount(state, now - started)}", file=sys.stderr, flush=True)


def _amount(state: Progress, seconds: float) -> str:
    if state.unit not in ("bytes", OPERATIONS):
        return f"{state.done} of {counted(state.total, state.unit.removesuffix('s'))}"
    if state.unit == OPERATIONS:
        done = f"{100 * state.done // state.total}%"
    else:
        done = f"{format_size(state.done)} of {format_size(state.total)}"
    if not state.done or not seconds:
        return done
    speed = state.done / seconds
    left = format_duration((state.total - state.done) / speed)
    if state.unit == OPERATIONS:
        return f"{done}, {left} left"
    return f"{done}, {format_size(speed)}/s, {left} left"
