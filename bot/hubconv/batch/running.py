"""Runs jobs one after another, or hands them to Ray."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec

from hubconv.conversion import convert
from hubconv.request import Request
from hubconv.results import BatchResult, JobResult, OnProgress
from hubconv.sources import Access
from hubconv_core.errors import HubconvError, missing_extra

Announce = Callable[[str], None]


def run_batch(
    requests: Sequence[Request], ray_address: str | None, progress: OnProgress, announce: Announce
) -> BatchResult:
    if any(request.publishes for request in requests):
        from hubconv.publishing.rights import Account

        Account(Access().hub)
    if ray_address:
        if not find_spec("ray"):
            raise missing_extra("ray", "--ray")
        from hubconv.batch.on_ray import run_on_ray

        # Ray prints its own warnings on stdout, which is for the result alone.
        with redirect_stdout(sys.stderr):
            return BatchResult(jobs=run_on_ray(requests, ray_address, announce))
    results = []
    for number, request in enumerate(requests, 1):
        announce(f"Job {number} of {len(requests)}: {request.source} to {', '.join(request.to)}")
        results.append(run_job(request, None, progress))
    return BatchResult(jobs=results)


def run_job(request: Request, token: str | bool | None, progress: OnProgress | None = None) -> JobResult:
    try:
        result = convert(**dict(request), skip_done=True, token=token, progress=progress)
    except HubconvError as error:
        return failed(request, str(error))
    except Exception as error:
        return failed(
            request, f"hubconv hit a bug ({type(error).__name__}). Run this job alone, with --verbose."
        )
    return JobResult(source=request.source, to=list(request.to), outputs=result.outputs)


def failed(request: Request, message: str) -> JobResult:
    return JobResult(source=request.source, to=list(request.to), error=" ".join(message.split()))
