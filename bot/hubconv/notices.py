"""What a job says while it runs, from any thread: that it waits for the Hub, or goes on with earlier work."""

import logging
from collections.abc import Callable
from enum import StrEnum, auto

notices = logging.getLogger("hubconv")


class Event(StrEnum):
    """What a notice is about, for a front end that does more than print it."""

    HUB_FAILS = auto()
    HUB_ANSWERS = auto()
    COMMIT_BEGINS = auto()


def announce(event: Event, sentence: str, level: int = logging.WARNING) -> None:
    notices.log(level, sentence, extra={"event": event})


def follow_events(follow: Callable[[Event, str], None]) -> None:
    """Sends each event with its sentence to `follow`, beside whatever shows the notices."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if event := getattr(record, "event", None):
                follow(event, record.getMessage())

    notices.addHandler(Handler())


def show_notices(show: Callable[[str], None]) -> None:
    """Sends every notice to `show` alone, for a process that is ours."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(record.getMessage())

    notices.handlers = [Handler()]
    notices.setLevel(logging.INFO)
    notices.propagate = False
