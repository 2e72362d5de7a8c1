"""Converts straight to the Hub: write a shard, upload it while the next is written, delete it."""

from collections.abc import Sequence

from hubconv.job.access import Access
from hubconv.job.bundles import PlannedOutput
from hubconv.job.request import Request
from hubconv.job.results import OnProgress, reporter
from hubconv.job.shared_files import SharedFiles
from hubconv.output.journal import Whereabouts
from hubconv.output.kept_work import KeptWork, Spread, kept_on_failure
from hubconv.output.scratch import check_disk, room_in
from hubconv.publishing.commit import UploadsMissing
from hubconv.publishing.delivery import delivering, prepare, publish_each
from hubconv.publishing.passes import Passes, bytes_to_fetch
from hubconv.publishing.publication import Publication
from hubconv.publishing.shipment import Shipment
from hubconv.publishing.workplace import locked_or_another, staging_for
from hubconv.uploading.uploader import Place
from hubconv_core.engine.run import Schedule
from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase
from hubconv_core.plan import PlannedFile
from hubconv_core.receipt.recording import finished_record
from hubconv_core.units import format_size


class Stream:
    """Converts and uploads the files that the publications still lack."""

    def __init__(
        self, request: Request, members: Sequence[PlannedOutput], publications: Sequence[Publication]
    ) -> None:
        self._request = request
        self._publications = publications
        self._members: dict[int, PlannedOutput] = {}
        self._places: dict[PlannedFile, Place] = {}
        shared = SharedFiles()
        for publication in publications:
            for index in publication.pending:
                places = {own: (publication.branch, path) for own, path in publication.paths(index).items()}
                self._members[index] = shared.joined_by(members[index], places)
                self._places |= {file: places[file.path] for file in self._members[index].output.files}
        self._staging = staging_for(publications)
        schedule = Schedule(list(self._places))
        self._spill_bytes = 0 if request.ray else schedule.scratch_size
        self._passes = self._choose_passes(self._staging.kept_bytes())
        if left_out := self._passes.outside_first_pass:
            schedule = Schedule([file for file in self._places if file not in left_out])
        self.fetch_bytes = bytes_to_fetch(schedule, self._passes.piped)

    @property
    def scratch_bytes(self) -> int:
        return self._passes.scratch_bytes

    def notes_on(self, index: int) -> list[str]:
        return self._passes.note_on(self._members[index].output.files) if index in self._members else []

    def publish(self, access: Access, progress: OnProgress | None, spread: Spread | None) -> None:
        with locked_or_another(self._staging) as staging:
            places = {file: f"{branch.repo}/{path}" for file, (branch, path) in self._places.items()}
            work = KeptWork(staging, places)
            is_kept = access.keeps_work and staging is self._staging
            with (
                kept_on_failure(work, is_wanted=is_kept),
                delivering(self._publications, progress, is_resumable=is_kept) as uploader,
            ):
                if not self._members:
                    return
                work.take_up(reporter("checking", progress, access.cancel))
                self._make_room(work)
                prepare(self._publications)
                self._forget_uploads_to_deleted_repos(work)
                report = reporter("converting", progress, access.cancel)
                shipment = Shipment(work, self._places, self._passes, uploader, report, self._request.threads)
                shipment.send(spread)
                publish_each(self._publications, lambda each: self._commit(each, shipment, spread))
                self.fetch_bytes = shipment.fetch_bytes

    def _choose_passes(self, kept_bytes: int) -> Passes:
        room = room_in(self._staging.folder) + kept_bytes
        outputs = [member.output.files for member in self._members.values()]
        if self._request.ray:
            # The weights pass through the workers' disks.
            outputs = [[file for file in files if not file.part] for files in outputs]
        return Passes.within(min(room, self._request.max_scratch or room), outputs, self._spill_bytes)

    def _make_room(self, work: KeptWork) -> None:
        self._passes = self._choose_passes(work.bytes_on_disk)
        work.forget([file for file in self._passes.piped if file in work.begun])
        limit = self._request.max_scratch
        if limit and self.scratch_bytes > limit:
            raise HubconvError(
                f"This job needs {format_size(self.scratch_bytes)} of scratch space at the least.",
                Phrase("Raise --max-scratch."),
            )
        needed = self.scratch_bytes - work.bytes_on_disk
        check_disk(work.staging.folder.parent, needed, "point TMPDIR at a larger disk")

    def _forget_uploads_to_deleted_repos(self, work: KeptWork) -> None:
        new_repos = {publication.repo for publication in self._publications if publication.created_repo}
        in_new_repos = [file for file, (branch, _) in self._places.items() if branch.repo in new_repos]
        work.forget([file for file in in_new_repos if work.is_at(file, Whereabouts.HUB)])

    def _commit(self, publication: Publication, shipment: Shipment, spread: Spread | None) -> None:
        while True:
            written = shipment.written
            members = {index: self._members[index] for index in publication.pending}
            publication.take_finished(
                {index: finished_record(each.record, each.output, written) for index, each in members.items()}
            )
            if not publication.pending:
                return
            try:
                publication.commit(
                    {index: shipment.uploads_of(each.output) for index, each in members.items()}
                )
            except UploadsMissing as missing:
                if not shipment.forget_earlier_uploads(publication.repo, missing):
                    raise
                shipment.send(spread)
            else:
                return
