"""A hidden folder where files grow under temporary names, until all can move into place together."""

import json
import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from filelock import BaseFileLock, FileLock, Timeout

from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase

_PARTIAL = ".hubconv-partial"
_LOCK = "lock"
_JOURNAL = "journal.json"
_KEPT = "kept"
_ABANDONED_SECONDS = 7 * 24 * 3600


class OutputBusy(HubconvError):
    """Another run holds the lock on this output."""


class Staging:
    """Holds the lock on `output`. What a killed run left behind is undone on entry, except for `kept`."""

    def __init__(self, output: Path, *, is_file: bool = False, is_private: bool = False) -> None:
        """`is_private` is for a place that other users can write to, such as the temporary folder."""
        self.destination = output.parent if is_file else output
        self._output = output
        self._is_file = is_file
        self._is_private = is_private
        self._beside = output.with_name(f".{output.name}{_PARTIAL}")
        self.folder = self._beside
        self._held = ExitStack()
        self._count = 0

    @property
    def kept(self) -> Path:
        """Gives the folder for work that outlives this run, unless it is removed."""
        return self.folder / _KEPT

    def kept_bytes(self) -> int:
        """Gives the disk space that a rerun finds filled already. It needs no lock."""
        with suppress(OSError):
            return sum(path.stat().st_size for path in self.kept.iterdir())
        return 0

    def discard_kept(self) -> None:
        shutil.rmtree(self.kept, ignore_errors=True)

    def __enter__(self) -> Self:
        """Takes the lock, and chooses where files grow.

        They grow inside a folder that exists, since it may be a mount point or have a read-only parent.

        Otherwise they grow beside it. The folder can appear at any moment, so both locks are checked.
        """
        with ExitStack() as held:
            if not self._is_folder():
                held.enter_context(self._locked(self._beside))
            if self._is_folder():
                held.close()
                self.folder = self._output / _PARTIAL
                held.enter_context(self._locked(self.folder))
                if self._beside.exists():
                    with self._locked(self._beside):
                        self._take_over(self._beside / _KEPT)
            clear_abandoned(self._output.parent)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def _take_over(self, kept: Path) -> None:
        with suppress(OSError):
            kept.rename(self.kept)
        shutil.rmtree(kept, ignore_errors=True)

    def _is_folder(self) -> bool:
        return not self._is_file and self._output.is_dir()

    @contextmanager
    def _locked(self, folder: Path) -> Iterator[None]:
        made_parents = [parent for parent in folder.parents if not parent.exists()]
        try:
            lock = _acquire(folder, is_private=self._is_private)
        except Timeout as error:
            raise OutputBusy(
                f"Another hubconv is writing {self._output}.",
                Phrase("Wait for it, or choose another --output."),
            ) from error
        try:
            self._clear(folder)
            yield
        finally:
            try:
                self._clear(folder)
                # While it is held, or the next run could lock a file that is about to vanish.
                with suppress(OSError):
                    (folder / _LOCK).unlink()
            finally:
                lock.release()
            with suppress(OSError):
                for empty in (folder, *made_parents):
                    empty.rmdir()

    def new_file(self) -> Path:
        self._count += 1
        return self.folder / f"{self._count}.partial"

    def commit(self, files: Mapping[str, Path], stale: Iterable[str]) -> None:
        """Moves `files` to their paths, in order, and deletes `stale` and the kept work."""
        if not self.destination.exists():
            tree = self.folder / "tree"
            for path, staged in files.items():
                _move(staged, tree / path)
            self.discard_kept()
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
        self.discard_kept()
        (self.folder / _JOURNAL).unlink()
        for path in old:
            for parent in Path(path).parents[:-1]:
                with suppress(OSError):
                    (self.destination / parent).rmdir()

    def _clear(self, folder: Path) -> None:
        journal = folder / _JOURNAL
        if journal.exists():
            moves = json.loads(journal.read_text(encoding="utf-8"))
            for path in set(moves["new"]) - set(moves["old"]):
                with suppress(FileNotFoundError, NotADirectoryError):
                    (self.destination / path).unlink()
            for number, path in enumerate(moves["old"]):
                if _exists(saved := folder / f"{number}.old"):
                    _move(saved, self.destination / path)
            journal.unlink()
        for entry in folder.iterdir():
            if entry.name in (_LOCK, _KEPT):
                continue
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()


def clear_abandoned(parent: Path) -> None:
    """Removes the work that was kept for outputs in this folder, and that nobody came back to."""
    for folder in parent.glob(f".*{_PARTIAL}"):
        with suppress(Timeout, OSError):
            touched = max(path.stat().st_mtime for path in (folder, *folder.glob(f"{_KEPT}/*")))
            # A run that was killed while it moved files has an older result in there.
            holds_older_result = (folder / _JOURNAL).exists()
            if time.time() - touched > _ABANDONED_SECONDS and is_own(folder) and not holds_older_result:
                with FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)


def is_own(folder: Path) -> bool:
    return not folder.is_symlink() and folder.stat().st_uid == user_number()


def user_number() -> int:
    """Gives the number that the user's files have as their owner, which on Windows is always 0."""
    return os.geteuid() if hasattr(os, "geteuid") else 0


def _acquire(folder: Path, *, is_private: bool) -> BaseFileLock:
    """Makes the folder and locks it.

    A run that is just ending removes the folder, so it may have to be made twice.
    """

    def attempt() -> BaseFileLock:
        folder.mkdir(0o700 if is_private else 0o777, parents=True, exist_ok=True)
        # Only a folder that users share is sticky. Some other disks give all files one owner.
        if is_private and folder.parent.stat().st_mode & stat.S_ISVTX and not is_own(folder):
            raise OutputBusy(f"{folder} belongs to another user.", "Point TMPDIR at another folder.")
        lock = FileLock(folder / _LOCK, timeout=0)
        lock.acquire()
        return lock

    try:
        return attempt()
    except (FileNotFoundError, FileExistsError):
        return attempt()


def _exists(path: Path) -> bool:
    return path.is_symlink() or path.exists()


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)
