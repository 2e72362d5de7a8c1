"""Sends files one after another, in the background, while the next is converted."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from huggingface_hub import CommitOperationAdd

from hubconv.hub.client import Hub
from hubconv.job.results import OnProgress, reporter
from hubconv.uploading.payloads import Branch, FileOnDisk, Payload
from hubconv.uploading.sending import send, uploaded
from hubconv_core.engine.workers import start_in_background
from hubconv_core.errors import Cancelled, OutsideFailure

# A branch, and a path on it.
Place = tuple[Branch, str]


@dataclass(frozen=True)
class _Upload:
    place: Place
    payload: Payload
    on_arrival: Callable[[], None]


class Uploader:
    def __init__(self, hub: Hub, progress: OnProgress | None) -> None:
        # What to commit for each file, once `finish` has returned.
        self.operations: dict[Place, CommitOperationAdd] = {}
        # The branches that hold a large file of ours by now, which a rerun need not send again.
        self.reached: set[Branch] = set()
        self._hub = hub
        self._report = reporter("uploading", progress, hub.cancel)
        self._sizes: dict[Place, int] = {}
        self._queue: deque[_Upload] = deque()
        self._changed = threading.Condition()
        self._failure: Exception | None = None
        self._stop = threading.Event()
        self._sent: dict[Place, int] = {}
        start_in_background(self._work, self._stop)

    def expect(self, place: Place, size: int) -> None:
        self._sizes[place] = size
        self._sent.pop(place, None)

    def add(self, place: Place, payload: Payload, on_arrival: Callable[[], None] = lambda: None) -> None:
        """Queues a file. `on_arrival` is not called for one that the Hub wants inside the commit."""
        with self._changed:
            self._queue.append(_Upload(place, payload, on_arrival))
            self._changed.notify_all()

    def count_as_arrived(self, place: Place, size: int, sha256: str) -> None:
        branch, name = place
        self.operations[place] = uploaded(name, size, sha256)
        self.reached.add(branch)

    def wait(self, unfinished: int, timeout: float | None = None) -> bool:
        """Waits until at most that many uploads are left, and returns False after the timeout.

        It raises the error of an upload that failed.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._failure or len(self._queue) <= unfinished, timeout)
            self._check()
            return len(self._queue) <= unfinished

    def report(self) -> None:
        self._check()
        with self._changed:
            sent = sum(self._sent.values()) + (self._queue[0].payload.position if self._queue else 0)
        self._report(sent, sum(self._sizes.values()))

    def finish(self) -> None:
        while not self.wait(0, 0.1):
            self.report()
        self.report()

    def close(self, error: Exception | None = None) -> None:
        with self._changed:
            self._failure = self._failure or error or Cancelled()
            self._stop.set()
            self._changed.notify_all()

    def _check(self) -> None:
        if self._failure:
            raise self._failure

    def _work(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._failure or self._queue)
                    self._check()
                upload = self._queue[0]
                self._send(upload)
                with self._changed:
                    self._sent[upload.place] = upload.payload.size
                    self._queue.popleft()
                    self._changed.notify_all()
        except Exception as error:
            self.close(error)

    def _send(self, upload: _Upload) -> None:
        branch, name = upload.place
        payload = upload.payload
        # An index may yet be rewritten, and the commit sends it.
        if ".safetensors.index." not in name and send(self._hub, branch, name, payload, self._stop):
            self.count_as_arrived(upload.place, payload.size, str(payload.sha256))
            upload.on_arrival()
        elif isinstance(payload, FileOnDisk):
            self.operations[upload.place] = CommitOperationAdd(name, payload.path)
        else:
            raise OutsideFailure(
                f"The Hub wants {name} inside the commit, and there is no room for it on disk.",
                "Point TMPDIR at a larger disk.",
            )
