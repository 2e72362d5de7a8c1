"""Has glibc give freed memory back. Each chunk's state pins a part of the heap, and the gaps would add up."""

import ctypes
import platform

# Pages that are given back must be faulted in again, so it waits until this many bytes of weights have run.
_WORK_BETWEEN_TRIMS = 900_000_000


class Trimmer:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        self._work = 0

    def count(self, work: int) -> None:
        self._work += work
        if self._library and self._work >= _WORK_BETWEEN_TRIMS:
            self._library.malloc_trim(0)
            self._work = 0
