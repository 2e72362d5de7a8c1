"""Gets each file of a push to the Hub, from however far an earlier run took it."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import BinaryIO

from huggingface_hub import CommitOperationAdd

from hubconv.notices import notices
from hubconv.output.journal import Whereabouts, WholeFile
from hubconv.output.kept_work import (
    KeepingStore,
    KeptWork,
    Report,
    Spread,
    discarding_if_hopeless,
    schedule_the_rest,
)
from hubconv.publishing.commit import UploadsMissing
from hubconv.publishing.passes import Passes, bytes_to_fetch
from hubconv.uploading.payloads import FileOnDisk, PipedFile
from hubconv.uploading.uploader import Place, Uploader
from hubconv_core.engine.run import run
from hubconv_core.engine.store import Piece, Written
from hubconv_core.plan import Output, PlannedFile


class Shipment:
    def __init__(
        self,
        work: KeptWork,
        places: Mapping[PlannedFile, Place],
        passes: Passes,
        uploader: Uploader,
        report: Report,
        threads: int | None,
    ) -> None:
        self.fetch_bytes = 0
        self._work = work
        self._places = places
        self._passes = passes
        self._uploader = uploader
        self._report = report
        self._threads = threads
        self._store = _UploadingStore(work, places, uploader, set(passes.piped))
        # Only the journal says that the Hub has these.
        self._earlier = [file for file in places if work.is_at(file, Whereabouts.HUB)]

    @property
    def written(self) -> dict[PlannedFile, Written]:
        return self._work.written

    def uploads_of(self, output: Output) -> dict[str, CommitOperationAdd]:
        return {file.path: self._uploader.operations[self._places[file]] for file in output.files}

    def send(self, spread: Spread | None) -> None:
        """Returns once each file is on the Hub, or ready to go inside the commit."""
        with discarding_if_hopeless([self._work]):
            try:
                if spread:
                    self.fetch_bytes += spread([self._work], self._places)
            finally:
                # Also after a failure, which must not remove a repo that holds the workers' uploads.
                self._count_what_has_arrived()
            self._queue_what_is_whole()
            schedule = schedule_the_rest([self._work], without=self._passes.outside_first_pass)

            def watch(done: int) -> None:
                # After Ray, only small files are left, which are not worth a second bar.
                if not spread:
                    self._report(done, schedule.size)
                self._uploader.report()

            run(schedule, self._store, watch=watch, threads=self._threads)
            unsent = [file for file in self._places if self._work.is_at(file, Whereabouts.NOWHERE)]
            for file in unsent:
                self._store.pipe(file, self._threads)
            self._uploader.finish()
        self.fetch_bytes += bytes_to_fetch(schedule, unsent)

    def forget_earlier_uploads(self, repo: str, missing: UploadsMissing) -> bool:
        """Gives up those that the Hub names, or else all in that repo. Returns False if there are none."""
        suspects = [file for file in self._earlier if self._places[file][0].repo == repo]
        if not suspects:
            return False
        lost = [file for file in suspects if missing.names(self._places[file][1])] or suspects
        notices.warning("The Hub has dropped %d of the earlier uploads. Uploading again.", len(lost))
        self._earlier = [file for file in self._earlier if file not in lost]
        self._work.forget(lost)
        return True

    def _count_what_has_arrived(self) -> None:
        for file, place in self._places.items():
            if self._work.is_at(file, Whereabouts.HUB):
                whole = self._work.whole[file]
                self._uploader.count_as_arrived(place, whole.size, whole.sha256)

    def _queue_what_is_whole(self) -> None:
        for file, place in self._places.items():
            if not self._work.is_at(file, Whereabouts.HUB):
                self._uploader.expect(place, file.size)
            if self._work.is_at(file, Whereabouts.DISK):
                self._store.upload(file)


class _UploadingStore(KeepingStore):
    """Uploads each file once it is whole. Of those in `piped`, it keeps only the hash."""

    def __init__(
        self,
        work: KeptWork,
        places: Mapping[PlannedFile, Place],
        uploader: Uploader,
        piped: Collection[PlannedFile],
    ) -> None:
        super().__init__([work])
        self._work = work
        self._places = places
        self._uploader = uploader
        self._piped = piped

    def open(self, file: PlannedFile) -> BinaryIO:
        if file in self._piped:
            return open(os.devnull, "wb")
        self._uploader.wait(unfinished=1)
        return super().open(file)

    def grew(self, file: PlannedFile, piece: Piece) -> None:
        if file not in self._piped:
            super().grew(file, piece)

    def finished(self, written: Written) -> None:
        if written.file in self._piped:
            self._work.note_whole(written.file, WholeFile.of(written, Whereabouts.NOWHERE))
            return
        super().finished(written)
        self.upload(written.file)

    def abort(self) -> None:
        self._uploader.close()

    def upload(self, file: PlannedFile) -> None:
        path = self._work.path_of(file)
        whole = self._work.whole[file]

        def on_arrival() -> None:
            self._work.note_whole(file, replace(whole, whereabouts=Whereabouts.HUB))
            path.unlink()

        self._uploader.add(self._places[file], FileOnDisk(path, whole.sha256), on_arrival)

    def pipe(self, file: PlannedFile, threads: int | None) -> None:
        hashed = self._work.whole.get(file)
        payload = PipedFile(file, hashed.sha256 if hashed else None, self.scratch, threads)

        def on_arrival() -> None:
            # LFS asks for no bytes that it has already.
            written = payload.written or self._work.whole[file].as_written(file)
            self._work.note_whole(file, WholeFile.of(written, Whereabouts.HUB))

        self._uploader.add(self._places[file], payload, on_arrival)
