"""A bounded queue of jobs, one for each visitor, and the jobs that have ended lately."""

import tempfile
import threading
import time
from pathlib import Path

from hubconv import Cancelled, HubconvError
from hubconv.job.request import Request
from hubconv_space.jobs.downloads import Downloads
from hubconv_space.jobs.job import Job, Order, start_of, unexpected_stop
from hubconv_space.jobs.supervising import supervise
from hubconv_space.jobs.timeline import Step
from hubconv_space.jobs.worker import OUTPUT_FOLDER
from hubconv_space.limits import Limits
from hubconv_space.recent import Recent
from hubconv_space.visitor import Visitor

_MOST_ENDED_JOBS = 200
_SECONDS_TO_REMEMBER = 24 * 3600


class JobQueue:
    def __init__(self, folder: Path, limits: Limits) -> None:
        self.limits = limits
        self.downloads = Downloads(folder / "downloads", limits)
        # A dry run needs a place for its output, and writes nothing there.
        self.unused_folder = folder / "planned"
        self._folder = folder
        self._started_at = time.time()
        self._open: list[Job] = []
        self._ended: Recent[str, Job] = Recent(
            _MOST_ENDED_JOBS, max(_SECONDS_TO_REMEMBER, limits.download_seconds)
        )
        self._lock = threading.Lock()

    def submit(
        self,
        visitor: Visitor,
        request: Request,
        *,
        confirmed: str | None,
        form: str = "",
        wants_one_zip: bool = False,
    ) -> Job:
        job = Job(request, visitor.owner, visitor.quota, form)
        order = Order(
            options=request.as_long_options(),
            sign_in=visitor.sign_in,
            limits=self.limits,
            confirmed=confirmed,
            wants_one_zip=wants_one_zip,
        )
        with self._lock:
            for other in self._open:
                # A double click is one job.
                if (
                    form
                    and (other.owner, other.request) == (job.owner, request)
                    and not other.cancel.is_set()
                ):
                    return other
            self._check_room_for(visitor)
            self._open.append(job)
        threading.Thread(target=self._see_through, args=(job, order), daemon=True).start()
        return job

    def jobs_of(self, visitor: Visitor) -> list[Job]:
        """Lists the visitor's jobs, the newest first."""
        return [job for job in reversed(self.jobs()) if visitor.owns(job.owner)]

    def find(self, job_id: str, visitor: Visitor) -> Job | None:
        return next((job for job in self.jobs_of(visitor) if job.id == job_id), None)

    def jobs(self) -> list[Job]:
        with self._lock:
            return [*self._ended.values(), *self._open]

    def began_before_restart(self, job_id: str) -> bool:
        start = start_of(job_id)
        return start is not None and start < self._started_at

    def place_in_line(self, job: Job) -> int:
        """Gives the job's number in the queue, or 0 once it runs."""
        with self._lock:
            return max(0, self._open.index(job) + 1 - self.limits.running_jobs) if job in self._open else 0

    def _check_room_for(self, visitor: Visitor) -> None:
        if any(visitor.owns(job.owner) for job in self._open):
            raise HubconvError("You have a job here already.", "Wait for it to end, or cancel it.")
        if any(job.quota == visitor.quota for job in self._open):
            raise HubconvError(
                "A guest at your network address has a job here already.", "Wait for it to end, or sign in."
            )
        if len(self._open) >= self.limits.running_jobs + self.limits.waiting_jobs:
            raise HubconvError("The queue is full.", "Try again in a few minutes.")

    def _see_through(self, job: Job, order: Order) -> None:
        try:
            self._wait_for_turn(job)
            job.timeline.step = Step.PLANNING
            with tempfile.TemporaryDirectory(prefix="job-", dir=self._folder) as folder:
                outcome = supervise(job, order, Path(folder))
                if not job.request.publishes:
                    self.downloads.keep(job.id, Path(folder, OUTPUT_FOLDER))
                job.outcome = outcome
        except HubconvError as error:
            # Its traceback would keep the order, and so the token, for as long as the job is remembered.
            job.error = error.with_traceback(None)
        except OSError as error:
            job.error = HubconvError(
                f"The server could not run the job ({error.strerror}).", "Try again later."
            )
        finally:
            if not job.outcome and not job.error:
                job.error = unexpected_stop()
            with self._lock:
                self._open.remove(job)
                self._ended.put(job.id, job)
            job.ended.set()

    def _wait_for_turn(self, job: Job) -> None:
        while self.place_in_line(job) and not job.cancel.is_set():
            job.cancel.wait(0.1)
        if job.cancel.is_set():
            raise Cancelled("Cancelled before it began.")
