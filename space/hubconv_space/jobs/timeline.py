"""How far a job has come, and how long it still needs."""

import threading
import time
from collections import deque
from collections.abc import Callable
from enum import StrEnum, auto

from hubconv import Progress
from hubconv.notices import Event
from hubconv_core.units import format_duration

# The speed is that of the latest minute, once there are a few seconds to go by.
_WINDOW_SECONDS = 60
_FEWEST_SECONDS = 3
_SECONDS_UNTIL_STALLED = 30
# The first uploads are small files, and their speed says nothing about that of the weights.
_TELLING_SHARE = 0.05


class Step(StrEnum):
    """The steps of a job, in order. Those that report progress have the name of their stage."""

    QUEUED = auto()
    PLANNING = auto()
    CONVERTING = auto()
    UPLOADING = auto()
    COMMITTING = auto()
    PACKING = auto()


class Timeline:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.step = Step.QUEUED
        # The latest progress of each stage.
        self.stages: dict[str, Progress] = {}
        # Why the job waits, while the Hub fails.
        self.outage: str | None = None
        self.has_begun_to_commit = False
        self._clock = clock
        self._samples: dict[str, deque[tuple[float, int]]] = {}
        self._lock = threading.Lock()

    def note_progress(self, state: Progress) -> None:
        self.stages = {**self.stages, state.stage: state}
        if state.stage == Step.UPLOADING and self._has_work(Step.CONVERTING):
            if state.done < state.total * _TELLING_SHARE:
                return
        elif state.stage in tuple(Step):
            self.step = Step(state.stage)
        with self._lock:
            samples = self._samples.setdefault(state.stage, deque())
            # Bytes move in bursts, and only the time from one burst to another gives a steady speed.
            if not state.done or (samples and samples[-1][1] == state.done):
                return
            samples.append((self._clock(), state.done))
            while samples[0][0] < self._clock() - _WINDOW_SECONDS:
                samples.popleft()

    def note_event(self, event: Event, sentence: str) -> None:
        if event is Event.COMMIT_BEGINS:
            self.step = Step.COMMITTING
            self.has_begun_to_commit = True
        else:
            self.outage = sentence if event is Event.HUB_FAILS else None

    def estimate(self, *, publishes: bool) -> str | None:
        """Says how long the whole job still needs, or gives None where a figure would be a guess."""
        if self.outage or self.step in (Step.QUEUED, Step.PLANNING, Step.COMMITTING):
            return None
        if not publishes:
            seconds = self._seconds_left(self.step)
            return None if seconds is None else f"{_roughly(seconds)} left"
        converting = self._seconds_left(Step.CONVERTING)
        uploading = self._seconds_left(Step.UPLOADING)
        if uploading is not None:
            # Files are uploaded while the next are converted.
            return f"{_roughly(max(uploading, converting or 0))} left"
        if converting is not None:
            return f"{_roughly(converting)} of converting, and then the upload"
        return None

    def _has_work(self, step: Step) -> bool:
        state = self.stages.get(step)
        return state is not None and state.done < state.total

    def _seconds_left(self, step: Step) -> float | None:
        with self._lock:
            samples = list(self._samples.get(step, ()))
        # Bytes that were all sent may still be on their way, for a time that nothing tells.
        if not samples or not self._has_work(step):
            return None
        began, done_then = samples[0]
        moved, done = samples[-1]
        is_stalled = self._clock() - moved > _SECONDS_UNTIL_STALLED
        if is_stalled or moved - began < _FEWEST_SECONDS or done <= done_then:
            return None
        return (self.stages[step].total - done) * (moved - began) / (done - done_then)


def _roughly(seconds: float) -> str:
    if seconds < 50:
        return "Less than a minute"
    if seconds < 90:
        return "About a minute"
    return f"About {format_duration(seconds)}"
