"""Runs one job of a batch. A failure becomes the job's result, so that the rest go on."""

from collections.abc import Callable
from dataclasses import dataclass, field

from hubconv.api.convert import carry_out
from hubconv.job.access import Access
from hubconv.job.failures import remarks_on
from hubconv.job.request import Request
from hubconv.job.results import JobResult, OnProgress
from hubconv_core.errors import HubconvError
from hubconv_core.phrases import as_key

Announce = Callable[[str], None]


@dataclass(frozen=True)
class Caller:
    """Who runs the batch. The Hub limits `whoami` tightly, so it is asked once for all jobs."""

    token: str | bool | None = field(default=None, repr=False)
    name: str | None = None
    # Why the Hub gave no name.
    failure: str | None = None


def needs_account_name(request: Request) -> bool:
    return request.pr or (request.push and "/" not in (request.repo or ""))


def run_job(
    request: Request, caller: Caller, progress: OnProgress | None = None, *, waits_for_lock: bool = False
) -> JobResult:
    if caller.failure and needs_account_name(request):
        return failed(request, caller.failure)
    access = Access(
        caller.token, account_name=caller.name, waits_for_lock=waits_for_lock, patience=request.patience
    )
    try:
        result = carry_out(request, access, progress, skip_done=True)
    except HubconvError as error:
        return failed(request, error.worded(as_key))
    except Exception as error:
        message = f"hubconv hit a bug ({type(error).__name__}). Run this job alone, with --verbose."
        return failed(request, " ".join([message, *remarks_on(error)]))
    return JobResult(source=request.source, to=list(request.to), outputs=result.outputs)


def failed(request: Request, message: str) -> JobResult:
    return JobResult(source=request.source, to=list(request.to), error=" ".join(message.split()))
