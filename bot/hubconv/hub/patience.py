"""How long a job waits out the Hub's failures, and what it says meanwhile."""

import math
import os
import threading
import time

from huggingface_hub import constants

from hubconv.hub.failures import got_no_connection, is_passing, requested_wait, status_of
from hubconv.notices import Event, announce
from hubconv_core.engine.workers import pause
from hubconv_core.errors import UsageError
from hubconv_core.units import format_duration, parse_duration

DEFAULT_SECONDS = 15 * 60
FIRST_WAIT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 15
# Even a job with no patience tries this often, which takes 15 seconds.
_FEWEST_ATTEMPTS = 6
_ATTEMPTS_IF_NEVER_ONLINE = 3
# A single dropped connection is not worth a word.
_SILENT_FAILURES = 2
_SILENT_SECONDS = 2
_SECONDS_BETWEEN_NOTICES = 60

# It belongs to the process, so that the later jobs of a batch wait out an outage too.
_endpoints_that_answered: set[str] = set()


def note_that_the_hub_answered() -> None:
    _endpoints_that_answered.add(constants.ENDPOINT)


def has_the_hub_answered() -> bool:
    return constants.ENDPOINT in _endpoints_that_answered


def default_seconds() -> int:
    text = os.environ.get("HUBCONV_PATIENCE", "").strip()
    try:
        return parse_duration(text) if text else DEFAULT_SECONDS
    except UsageError as error:
        raise UsageError(f"In HUBCONV_PATIENCE, {error}") from None


class Patience:
    """One job's patience, which all its threads share."""

    def __init__(self, seconds: float, cancel: threading.Event) -> None:
        self.seconds = seconds
        self._cancel = cancel
        self._announced_at = -math.inf
        self._lock = threading.Lock()

    def end(self) -> None:
        """Leaves only quick retries, for a job that has failed or was stopped, and is cleaning up."""
        self.seconds = 0

    def back_off(self, step: float) -> None:
        pause(_backoff_seconds(step), self._cancel)

    def wait(self, seconds: float) -> None:
        pause(seconds, self._cancel)

    def announce(self, doing: str, cause: str, seconds_left: float) -> None:
        with self._lock:
            if time.monotonic() - self._announced_at < _SECONDS_BETWEEN_NOTICES:
                return
            self._announced_at = time.monotonic()
        limit = format_duration(seconds_left)
        announce(Event.HUB_FAILS, f"Waiting for the Hub while {doing} ({cause}), for up to {limit} more.")

    def announce_recovery(self) -> None:
        with self._lock:
            was_announced = self._announced_at > -math.inf
            self._announced_at = -math.inf
        if was_announced:
            announce(Event.HUB_ANSWERS, "The Hub answers again.")


class Outage:
    """The failures of one step since it last got anywhere. `doing` completes 'while ...'."""

    def __init__(self, patience: Patience, doing: str) -> None:
        self.failures = 0
        self._patience = patience
        self._doing = doing
        self._began = 0.0
        self._is_announced = False

    def wait_after(self, error: Exception) -> None:
        """Waits until it is time to try again, or raises the error if that is of no use."""
        if not is_passing(error):
            raise error
        if not self.failures:
            self._began = time.monotonic()
        self.failures += 1
        if not got_no_connection(error):
            note_that_the_hub_answered()
        if not has_the_hub_answered():
            self._wait_for_a_first_answer(error)
            return
        left = self._patience.seconds - (time.monotonic() - self._began)
        seconds = max(_backoff_seconds(self.failures), requested_wait(error))
        if seconds > max(left, LONGEST_WAIT_SECONDS):
            raise error
        if left <= 0 and self.failures >= _FEWEST_ATTEMPTS:
            # The job's other steps would each wait as long again.
            self._patience.end()
            raise error
        if left > 0 and (self.failures > _SILENT_FAILURES or seconds > _SILENT_SECONDS):
            self._is_announced = True
            self._patience.announce(self._doing, _cause(error), left)
        self._patience.wait(seconds)

    def end(self) -> None:
        """Notes that the step got somewhere, so that the next failure has all the patience again."""
        if self._is_announced:
            self._patience.announce_recovery()
        self._is_announced = False
        self.failures = 0

    def _wait_for_a_first_answer(self, error: Exception) -> None:
        if self.failures >= _ATTEMPTS_IF_NEVER_ONLINE:
            raise error
        self._patience.back_off(self.failures)


def _backoff_seconds(step: float) -> float:
    longest_step = 6
    return min(FIRST_WAIT_SECONDS * math.pow(2, min(step, longest_step) - 1), LONGEST_WAIT_SECONDS)


def _cause(error: Exception) -> str:
    status = status_of(error)
    if status == 429:
        return "its rate limit was reached"
    return f"HTTP {status}" if status else "the connection failed"
