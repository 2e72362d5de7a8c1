"""Runs jobs one after another, or hands them to Ray."""

from collections.abc import Sequence

from hubconv.batch.one_job import Announce, Caller, needs_account_name, run_job
from hubconv.cluster.connection import check_ray_is_installed
from hubconv.job.access import Access
from hubconv.job.request import Request
from hubconv.job.results import BatchResult, OnProgress
from hubconv_core.errors import HubconvError
from hubconv_core.phrases import as_key


def run_batch(
    requests: Sequence[Request], ray_address: str | None, progress: OnProgress, announce: Announce
) -> BatchResult:
    if ray_address:
        check_ray_is_installed()
    caller = _find_caller(requests)
    if ray_address:
        from hubconv.batch.on_ray import run_on_ray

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
        return Caller(name=account.name if any(map(needs_account_name, requests)) else None)
    except HubconvError as error:
        return Caller(failure=error.worded(as_key))
