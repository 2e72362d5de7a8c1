"""Hands a job's weights files to Ray, and notes each in the journal as it comes back."""

import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hubconv.cluster.connection import RETRIES, connected_to, unfinished
from hubconv.cluster.worker import Order, convert_file
from hubconv.job.access import Access
from hubconv.job.planning import SuppliedImatrix
from hubconv.job.request import Request
from hubconv.job.results import OnProgress, reporter
from hubconv.notices import notices
from hubconv.output.journal import WholeFile
from hubconv.output.kept_work import KeptWork
from hubconv.uploading.uploader import Place
from hubconv_core.blob import MemoryBlob
from hubconv_core.engine.run import Schedule
from hubconv_core.engine.workers import SECONDS_BETWEEN_LOOKS
from hubconv_core.errors import HubconvError, OutsideFailure
from hubconv_core.plan import PlannedFile


class Spreader:
    def __init__(
        self, request: Request, access: Access, imatrix: SuppliedImatrix | None, progress: OnProgress | None
    ) -> None:
        self._request = request
        self._access = access
        self._imatrix = imatrix
        self._report = reporter("converting", progress, access.cancel)

    def __call__(self, works: Sequence[KeptWork], places: Mapping[PlannedFile, Place]) -> int:
        """Has workers finish the weights, and gives the bytes that they fetch. The caller does the rest.

        A file with a place is uploaded there, and any other is written where its work keeps it.
        """
        owners = {
            file: work
            for work in works
            for file in work.files
            if file.part and file.items and work.stamps[file] and file not in work.whole
        }
        if not owners:
            return 0
        for work in works:
            work.forget([file for file in work.begun if file in owners])
        with connected_to(str(self._request.ray)) as environment:
            self._collect(self._hand_out(owners, places, environment), owners)
        return sum(Schedule([file]).fetch_size for file in owners)

    def _hand_out(
        self,
        owners: Mapping[PlannedFile, KeptWork],
        places: Mapping[PlannedFile, Place],
        environment: dict[str, Any],
    ) -> dict[Any, PlannedFile]:
        """Starts a task for each file, the largest first, so that none of those is the last to start."""
        import ray

        cores = _cores_for_each(len(owners))
        order = self._order(self._request.threads or cores)
        imatrix = ray.put(self._portable_imatrix())
        as_task: Any = ray.remote(
            num_cpus=cores, max_retries=RETRIES, scheduling_strategy="SPREAD", runtime_env=environment
        )
        task = as_task(convert_file)
        running = {}
        for file in sorted(owners, key=lambda file: -file.size):
            to = places.get(file) or owners[file].path_of(file)
            running[task.remote(order, imatrix, file.path, owners[file].stamps[file], to)] = file
        return running

    def _collect(self, running: dict[Any, PlannedFile], owners: Mapping[PlannedFile, KeptWork]) -> None:
        import ray

        total = sum(map(_source_bytes, owners))
        done = 0
        try:
            while running:
                self._report(done, total)
                finished, _ = ray.wait(list(running), timeout=SECONDS_BETWEEN_LOOKS)
                for each in finished:
                    file = running.pop(each)
                    if whole := _result(each, file):
                        owners[file].note_whole(file, whole)
                    done += _source_bytes(file)
            self._report(done, total)
        finally:
            for each in running:
                ray.cancel(each, force=True)

    def _portable_imatrix(self) -> SuppliedImatrix | None:
        """Gives a measured matrix in memory, since its file is in this machine's cache alone."""
        if self._imatrix is None:
            return None
        blob = self._imatrix.blob
        return replace(self._imatrix, blob=MemoryBlob(blob.name, memoryview(blob.read(0, blob.size))))

    def _order(self, threads: int) -> Order:
        return Order(
            name=secrets.token_hex(),
            request=self._request,
            working_folder=os.getcwd(),
            pins=self._access.pins,
            threads=threads,
            token=self._access.hub.token or False,
        )


def _cores_for_each(file_count: int) -> int:
    """Gives each task one core, or more if there are few files, and never more than every node has."""
    import ray

    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    nodes = [cores for cores in nodes if cores]
    if not nodes:
        notices.warning("Waiting for the Ray cluster to get a node with a CPU.")
        return 1
    if file_count == 1 and len(nodes) > 1:
        notices.warning("There is only one weights file to convert, so only one node works. Shards spread.")
    return max(1, min(*nodes, sum(nodes) // file_count))


def _result(task: Any, file: PlannedFile) -> WholeFile | None:
    import ray

    try:
        result: WholeFile | HubconvError | None = ray.get(task)
    except ray.exceptions.RayError as error:
        raise OutsideFailure(f"{file.path} was not converted.", unfinished(error)) from error
    if isinstance(result, HubconvError):
        raise result
    return result


def _source_bytes(file: PlannedFile) -> int:
    return sum(item.tensor.size for item in file.items)
