"""Converts straight to the Hub: write a shard, upload it while the next is written, delete it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from hubconv.local_folder import check_disk
from hubconv.planning import Planned
from hubconv.publishing.folder import prepare
from hubconv.publishing.publication import Publication
from hubconv.publishing.uploader import Branch, Uploader
from hubconv.results import OnProgress, reporter
from hubconv.sources import Access
from hubconv.staging import scratch_folder
from hubconv_core.engine.run import Schedule, run
from hubconv_core.engine.sink import Written
from hubconv_core.plan import PlannedFile
from hubconv_core.receipt import finished_record

# The Hub takes files up to this size inside the commit, so they may stay on disk until then.
_MAX_INLINE_BYTES = 10_000_000


class Stream:
    """Only the files that the publications still lack."""

    def __init__(self, members: Sequence[Planned], publications: Sequence[Publication]) -> None:
        self._publications = publications
        self._members: dict[int, Planned] = {}
        self._places: dict[PlannedFile, tuple[Branch, str]] = {}
        for publication in publications:
            for index in publication.pending:
                paths, member = publication.paths(index), members[index]
                files = [file for file in member.output.files if file.path in paths]
                self._members[index] = replace(member, output=replace(member.output, files=files))
                self._places |= {file: (publication.branch, paths[file.path]) for file in files}
        self.schedule = Schedule(list(self._places))

    @property
    def scratch_bytes(self) -> int:
        """Each output has a file open, and one more is being uploaded."""
        largest = [max(file.size for file in member.output.files) for member in self._members.values()]
        small = sum(file.size for file in self._places if not file.part and file.size <= _MAX_INLINE_BYTES)
        at_once = min(sum(largest) + max(largest, default=0) + small, sum(file.size for file in self._places))
        return at_once + self.schedule.scratch_size

    def publish(self, access: Access, progress: OnProgress | None, threads: int | None) -> None:
        if not self._members:
            return
        with scratch_folder() as scratch, closing(Uploader(access.hub, progress)) as uploader:
            check_disk(
                scratch, self.scratch_bytes, "point TMPDIR at a larger disk, or lower --max-shard-size"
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
            branches = [publication.branch for publication in self._publications]
            for publication, branch in zip(self._publications, branches, strict=True):
                if publication.pending:
                    publication.commit(records, uploader.operations[branch])


class _UploadingStore:
    def __init__(
        self, scratch: Path, places: dict[PlannedFile, tuple[Branch, str]], uploader: Uploader
    ) -> None:
        self.scratch = scratch
        self._places, self._uploader = places, uploader
        self._paths = {file: scratch / f"{number}.partial" for number, file in enumerate(places)}

    def place(self, file: PlannedFile) -> Path:
        self._uploader.wait(unfinished=1)
        return self._paths[file]

    def finished(self, written: Written) -> None:
        self._uploader.add(
            *self._places[written.file], self._paths[written.file], written.sha256, delete=True
        )

    def abort(self) -> None:
        self._uploader.close()
