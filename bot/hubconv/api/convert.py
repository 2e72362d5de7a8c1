"""`hubconv.convert`: the one way in, for the command line, the Space, the Action and batches."""

import os
import threading
import time
from collections.abc import Sequence
from functools import partial

from hubconv.cluster.connection import check_ray_is_installed
from hubconv.job.access import Access
from hubconv.job.bundles import Bundle
from hubconv.job.failures import explaining_os_errors
from hubconv.job.opening import local_source, open_source
from hubconv.job.planning import SuppliedImatrix, plan_bundles
from hubconv.job.request import Request
from hubconv.job.results import OnProgress, Result
from hubconv.job.source import Source
from hubconv.output.kept_work import Spread
from hubconv.output.local_conversion import LocalConversion
from hubconv.output.opening import Earlier
from hubconv.output.staging import OutputBusy
from hubconv_core.engine.warming import WarmUp
from hubconv_core.errors import UsageError
from hubconv_core.phrases import Phrase

_SECONDS_BETWEEN_TRIES = 2


def convert(
    source: str | os.PathLike[str],
    to: str | Sequence[str],
    *,
    loader: str | None = None,
    output: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    file: str | None = None,
    component: str | None = None,
    family: str | os.PathLike[str] | None = None,
    onto: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    skip_unmatched: bool = False,
    fit: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    tensor_type: str | Sequence[str] = (),
    arch: str | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    calibration: str | os.PathLike[str] | None = None,
    scale_search: bool | None = None,
    group_size: int | None = None,
    weights_only: bool = False,
    max_shard_size: str | int | None = None,
    evaluate: bool = False,
    text: str | os.PathLike[str] | None = None,
    device: str | None = None,
    push: bool = False,
    pr: bool = False,
    repo: str | None = None,
    private: bool = False,
    public: bool = False,
    gated: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    patience: str | int | None = None,
    threads: int | None = None,
    max_scratch: str | int | None = None,
    ray: str | None = None,
    skip_done: bool = False,
    hub_only: bool = False,
    token: str | bool | None = None,
    progress: OnProgress | None = None,
    cancel: threading.Event | None = None,
) -> Result:
    """Converts a model on the Hub or on disk. The options are those of `hubconv convert`.

    `loader` is `--for`. With `skip_done`, an output that is already on disk, byte for byte, is no error.
    `hub_only` is for servers: no source may be a local path or come from the cache.

    `token` is a Hub token, None for the logged-in user's, or False for none. `progress` is called in the
    calling thread. Setting `cancel` raises `Cancelled`; any other failure raises `HubconvError`. Either way
    nothing looks finished that is not, and the same call goes on from the pieces that were.
    """
    request = Request.of_arguments(locals())
    access = Access(token, cancel, hub_only=hub_only, patience=request.patience)
    return carry_out(request, access, progress, skip_done=skip_done)


@explaining_os_errors()
def carry_out(
    request: Request, access: Access, progress: OnProgress | None = None, *, skip_done: bool = False
) -> Result:
    if request.ray:
        _check_ray(access)
    warms_up = _waits_before_converting(request)
    with WarmUp() as warm_up:
        if warms_up and any(target.scheme for target in request.targets):
            # The Hub client is imported first, or the two imports would only slow each other down.
            access.hub.prepare_session()
            warm_up.start_numba()
        source = open_source(request, access)
        request = request.for_model(source.record.name, source.suffix)
        bundles, imatrix = _plan(request, source, access, progress, skip_done=skip_done)
        if warms_up:
            warm_up.rehearse(file for bundle in bundles for file in bundle.files)
        spread = None
        if request.ray:
            from hubconv.cluster.spreading import Spreader

            spread = Spreader(request, access, imatrix, progress)
        while True:
            try:
                return _write(request, source, bundles, access, progress, spread, skip_done=skip_done)
            except OutputBusy:
                if not access.waits_for_lock:
                    raise
                time.sleep(_SECONDS_BETWEEN_TRIES)


def _waits_before_converting(request: Request) -> bool:
    """Tells whether this process will convert, and has round trips to the Hub to make first."""
    if request.dry_run or request.ray:
        return False
    return request.publishes or local_source(request.source) is None


def _plan(
    request: Request, source: Source, access: Access, progress: OnProgress | None, *, skip_done: bool
) -> tuple[list[Bundle], SuppliedImatrix | None]:
    """Gives the outputs, and any importance matrix that was measured for them."""
    if not request.measures and not request.evaluate:
        return plan_bundles(request, source, access, progress), None
    # Most jobs run no model, and need not pay for importing all that does.
    from hubconv.measuring.planning import MeasuringPlanner

    look = partial(_earlier_outputs, request, source, access, skip_done=skip_done)
    planner = MeasuringPlanner(request, source, access, progress, look)
    return planner.plan(), planner.imatrix


def _check_ray(access: Access) -> None:
    if access.hub_only:
        raise UsageError(Phrase("This server does not take --ray."), "Use hubconv on a machine of your own.")
    check_ray_is_installed()


def _earlier_outputs(
    request: Request, source: Source, access: Access, bundles: Sequence[Bundle], *, skip_done: bool
) -> list[Earlier]:
    """Lists the outputs that are where these would go. It refuses what it can without any weights."""
    earlier = []
    if request.output or not request.publishes:
        work = LocalConversion(request, source, bundles, skip_done=skip_done or request.publishes)
        earlier += work.look()
    if request.publishes:
        from hubconv.publishing.converting import look_at_repos

        earlier += look_at_repos(request, bundles, access)
    return earlier


def _write(
    request: Request,
    source: Source,
    bundles: Sequence[Bundle],
    access: Access,
    progress: OnProgress | None,
    spread: Spread | None,
    *,
    skip_done: bool,
) -> Result:
    if request.publishes:
        # A local conversion never pays for importing the Hub client.
        from hubconv.publishing.converting import convert_and_publish

        return convert_and_publish(request, source, bundles, access, progress, spread)
    work = LocalConversion(request, source, bundles, skip_done=skip_done)
    return work.dry_run() if request.dry_run else work.run(access, progress, spread)
