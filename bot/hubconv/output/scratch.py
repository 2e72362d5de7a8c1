"""Temporary folders, and the room on a disk."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase
from hubconv_core.units import format_size

_PREFIX = "hubconv-scratch-"
_ROOM_FOR_DOCUMENTS = 1_000_000


@contextmanager
def scratch_folder(within: Path | None = None) -> Iterator[Path]:
    """Gives a private temporary folder. Those of killed runs, which may hold gigabytes, are removed first."""
    for lock_file in Path(within or tempfile.gettempdir()).glob(f"{_PREFIX}*/lock"):
        with suppress(Timeout, OSError), FileLock(lock_file, timeout=0):
            shutil.rmtree(lock_file.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=within, ignore_cleanup_errors=True) as folder,
        FileLock(Path(folder, "lock")),
    ):
        yield Path(folder)


def room_in(folder: Path) -> int:
    """Gives the bytes of weights that fit there."""
    return shutil.disk_usage(_nearest_existing(folder)).free - _ROOM_FOR_DOCUMENTS


def check_disk(folder: Path, size: int, remedy: str | Phrase) -> None:
    room = room_in(folder)
    if room < size:
        raise HubconvError(
            f"There is too little disk space: {format_size(size + _ROOM_FOR_DOCUMENTS)} is needed in "
            f"{_nearest_existing(folder)}, and {format_size(room + _ROOM_FOR_DOCUMENTS)} is free.",
            Phrase("Free some, or {}.", remedy),
        )


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())
