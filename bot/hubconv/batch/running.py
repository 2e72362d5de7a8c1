"""Runs jobs one after another, or hands them to Ray."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from importlib.util import find_spec

from hubconv.conversion import carry_out
from hubconv.failures import remarks_on
from hubconv.request import Request
from hubconv.results import BatchResult, JobResult, OnProgress
from hubconv.sources import Access
from hubconv_core.errors import HubconvError, missing_extra

Announce = Callable[[str], None]


@dataclass(frozen=True)
class Caller:
    """Who runs the batch. The Hub limits `whoami` tightly, so it is asked once for all jobs."""

    token: str | bool | None = field(default=None, repr=False)
    name: str | None = None
    # Why the Hub gave no name.
    failure: str | None = None


def run_batch(
    requests: Sequence[Request], ray_address: str | None, progress: OnProgress, announce: Announce
) -> BatchResult:
    if ray_address and not find_spec("ray"):
        raise missing_extra("ray", "--ray")
    caller = _find_caller(requests)
    if ray_address:
        from hubconv.batch.on_ray import run_on_ray

        # Ray prints its own warnings on stdout, which is for the result alone.
        with redirect_stdout(sys.stderr):
            return BatchResult(jobs=run_on_ray(requests, ray_address, caller, announce))
    results = []
    for number, request in enumerate(requests, 1):
        announce(f"Job {number} of {len(requests)}: {request.source} to {', '.join(request.to)}")
        results.append(run_job(request, caller, progress))
    return BatchResult(jobs=results)


def _find_caller(requests: Sequence[Request]) -> Caller:
    if not any(request.publishes for request in requests):
        return Caller()
    from hubconv.publishing.rights import Account

    account = Account(Access().hub)
    try:
        return Caller(name=account.name if any(map(_needs_name, requests)) else None)
    except HubconvError as error:
        return Caller(failure=str(error))


def _needs_name(request: Request) -> bool:
    return request.pr or (request.push and "/" not in (request.repo or ""))


def run_job(
    request: Request, caller: Caller, progress: OnProgress | None = None, *, waits_for_lock: bool = False
) -> JobResult:
    if caller.failure and _needs_name(request):
        return failed(request, caller.failure)
    access = Access(caller.token, account_name=caller.name, waits_for_lock=waits_for_lock)
    try:
        result = carry_out(request, access, progress, skip_done=True)
    except HubconvError as error:
        return failed(request, str(error))
    except Exception as error:
        message = f"hubconv hit a bug ({type(error).__name__}). Run this job alone, with --verbose."
        return failed(request, " ".join([message, *remarks_on(error)]))
    return JobResult(source=request.source, to=list(request.to), outputs=result.outputs)


def failed(request: Request, message: str) -> JobResult:
    return JobResult(source=request.source, to=list(request.to), error=" ".join(message.split()))
