"""What a job says while it runs, from any thread: that it waits for the Hub, or goes on with earlier work."""

import logging
from collections.abc import Callable

notices = logging.getLogger("hubconv")


def show_notices(show: Callable[[str], None]) -> None:
    """Sends every notice to `show` alone, for a process that is ours."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(record.getMessage())

    notices.handlers = [Handler()]
    notices.setLevel(logging.INFO)
    notices.propagate = False
