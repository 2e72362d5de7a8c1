"""Runs a stream of tasks on all cores, in order of their start, while the caller's thread watches."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from hubconv_core.errors import Cancelled

Task = Callable[[], None]
MAX_THREADS = 32


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS)


def run_tasks(
    tasks: Iterator[Task], threads: int, watch: Callable[[], None], abort: Callable[[], None]
) -> None:
    """Runs the tasks on that many threads, until all are done or one raises.

    `watch` is called ten times a second and may raise. `abort` must wake every task that waits.
    """
    lock = threading.Lock()
    stop = threading.Event()

    def work() -> None:
        while not stop.is_set():
            with lock:
                task = next(tasks, None)
            if task is None:
                return
            task()

    with ThreadPoolExecutor(threads) as pool:
        try:
            watch()
            workers = {pool.submit(work) for _ in range(threads)}
            while workers:
                done, workers = wait(workers, timeout=0.1, return_when=FIRST_EXCEPTION)
                for worker in done:
                    worker.result()
                watch()
        except BaseException:
            stop.set()
            abort()
            raise


def check_cancel(cancel: threading.Event | None) -> None:
    if cancel and cancel.is_set():
        raise Cancelled
