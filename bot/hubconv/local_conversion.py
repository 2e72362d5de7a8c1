"""A conversion whose outputs go to disk."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from hubconv.local_folder import LocalFolder, check_disk
from hubconv.planning import Bundle, Planned, job_result, output_path, output_result
from hubconv.request import Request
from hubconv.results import OnProgress, Result, reporter
from hubconv.sources import Access, Source
from hubconv.staging import Staging
from hubconv_core.engine.run import Schedule, run
from hubconv_core.engine.sink import Written
from hubconv_core.plan import PlannedFile
from hubconv_core.receipt import finished_record


class LocalConversion:
    def __init__(
        self, request: Request, source: Source, bundles: Sequence[Bundle], *, skip_done: bool
    ) -> None:
        self._request, self._source = request, source
        self.records = {member: member.record for bundle in bundles for member in bundle.members}
        self.folders: dict[Planned, Path] = {}
        self._statuses = dict.fromkeys(self.records, "planned")
        self._pending: dict[Bundle, LocalFolder] = {}
        for bundle in bundles:
            path = output_path(request, source, bundle, bundles)
            folder = LocalFolder(path, is_file=bool(request.file_name), overwrite=request.overwrite)
            self.folders |= dict.fromkeys(bundle.members, folder.folder)
            if skip_done and (found := folder.up_to_date(bundle.records, source)):
                self.records |= zip(bundle.members, found, strict=True)
                self._statuses |= dict.fromkeys(bundle.members, "up to date")
            else:
                self._pending[bundle] = folder
        self._schedule = Schedule([file for bundle in self._pending for file in bundle.files])
        self._fetch_bytes = source.bytes_fetched + self._schedule.fetch_size

    def run(
        self, access: Access, progress: OnProgress | None, before_work: Callable[[], None] = lambda: None
    ) -> Result:
        """`before_work` is called once every local check has passed."""
        schedule, pending = self._schedule, self._pending
        with ExitStack() as stack:
            for folder in pending.values():
                stack.enter_context(folder.staging)
            occupancies = {
                bundle: folder.check(bundle.records, self._source) for bundle, folder in pending.items()
            }
            if pending:
                size = sum(file.size for file in schedule.files) + schedule.scratch_size
                check_disk(next(iter(pending.values())).folder, size, "choose another --output")
            before_work()
            if not pending:
                return self.result()
            store = StagingStore(
                {file: folder.staging for bundle, folder in pending.items() for file in bundle.files}
            )
            report = reporter("converting", progress, access.cancel)
            written = run(
                schedule, store, watch=lambda done: report(done, schedule.size), threads=self._request.threads
            )
            for bundle, folder in pending.items():
                records = [
                    finished_record(member.record, member.output, written) for member in bundle.members
                ]
                folder.commit(
                    records, {file.path: store.place(file) for file in bundle.files}, occupancies[bundle]
                )
                self.records |= zip(bundle.members, records, strict=True)
                self._statuses |= dict.fromkeys(bundle.members, "converted")
        return self.result()

    def result(self) -> Result:
        outputs = [
            output_result(member.output, record, self.folders[member], self._statuses[member])
            for member, record in self.records.items()
        ]
        return job_result(self._source, outputs, self._fetch_bytes, self._schedule.scratch_size)


class StagingStore:
    def __init__(self, stagings: Mapping[PlannedFile, Staging]) -> None:
        self.scratch = next(iter(stagings.values())).folder
        self._paths = {file: staging.new_file() for file, staging in stagings.items()}

    def place(self, file: PlannedFile) -> Path:
        return self._paths[file]

    def finished(self, written: Written) -> None:
        """Files move into place together, at the end."""

    def abort(self) -> None:
        """Nothing here waits."""
