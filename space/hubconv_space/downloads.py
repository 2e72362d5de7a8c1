"""Finished downloads, kept for a while under names that cannot be guessed. Only public models get here."""

import secrets
import shutil
import threading
from pathlib import Path

from hubconv_space.limits import Limits


class Downloads:
    def __init__(self, folder: Path, limits: Limits) -> None:
        self.folder = folder
        self._limits = limits
        self._sizes: dict[Path, int] = {}
        self._lock = threading.RLock()
        folder.mkdir()

    def keep(self, archive: Path, name: str) -> Path:
        """Stores an archive for downloading, and removes the oldest ones to make room for it."""
        path = self.folder / secrets.token_hex(16) / name
        with self._lock:
            self._sizes[path] = archive.stat().st_size
            while len(self._sizes) > 1 and sum(self._sizes.values()) > self._limits.disk_bytes:
                self._remove(next(iter(self._sizes)))
            path.parent.mkdir()
            archive.replace(path)
        timer = threading.Timer(self._limits.download_seconds, self._remove, [path])
        timer.daemon = True
        timer.start()
        return path

    def _remove(self, path: Path) -> None:
        with self._lock:
            self._sizes.pop(path, None)
            shutil.rmtree(path.parent, ignore_errors=True)
