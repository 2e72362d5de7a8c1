"""A hidden folder where files grow under temporary names, until all can move into place together."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from hubconv_core.errors import HubconvError

_JOURNAL = "journal.json"
_SCRATCH_PREFIX = "hubconv-scratch-"


class Staging:
    """Holds the lock on `output`. What a killed run left behind is undone on entry."""

    def __init__(self, output: Path, *, is_file: bool = False) -> None:
        self.destination = output.parent if is_file else output
        # Inside a folder that exists, which may be a mount point or have a read-only parent.
        inside = not is_file and output.is_dir()
        self.folder = (
            output / ".hubconv-partial" if inside else output.with_name(f".{output.name}.hubconv-partial")
        )
        self._output = output
        self._lock = FileLock(self.folder / "lock", timeout=0)
        self._count = 0
        self._made_parents = [parent for parent in self.folder.parents if not parent.exists()]

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise HubconvError(
                f"Another hubconv is writing {self._output}. Wait for it, or choose another --output."
            ) from None
        self._clear()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._clear()
        finally:
            self._lock.release()
        with suppress(OSError):
            (self.folder / "lock").unlink(missing_ok=True)
            for folder in (self.folder, *self._made_parents):
                folder.rmdir()

    def new_file(self) -> Path:
        self._count += 1
        return self.folder / f"{self._count}.partial"

    def commit(self, files: Mapping[str, Path], stale: Iterable[str]) -> None:
        """Move `files` to their paths, in order, and delete `stale`."""
        if not self.destination.exists():
            tree = self.folder / "tree"
            for path, staged in files.items():
                _move(staged, tree / path)
            tree.rename(self.destination)
            return
        # Every old file leaves before a new one arrives, so no moment mixes the two models.
        old = [path for path in (*reversed(list(files)), *stale) if _exists(self.destination / path)]
        journal = self.new_file()
        journal.write_text(json.dumps({"old": old, "new": list(files)}), encoding="utf-8")
        journal.replace(self.folder / _JOURNAL)
        for number, path in enumerate(old):
            (self.destination / path).replace(self.folder / f"{number}.old")
        for path, staged in files.items():
            _move(staged, self.destination / path)
        (self.folder / _JOURNAL).unlink()
        for path in old:
            for parent in Path(path).parents[:-1]:
                with suppress(OSError):
                    (self.destination / parent).rmdir()

    def _clear(self) -> None:
        journal = self.folder / _JOURNAL
        if journal.exists():
            moves = json.loads(journal.read_text(encoding="utf-8"))
            for path in set(moves["new"]) - set(moves["old"]):
                with suppress(FileNotFoundError, NotADirectoryError):
                    (self.destination / path).unlink()
            for number, path in enumerate(moves["old"]):
                if _exists(saved := self.folder / f"{number}.old"):
                    _move(saved, self.destination / path)
            journal.unlink()
        for entry in self.folder.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry)
            elif entry.name != "lock":
                entry.unlink()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private temporary folder. Those of killed runs, which may hold gigabytes, are removed first."""
    for lock_file in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*/lock"):
        with suppress(Timeout, OSError), FileLock(lock_file, timeout=0):
            shutil.rmtree(lock_file.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, ignore_cleanup_errors=True) as folder,
        FileLock(Path(folder, "lock")),
    ):
        yield Path(folder)


def _exists(path: Path) -> bool:
    return path.is_symlink() or path.exists()


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)
