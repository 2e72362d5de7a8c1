"""Runs a job's worker, passes on its progress, and tells truthfully how it ended."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import hubconv
import hubconv_core
import hubconv_space
from hubconv import Cancelled, HubconvError, Progress
from hubconv.job.failures import add_remarks
from hubconv.notices import Event
from hubconv_space.jobs import worker
from hubconv_space.jobs.job import Job, Order, unexpected_stop
from hubconv_space.jobs.outcome import Outcome
from hubconv_space.wording import error_from_json

_SECRET_WORDS = ("TOKEN", "SECRET", "OIDC")

Message = dict[str, Any]


def supervise(job: Job, order: Order, folder: Path) -> Outcome:
    deadline = time.monotonic() + order.limits.job_seconds
    last = _run_worker(job, order, folder, deadline)
    if "outcome" in last:
        return Outcome.model_validate(last["outcome"])
    if "error" in last:
        raise _with_any_expiry(error_from_json(last["error"]), order)
    error = unexpected_stop()
    if job.cancel.is_set():
        error = Cancelled()
    elif time.monotonic() > deadline:
        error = HubconvError("The job passed this server's time limit.", "Run hubconv on your own machine.")
    add_remarks(error, _what_reached_the_hub(job, last.get("remarks")))
    raise error


def _run_worker(job: Job, order: Order, folder: Path, deadline: float) -> Message:
    """Gives the worker's last word, which is empty if it was killed first."""
    command = [sys.executable, "-P", "-m", worker.__name__]
    pipe = subprocess.PIPE
    last: Message = {}
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, cwd=folder, env=_environment(folder), text=True
    ) as process:
        assert process.stdin
        assert process.stdout
        # Through a pipe, since other processes can read a command line or an environment.
        print(json.dumps(order.model_dump(mode="json")), file=process.stdin, flush=True)
        threading.Thread(target=_kill_when_due, args=(process, job, deadline), daemon=True).start()
        for line in process.stdout:
            try:
                message = json.loads(line)
            except ValueError:
                # A kill can cut a line short.
                continue
            if "progress" in message:
                job.timeline.note_progress(Progress(**message["progress"]))
            elif "event" in message:
                job.timeline.note_event(Event(message["event"]), message["sentence"])
            elif "urls" in message:
                job.urls = message["urls"]
            else:
                last = last or message
    return last


def _with_any_expiry(error: HubconvError, order: Order) -> HubconvError:
    if order.sign_in and order.sign_in.ends_within(0):
        return HubconvError("Your sign-in expired during the job.", error.message)
    return error


def _what_reached_the_hub(job: Job, remarks: list[str] | None) -> list[str]:
    """Words what a stopped job left. `remarks` are the worker's own, or None if it had no time for any."""
    if not job.request.publishes:
        return []
    if job.urls is None:
        return ["Nothing reached the Hub."]
    if job.timeline.has_begun_to_commit:
        return remarks or [f"A commit had begun, and may have landed. Look at {', '.join(job.urls)}."]
    if remarks is None:
        return [f"Nothing was published, but an empty repo may be left. Look at {', '.join(job.urls)}."]
    return ["Nothing was published.", *remarks]


def _kill_when_due(process: "subprocess.Popen[str]", job: Job, deadline: float) -> None:
    while process.poll() is None:
        if job.cancel.is_set() or time.monotonic() > deadline:
            # It gets the time to remove a repo that it made and left empty.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(worker.SECONDS_TO_CLEAN_UP)
            process.kill()
        time.sleep(0.05)


def _environment(folder: Path) -> dict[str, str]:
    """Gives a job none of the server's credentials or caches, and keeps all that it writes in its folder."""
    inherited = {
        name: value for name, value in os.environ.items() if not any(word in name for word in _SECRET_WORDS)
    }
    packages = (hubconv, hubconv_core, hubconv_space)
    roots = (str(Path(str(package.__file__)).resolve().parents[1]) for package in packages)
    own = dict.fromkeys(("TMPDIR", "HF_HOME", "HF_HUB_CACHE", "HF_XET_CACHE"), str(folder))
    return {**inherited, **own, "PYTHONPATH": os.pathsep.join(dict.fromkeys(roots))}
