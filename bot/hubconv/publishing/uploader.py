"""Sends files ahead of their commit, in the background, and frees their disk space."""

import io
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperationAdd

from hubconv.hub.client import Hub
from hubconv.job.results import OnProgress, reporter
from hubconv_core.errors import Cancelled, HubconvError


@dataclass(frozen=True)
class Branch:
    """Where uploads go. `revision` is None for a pull request that is yet to be opened."""

    repo: str
    revision: str | None


@dataclass(frozen=True)
class _Upload:
    branch: Branch
    operation: CommitOperationAdd
    path: Path
    delete: bool


class Uploader:
    def __init__(self, hub: Hub, progress: OnProgress | None) -> None:
        # The branches that hold a large file of ours by now, which a rerun need not send again.
        self.reached: set[Branch] = set()
        self._hub = hub
        self._report = reporter("uploading", progress, hub.cancel)
        self._operations: dict[tuple[Branch, str], CommitOperationAdd] = {}
        self._sizes: dict[tuple[Branch, str], int] = {}
        self._queue: deque[_Upload] = deque()
        self._changed = threading.Condition()
        self._failure: Exception | None = None
        self._sent = 0
        self._sending = 0
        # A daemon, so that a stalled connection cannot hold up Ctrl-C.
        threading.Thread(target=self._work, daemon=True).start()

    def expect(self, branch: Branch, name: str, size: int) -> None:
        self._sizes[branch, name] = size

    def add(
        self, branch: Branch, name: str, path: Path, sha256: str, *, delete: bool = False
    ) -> CommitOperationAdd:
        """Returns what to commit, once `finish` has returned."""
        operation = CommitOperationAdd(name, path)
        # Known from writing it; the client would read the whole file once more.
        operation.upload_info.sha256 = bytes.fromhex(sha256)
        with self._changed:
            # Outputs that share a repo share its licence file.
            if self._operations.setdefault((branch, name), operation) is operation:
                self._queue.append(_Upload(branch, operation, path, delete=delete))
                self._changed.notify_all()
            return self._operations[branch, name]

    def wait(self, unfinished: int, timeout: float | None = None) -> bool:
        """Waits until at most that many uploads are left, and returns False after the timeout.

        It raises the error of an upload that failed.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._failure or len(self._queue) <= unfinished, timeout)
            self.check()
            return len(self._queue) <= unfinished

    def report(self) -> None:
        self.check()
        self._report(self._sent + self._sending, sum(self._sizes.values()))

    def finish(self) -> None:
        while not self.wait(0, 0.1):
            self.report()
        self.report()

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def close(self, error: Exception | None = None) -> None:
        with self._changed:
            self._failure = self._failure or error or Cancelled()
            self._changed.notify_all()

    def _work(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._failure or self._queue)
                    self.check()
                upload = self._queue[0]
                with self._hub.explaining(upload.branch.repo, f"uploading {upload.operation.path_in_repo}"):
                    self._hub.retry(partial(self._send, upload))
                with self._changed:
                    self._sent += upload.operation.upload_info.size
                    self._sending = 0
                    self._queue.popleft()
                    self._changed.notify_all()
        except Exception as error:
            self.close(error)

    def _send(self, upload: _Upload) -> None:
        operation = upload.operation
        branch = upload.branch
        if ".safetensors.index." in operation.path_in_repo:
            return  # It may yet be rewritten, and the commit sends it.
        with (
            _WatchedFile(upload.path, self._on_read) as file,
            _plain_errors(self._hub, operation.path_in_repo),
        ):
            operation.path_or_fileobj = file
            self._hub.api.preupload_lfs_files(
                branch.repo, [operation], revision=branch.revision, create_pr=branch.revision is None
            )
        # The client would drop the file from the commit in silence, and it has no public way to tell.
        if operation._should_ignore:
            raise HubconvError(
                f"The .gitignore of {branch.repo} excludes {operation.path_in_repo}.", "Edit it."
            )
        if operation.path_or_fileobj is file:
            # The Hub wants this one inside the commit, so it stays until then.
            operation.path_or_fileobj = str(upload.path)
            return
        self.reached.add(branch)
        if upload.delete:
            upload.path.unlink()

    def _on_read(self, position: int) -> None:
        self.check()
        self._sending = position


class _WatchedFile(io.BufferedReader):
    """The client's reads are the only view of an upload's progress, and the only place to stop it."""

    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path))
        self._on_read = on_read

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._on_read(self.tell())
        return data


@contextmanager
def _plain_errors(hub: Hub, name: str) -> Iterator[None]:
    """Unwraps the HTTP errors of LFS, and explains the built-in errors that Xet raises."""
    try:
        yield
    except httpx2.HTTPError:
        raise
    except (RuntimeError, ValueError, OSError) as error:
        if isinstance(error.__cause__, httpx2.HTTPError | HubconvError):
            raise error.__cause__ from None
        detail = re.sub(r"\?\S+", "", hub.redact(str(error)))[:300]
        raise HubconvError(
            f"Uploading {name} failed ({detail}).", "Run again; what arrived is not sent twice."
        ) from None
