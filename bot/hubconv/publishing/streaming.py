"""Converts straight to the Hub: write a shard, upload it while the next is written, delete it."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import CommitOperationAdd

from hubconv.job.bundles import PlannedOutput
from hubconv.job.results import OnProgress, reporter
from hubconv.job.shared_files import SharedFiles
from hubconv.job.sources import Access
from hubconv.output.local_folder import check_disk
from hubconv.output.staging import scratch_folder
from hubconv.publishing.delivery import delivering, prepare, publish_each
from hubconv.publishing.publication import Publication
from hubconv.publishing.uploader import Branch, Uploader
from hubconv_core.engine.run import Schedule, run
from hubconv_core.engine.sink import Written
from hubconv_core.phrases import Phrase
from hubconv_core.plan import PlannedFile
from hubconv_core.receipt.recording import finished_record

# The Hub takes files up to this size inside the commit, so they may stay on disk until then.
_MAX_INLINE_BYTES = 10_000_000


class Stream:
    """Converts and uploads the files that the publications still lack."""

    def __init__(self, members: Sequence[PlannedOutput], publications: Sequence[Publication]) -> None:
        self._publications = publications
        self._members: dict[int, PlannedOutput] = {}
        self._places: dict[PlannedFile, tuple[Branch, str]] = {}
        shared = SharedFiles()
        for publication in publications:
            for index in publication.pending:
                places = {own: (publication.branch, path) for own, path in publication.paths(index).items()}
                self._members[index] = shared.joined_by(members[index], places)
                self._places |= {file: places[file.path] for file in self._members[index].output.files}
        self.schedule = Schedule(list(self._places))

    @property
    def scratch_bytes(self) -> int:
        """Gives the disk space needed: each output has a file open, and one more is being uploaded."""
        largest = [max(file.size for file in member.output.files) for member in self._members.values()]
        small = sum(file.size for file in self._places if not file.part and file.size <= _MAX_INLINE_BYTES)
        at_once = min(sum(largest) + max(largest, default=0) + small, sum(file.size for file in self._places))
        return at_once + self.schedule.scratch_size

    def publish(self, access: Access, progress: OnProgress | None, threads: int | None) -> None:
        with scratch_folder() as scratch, delivering(self._publications, progress) as uploader:
            if not self._members:
                return
            check_disk(
                scratch,
                self.scratch_bytes,
                Phrase("point TMPDIR at a larger disk, or lower --max-shard-size"),
            )
            prepare(self._publications)
            for file, (branch, name) in self._places.items():
                uploader.expect(branch, name, file.size)
            report = reporter("converting", progress, access.cancel)

            def watch(done: int) -> None:
                report(done, self.schedule.size)
                uploader.report()

            store = _UploadingStore(scratch, self._places, uploader)
            written = run(self.schedule, store, watch=watch, threads=threads)
            uploader.finish()
            records = {i: finished_record(m.record, m.output, written) for i, m in self._members.items()}
            uploads = {
                index: {file.path: store.uploads[file] for file in member.output.files}
                for index, member in self._members.items()
            }
            for publication in self._publications:
                publication.take_finished(records)
            publish_each(self._publications, lambda publication: publication.commit(uploads))


class _UploadingStore:
    def __init__(
        self, scratch: Path, places: dict[PlannedFile, tuple[Branch, str]], uploader: Uploader
    ) -> None:
        self.scratch = scratch
        self.uploads: dict[PlannedFile, CommitOperationAdd] = {}
        self._places = places
        self._uploader = uploader
        self._paths = {file: scratch / f"{number}.partial" for number, file in enumerate(places)}

    def place(self, file: PlannedFile) -> Path:
        self._uploader.wait(unfinished=1)
        return self._paths[file]

    def finished(self, written: Written) -> None:
        self.uploads[written.file] = self._uploader.add(
            *self._places[written.file], self._paths[written.file], written.sha256, delete=True
        )

    def abort(self) -> None:
        self._uploader.close()
