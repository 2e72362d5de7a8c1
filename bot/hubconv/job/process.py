"""Sets up a process that does nothing but run hubconv: its signals, its streams and its libraries."""

import os
import signal
import sys
from typing import Any, TextIO

from hubconv.garbage import collect_garbage_rarely
from hubconv.notices import show_notices
from hubconv_core.engine.cores import cpu_limit, usable_cores
from hubconv_core.markdown import printable


class SafeStream:
    """Wraps stdout or stderr. Text that cannot be written is dropped, so that the conversion goes on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError as error:
            self._give_up(error)
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self.failure = error
        # What is still buffered would fail again when Python exits.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def prepare_process() -> None:
    _stop_cleanly_on_signals()
    _guard_streams()
    # Our workers fill the cores already, and OpenBLAS's idle threads would spin on them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if cpu_limit():
        # torch would start a thread for each of the host's cores.
        os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))
    # The Hub client's own bars and retry warnings would garble ours, and they show signed URLs.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    collect_garbage_rarely()
    show_notices(lambda notice: print(printable(notice), file=sys.stderr, flush=True))


def _stop_cleanly_on_signals() -> None:
    """Makes a scheduler's SIGTERM, and the SIGHUP of a closed terminal, clean up as Ctrl-C does."""
    stopping = [signal.SIGTERM]
    # Under nohup it is ignored, and must stay so. Windows has none.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        stopping.append(signal.SIGHUP)

    def stop(*_: object) -> None:
        # A terminal and its shell each send one, and the second must not cut the clean-up short.
        for number in stopping:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in stopping:
        signal.signal(number, stop)


def _guard_streams() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            # It was closed. Its descriptor must be taken, or a weights file would get it.
            setattr(sys, name, open(os.devnull, "r+", encoding="utf-8"))  # noqa: SIM115
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        # A console that cannot show a name must not fail the job.
        stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, SafeStream(stream))


def lost_answer() -> str | None:
    """Says why stdout could not be written. A reader that stops early, as `head` does, is no failure."""
    sys.stdout.flush()
    failure = sys.stdout.failure if isinstance(sys.stdout, SafeStream) else None
    if failure is None or isinstance(failure, BrokenPipeError):
        return None
    return str(failure.strerror)
