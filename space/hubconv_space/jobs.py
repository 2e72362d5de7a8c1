"""A bounded queue of jobs, one for each visitor, each run by a worker process."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hubconv
import hubconv_core
from hubconv import Cancelled, HubconvError, Progress, Result
from hubconv.job.bundles import default_name
from hubconv.job.failures import add_remarks
from hubconv.job.request import Request
from hubconv_core.receipt.naming import lora_suffix
from hubconv_core.tables.targets import label_of
from hubconv_space import worker
from hubconv_space.downloads import Downloads
from hubconv_space.limits import Limits
from hubconv_space.wording import error_from_json

# A job that nobody has asked about for this long has lost its visitor.
_ABANDONED_SECONDS = 120
_SECONDS_TO_CLEAN_UP = 10
_SECRET_WORDS = ("TOKEN", "SECRET", "OIDC")


@dataclass(eq=False)
class Job:
    visitor: str
    session: str | None
    request: Request
    token: str | bool = field(repr=False)
    cancel: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)
    watched_at: float = field(default_factory=time.monotonic)
    # The latest of each stage, and when it began.
    progress: dict[str, tuple[Progress, float]] = field(default_factory=dict)
    error: HubconvError | None = None
    result: Result | None = None
    cards: list[dict[str, str]] = field(default_factory=list)
    download: Path | None = None

    @property
    def is_unwanted(self) -> bool:
        return self.cancel.is_set() or time.monotonic() - self.watched_at > _ABANDONED_SECONDS


class JobQueue:
    def __init__(self, folder: Path, limits: Limits) -> None:
        self.limits = limits
        self.downloads = Downloads(folder / "downloads", limits)
        self._folder = folder
        self._jobs: list[Job] = []
        self._lock = threading.Lock()

    def submit(self, job: Job) -> None:
        with self._lock:
            if any(other.visitor == job.visitor for other in self._jobs):
                raise HubconvError("You have a job here already.", "Wait for it to end, or cancel it.")
            if len(self._jobs) >= self.limits.running_jobs + self.limits.waiting_jobs:
                raise HubconvError("The queue is full.", "Try again in a few minutes.")
            self._jobs.append(job)
        threading.Thread(target=self._see_through, args=(job,), daemon=True).start()

    def place_in_line(self, job: Job) -> int:
        """Gives the job's number in the queue, or 0 once it runs."""
        with self._lock:
            return max(0, self._jobs.index(job) + 1 - self.limits.running_jobs) if job in self._jobs else 0

    def cancel_session(self, session: str | None) -> None:
        with self._lock:
            for job in self._jobs:
                if session and job.session == session:
                    job.cancel.set()

    def _see_through(self, job: Job) -> None:
        try:
            while self.place_in_line(job) and not job.is_unwanted:
                job.cancel.wait(0.1)
            if job.is_unwanted:
                raise Cancelled
            with tempfile.TemporaryDirectory(prefix="job-", dir=self._folder) as folder:
                self._run(job, Path(folder))
        except HubconvError as error:
            job.error = error
        except OSError as error:
            job.error = HubconvError(
                f"The server could not run the job ({error.strerror}).", "Try again later."
            )
        finally:
            with self._lock:
                self._jobs.remove(job)
            job.ended.set()

    def _run(self, job: Job, folder: Path) -> None:
        command = [sys.executable, "-P", "-m", worker.__name__]
        pipe = subprocess.PIPE
        messages = []
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, cwd=folder, env=_environment(folder), text=True
        ) as process:
            assert process.stdin
            assert process.stdout
            # Through a pipe, since other processes can read a command line or an environment.
            order = {"request": job.request.as_long_options(), "token": job.token}
            print(json.dumps(order), file=process.stdin, flush=True)
            deadline = time.monotonic() + self.limits.job_seconds
            threading.Thread(target=_kill_when_due, args=(process, job, deadline), daemon=True).start()
            for line in process.stdout:
                with suppress(ValueError):  # A kill can cut the last line short.
                    messages = [_note_progress(job, json.loads(line))]
        last = messages[0] if messages else {}
        if "result" in last:
            job.result = Result.model_validate(last["result"])
            job.cards = last["cards"]
            if not job.request.publishes:
                labels = "-".join(dict.fromkeys(label_of(target.name) for target in job.request.targets))
                suffix = lora_suffix(job.result.source, (lora.source for lora in job.result.loras))
                name = default_name(job.result.source.name, labels, suffix)
                job.download = self.downloads.keep(folder / worker.ARCHIVE_NAME, f"{name}.zip")
            return
        error = HubconvError("The job stopped unexpectedly.", "Try again, or report it.")
        if "error" in last:
            error = error_from_json(last["error"])
        if job.is_unwanted:
            error = Cancelled()
        elif time.monotonic() > deadline:
            error = HubconvError(
                "The job passed this server's time limit.", "Run hubconv on your own machine."
            )
        add_remarks(error, last.get("remarks", ()))
        raise error


def _note_progress(job: Job, message: dict[str, Any]) -> dict[str, Any]:
    if "progress" in message:
        state = Progress(**message["progress"])
        began = job.progress[state.stage][1] if state.stage in job.progress else time.monotonic()
        job.progress = {**job.progress, state.stage: (state, began)}
    return message


def _kill_when_due(process: "subprocess.Popen[str]", job: Job, deadline: float) -> None:
    while process.poll() is None:
        if job.is_unwanted or time.monotonic() > deadline:
            # It gets the time to remove a repo that it made and left empty.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_CLEAN_UP)
            process.kill()
        time.sleep(0.05)


def _environment(folder: Path) -> dict[str, str]:
    """Gives a job none of the server's credentials or caches, and keeps all that it writes in its folder."""
    inherited = {
        name: value for name, value in os.environ.items() if not any(word in name for word in _SECRET_WORDS)
    }
    roots = (
        str(Path(str(module.__file__)).resolve().parents[1]) for module in (hubconv, hubconv_core, worker)
    )
    own = dict.fromkeys(("TMPDIR", "HF_HOME", "HF_HUB_CACHE", "HF_XET_CACHE"), str(folder))
    return {**inherited, **own, "PYTHONPATH": os.pathsep.join(dict.fromkeys(roots))}
