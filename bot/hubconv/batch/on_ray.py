"""Jobs as Ray tasks. A job is safe to repeat, so one whose worker dies is simply run again."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hubconv.batch import local_cluster
from hubconv.batch.one_job import Announce, Caller, failed, run_job
from hubconv.batch.overlaps import Footprint
from hubconv.job.request import Request
from hubconv.job.results import JobResult
from hubconv.job.sources import Access
from hubconv_core.errors import HubconvError

if TYPE_CHECKING:
    from ray import ObjectRef

RETRIES = 3
# The token must go to the same Hub as the caller's would.
_FORWARDED = ("HF_ENDPOINT", "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT")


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
    with _connected_to(address):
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
            announce(f"{len(results)} of {len(requests)} jobs have ended: {requests[index].source}")
        return [results[index] for index in range(len(requests))]


@contextmanager
def _connected_to(address: str) -> Iterator[None]:
    for_workers = {name: os.environ[name] for name in _FORWARDED if name in os.environ}
    options: dict[str, Any] = {}
    with ExitStack() as stack:
        if address.strip().lower() == "local":
            address = "local"
            options = local_cluster.INIT_OPTIONS
            # Jobs need the real home, for `~` and the Hub cache.
            for_workers[local_cluster.HOME_VARIABLE] = os.path.expanduser("~")
            stack.enter_context(local_cluster.loopback_only())
        import ray

        try:
            ray.init(
                address,
                runtime_env={"env_vars": for_workers},
                log_to_driver=False,
                logging_level=logging.ERROR,
                **options,
            )
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise HubconvError(
                f"Cannot reach a Ray cluster at {address} ({str(error)[:200]}).",
                "Check the address, or start one with `ray start --head`.",
            ) from error
        stack.callback(ray.shutdown)
        yield


def _result(task: "ObjectRef[JobResult]", request: Request) -> JobResult:
    import ray

    try:
        return ray.get(task)
    except ray.exceptions.RayError as error:
        return failed(
            request,
            f"Ray could not finish it ({type(error).__name__}). Check that every node has this version of "
            "hubconv, and enough memory.",
        )


def _run_in(folder: str, request: Request, caller: Caller) -> JobResult:
    if Path(folder).is_dir():
        os.chdir(folder)
    elif request.output or not request.publishes:
        return failed(
            request, f"The worker's node has no {folder}. Run from a shared disk, or set push and no output."
        )
    return run_job(request, caller, waits_for_lock=True)
