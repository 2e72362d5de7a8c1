"""Runs work on other threads, and lets those that are waiting know when nobody needs them any more."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import TypeVar

import numpy as np

from hubconv_core.engine.cores import usable_cores
from hubconv_core.errors import Cancelled

Task = Callable[[], None]
Given = TypeVar("Given")
Returned = TypeVar("Returned")
MAX_THREADS = 32
# How often a thread that waits reports progress, and looks whether it should stop.
SECONDS_BETWEEN_LOOKS = 0.1
_KEPT_BUFFER_BYTES = 17 << 20

_stop_of_this_thread: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


def default_threads() -> int:
    return min(usable_cores(), MAX_THREADS)


def run_tasks(
    tasks: Iterator[Task], threads: int, watch: Callable[[], None], abort: Callable[[], None]
) -> None:
    """Runs the tasks on that many threads, until all are done or one raises.

    `watch` is called ten times a second and may raise. `abort` must wake every task that waits.
    """
    _keep_freed_buffers()
    lock = threading.Lock()
    stop = threading.Event()

    def work() -> None:
        while not stop.is_set():
            with lock:
                task = next(tasks, None)
            if task is None:
                return
            task()

    with ThreadPoolExecutor(threads, initializer=_stop_of_this_thread.set, initargs=(stop,)) as pool:
        try:
            watch()
            workers = {pool.submit(work) for _ in range(threads)}
            while workers:
                done, workers = wait(workers, timeout=SECONDS_BETWEEN_LOOKS, return_when=FIRST_EXCEPTION)
                for worker in done:
                    worker.result()
                watch()
        except BaseException:
            stop.set()
            abort()
            raise


def _keep_freed_buffers() -> None:
    """Stops glibc handing each chunk's memory back to the system, which took a fifth of the time.

    Once it has freed a block of this size, it keeps smaller ones for the next request. The block is never
    touched, so other allocators lose nothing.
    """
    np.empty(_KEPT_BUFFER_BYTES, np.uint8)


def map_on_threads(
    function: Callable[[Given], Returned], values: Iterable[Given], threads: int
) -> Iterator[Returned]:
    """Yields the results in order. After a failure or Ctrl-C, the other calls are given up."""
    stop = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=_stop_of_this_thread.set, initargs=(stop,))
    try:
        yield from pool.map(function, values)
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


def start_in_background(task: Task, stop: threading.Event) -> threading.Thread:
    """Starts a daemon, so that a stalled connection cannot hold up Ctrl-C. `stop` ends its pauses."""

    def work() -> None:
        _stop_of_this_thread.set(stop)
        task()

    thread = threading.Thread(target=work, name="hubconv-background", daemon=True)
    thread.start()
    return thread


def pause(seconds: float, cancel: threading.Event) -> None:
    """Sleeps, and raises `Cancelled` if the caller cancels or this thread's work is given up."""
    while seconds > 0:
        cancel.wait(min(seconds, SECONDS_BETWEEN_LOOKS))
        seconds -= SECONDS_BETWEEN_LOOKS
        check_cancel(cancel)
        check_cancel(_stop_of_this_thread.get())


def check_cancel(cancel: threading.Event | None) -> None:
    if cancel and cancel.is_set():
        raise Cancelled
