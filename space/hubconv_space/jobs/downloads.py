"""The files of finished downloads, which are kept for a while. Only public models get here."""

import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hubconv_space.jobs.parcels import Parcel
from hubconv_space.limits import Limits

# Files that were read this recently are still on their way to someone.
_SECONDS_IN_USE = 60


@dataclass
class _Kept:
    size: int
    deadline: float


class Downloads:
    def __init__(self, folder: Path, limits: Limits) -> None:
        self._folder = folder
        self._limits = limits
        # By the job's ID, the oldest first.
        self._kept: dict[str, _Kept] = {}
        self._lock = threading.RLock()
        folder.mkdir()

    def keep(self, job_id: str, output: Path) -> None:
        """Takes over a job's output folder, and removes the oldest ones to make room for it."""
        size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
        with self._lock:
            while (
                self._kept and size + sum(each.size for each in self._kept.values()) > self._limits.disk_bytes
            ):
                self._remove(next(iter(self._kept)))
            output.replace(self._folder / job_id)
            self._kept[job_id] = _Kept(size, time.monotonic() + self._limits.download_seconds)
        self._remove_when_due(job_id)

    def seconds_left(self, job_id: str) -> float | None:
        """Gives how long a job's files stay at most, or None if they are gone."""
        kept = self._kept.get(job_id)
        return max(kept.deadline - time.monotonic(), 0) if kept else None

    def read(self, job_id: str, parcel: Parcel, start: int, end: int) -> Iterator[bytes]:
        grace = min(_SECONDS_IN_USE, self._limits.download_seconds)
        for chunk in parcel.read(self._folder / job_id, start, end):
            if kept := self._kept.get(job_id):
                kept.deadline = max(kept.deadline, time.monotonic() + grace)
            yield chunk

    def _remove_when_due(self, job_id: str) -> None:
        seconds = self.seconds_left(job_id)
        if not seconds:
            self._remove(job_id)
            return
        timer = threading.Timer(seconds, self._remove_when_due, [job_id])
        timer.daemon = True
        timer.start()

    def _remove(self, job_id: str) -> None:
        with self._lock:
            self._kept.pop(job_id, None)
            shutil.rmtree(self._folder / job_id, ignore_errors=True)
