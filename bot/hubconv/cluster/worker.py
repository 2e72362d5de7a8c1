"""What a Ray worker does with one file: it plans the job again, converts that file, and stores it."""

import os
import secrets
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hubconv.hub.patience import note_that_the_hub_answered
from hubconv.job.access import Access
from hubconv.job.failures import explaining_os_errors
from hubconv.job.opening import open_source
from hubconv.job.planning import SuppliedImatrix, plan_bundles
from hubconv.job.request import Request
from hubconv.output.journal import Whereabouts, WholeFile
from hubconv.output.scratch import room_in, scratch_folder
from hubconv.publishing.workplace import work_root
from hubconv.uploading.payloads import FileOnDisk, Payload, PipedFile
from hubconv.uploading.sending import needs_hash_first, send
from hubconv.uploading.uploader import Place
from hubconv_core.engine.cores import usable_cores
from hubconv_core.engine.run import Schedule, run
from hubconv_core.engine.store import PathStore, Written
from hubconv_core.errors import HubconvError, OutsideFailure
from hubconv_core.phrases import Phrase
from hubconv_core.plan import PlannedFile
from hubconv_core.receipt.fingerprint import stamp_of

_SAME_EVERYWHERE = "Every node needs this version of hubconv, the same extras, and any local input's path."


@dataclass(frozen=True, kw_only=True)
class Order:
    """All that a worker needs to arrive at the same plan. It is an argument, which Ray does not log."""

    name: str
    request: Request
    working_folder: str
    # The commit that each repo and revision stood for when the job began.
    pins: Mapping[tuple[str, str | None], str]
    threads: int
    token: str | bool = field(repr=False)


@dataclass(frozen=True)
class _Plan:
    access: Access
    files: list[PlannedFile]


# A worker takes one file after another, and planning reads the header of every shard.
_last_plan: dict[str, _Plan] = {}


def convert_file(
    order: Order, imatrix: SuppliedImatrix | None, path: str, stamp: str, to: Place | Path
) -> WholeFile | HubconvError | None:
    """Gives None if the Hub wants the file inside the commit. An error is returned, since Ray wraps it."""
    try:
        with explaining_os_errors(), scratch_folder(work_root()) as scratch:
            plan = _plan_of(order, imatrix)
            file = next((each for each in plan.files if each.path == path and stamp_of(each) == stamp), None)
            if file is None:
                raise OutsideFailure(f"A Ray worker would write other bytes for {path}.", _SAME_EVERYWHERE)
            if isinstance(to, Path):
                return _write_to_shared_disk(file, to, scratch, order.threads)
            return _upload(file, to, scratch, order, plan.access)
    except HubconvError as error:
        return error


def _plan_of(order: Order, imatrix: SuppliedImatrix | None) -> _Plan:
    if order.name not in _last_plan:
        if Path(order.working_folder).is_dir():
            os.chdir(order.working_folder)
        # The job has reached it, so a failure from here on is an outage.
        note_that_the_hub_answered()
        access = Access(order.token, patience=order.request.patience, pins=dict(order.pins))
        try:
            bundles = plan_bundles(order.request, open_source(order.request, access), access, None, imatrix)
        except HubconvError as error:
            raise OutsideFailure(Phrase("On a Ray worker: {}", error.cause), _SAME_EVERYWHERE) from None
        _last_plan.clear()
        _last_plan[order.name] = _Plan(access, [file for bundle in bundles for file in bundle.files])
    return _last_plan[order.name]


def _write_to_shared_disk(file: PlannedFile, path: Path, scratch: Path, threads: int) -> WholeFile:
    if not path.parent.is_dir():
        raise OutsideFailure(
            "A Ray worker does not see the output's folder.",
            Phrase("Put --output on a disk that all nodes share, or use --push without it."),
        )
    # A worker that was taken for lost may still be writing its own.
    draft = path.with_suffix(f".{secrets.token_hex(4)}.partial")
    written = _convert(file, draft, scratch, threads)
    draft.replace(path)
    return WholeFile.of(written, Whereabouts.DISK)


def _upload(file: PlannedFile, to: Place, scratch: Path, order: Order, access: Access) -> WholeFile | None:
    # Each of the node's cores may be converting a file like this one.
    room = min(room_in(scratch) // usable_cores(), order.request.max_scratch or file.size)
    written = None
    payload: Payload
    if not needs_hash_first():
        payload = PipedFile(file, None, scratch, order.threads)
    elif file.size <= room:
        written = _convert(file, scratch / "file.partial", scratch, order.threads)
        payload = FileOnDisk(scratch / "file.partial", written.sha256)
    else:
        written = _convert(file, Path(os.devnull), scratch, order.threads)
        payload = PipedFile(file, written.sha256, scratch, order.threads)
    if not send(access.hub, *to, payload, threading.Event()):
        return None
    if isinstance(payload, PipedFile):
        written = payload.written or written
    assert written
    return WholeFile.of(written, Whereabouts.HUB)


def _convert(file: PlannedFile, path: Path, scratch: Path, threads: int) -> Written:
    store = PathStore(scratch, {file: path})
    return run(Schedule([file]), store, watch=lambda _done: None, threads=threads)[file]
