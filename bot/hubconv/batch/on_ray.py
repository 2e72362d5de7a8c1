"""Jobs as Ray tasks. A job is safe to repeat, so one whose worker dies is simply run again."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hubconv.batch.one_job import Announce, Caller, failed, run_job
from hubconv.batch.overlaps import Footprint
from hubconv.cluster.connection import RETRIES, connected_to, unfinished
from hubconv.job.access import Access
from hubconv.job.request import Request
from hubconv.job.results import JobResult
from hubconv_core.units import counted

if TYPE_CHECKING:
    from ray import ObjectRef


def run_on_ray(
    requests: Sequence[Request], address: str, caller: Caller, announce: Announce
) -> list[JobResult]:
    # An argument, since Ray's dashboard and logs show a task's environment.
    caller = replace(caller, token=Access().hub.token or False)
    jobs = [Footprint(request) for request in requests]
    waits_for = {
        index: {earlier for earlier in range(index) if job.must_wait_for(jobs[earlier])}
        for index, job in enumerate(jobs)
    }
    with connected_to(address):
        import ray

        task = ray.remote(num_cpus=1, max_retries=RETRIES, scheduling_strategy="SPREAD")(_run_in)
        results: dict[int, JobResult] = {}
        running: dict[ObjectRef[JobResult], int] = {}
        while len(results) < len(requests):
            for index in [index for index, earlier in waits_for.items() if earlier <= results.keys()]:
                del waits_for[index]
                running[task.remote(os.getcwd(), requests[index], caller)] = index
            (finished,), _ = ray.wait(list(running))
            index = running.pop(finished)
            results[index] = _result(finished, requests[index])
            announce(f"{len(results)} of {counted(len(requests), 'job')} ended: {requests[index].source}")
        return [results[index] for index in range(len(requests))]


def _result(task: "ObjectRef[JobResult]", request: Request) -> JobResult:
    import ray

    try:
        return ray.get(task)
    except ray.exceptions.RayError as error:
        return failed(request, unfinished(error))


def _run_in(folder: str, request: Request, caller: Caller) -> JobResult:
    if Path(folder).is_dir():
        os.chdir(folder)
    elif request.output or not request.publishes:
        return failed(
            request, f"The worker's node has no {folder}. Run from a shared disk, or set push and no output."
        )
    return run_job(request, caller, waits_for_lock=True)
