"""A conversion whose outputs go to disk."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from hubconv.job.access import Access
from hubconv.job.bundles import Bundle, PlannedOutput, job_result, output_path, output_result
from hubconv.job.failures import add_remarks
from hubconv.job.request import Request
from hubconv.job.results import OnProgress, Result, reporter
from hubconv.job.shared_files import SharedFiles
from hubconv.job.source import Source
from hubconv.output.comparing import records_with_hashes, schedule_for
from hubconv.output.kept_work import (
    KeepingStore,
    KeptWork,
    Spread,
    discarding_if_hopeless,
    kept_on_failure,
    schedule_the_rest,
)
from hubconv.output.local_folder import LocalFolder
from hubconv.output.occupancy import Changes, outdated_notes, with_changes
from hubconv.output.opening import Earlier, check_intact, files_of
from hubconv.output.sameness import (
    has_the_same_bytes,
    lacks_evaluation,
    may_be_the_same,
    metadata_notes,
    will_be_the_same,
)
from hubconv.output.scratch import check_disk
from hubconv_core.engine.run import run
from hubconv_core.phrases import Phrase
from hubconv_core.receipt.recording import finished_record
from hubconv_core.receipt.records import OutputRecord


class LocalConversion:
    """One job's outputs on disk.

    With `skip_done`, one that is already there, byte for byte, is left alone.
    """

    def __init__(
        self, request: Request, source: Source, bundles: Sequence[Bundle], *, skip_done: bool
    ) -> None:
        self._request = request
        self._source = source
        self._skips_done = skip_done and not request.overwrite
        self.folders: dict[PlannedOutput, LocalFolder] = {}
        for bundle in bundles:
            path = output_path(request, source, bundle, bundles)
            folder = LocalFolder(path, is_file=bool(request.file_name), overwrite=request.overwrite)
            shared = SharedFiles()
            places = {file.path: file.path for file in bundle.files}
            self.folders |= {shared.joined_by(member, places): folder for member in bundle.members}
        self.records = {member: member.record for member in self.folders}
        self._statuses = dict.fromkeys(self.records, "planned")
        self._changes = dict.fromkeys(self.records, Changes())
        for member, old in self._earlier(will_be_the_same):
            self._keep(member, old)
        schedule = schedule_for(member for members in self._pending().values() for member in members)
        self._fetched_for_planning = source.bytes_fetched
        self._fetch_bytes = self._fetched_for_planning + schedule.fetch_size
        self._scratch_bytes = schedule.scratch_size

    def look(self) -> list[Earlier]:
        """Lists the earlier outputs. Unless one of them might do, it refuses what is in the way."""
        folders = dict.fromkeys(self.folders.values())
        earlier = [Earlier(old, str(each.folder)) for each in folders for old in each.earlier_outputs()]
        if not self._request.dry_run and not (self._skips_done and earlier):
            for folder, members in self._pending().items():
                folder.check_before_work([member.record for member in members], self._source)
        return earlier

    def dry_run(self) -> Result:
        for folder, members in self._pending().items():
            changes = folder.assess([member.record for member in members]).changes
            self._changes |= zip(members, changes, strict=True)
        return self._result()

    def run(
        self,
        access: Access,
        progress: OnProgress | None,
        spread: Spread | None = None,
        before_work: Callable[[], None] = lambda: None,
    ) -> Result:
        """Writes the outputs that are not there yet.

        `before_work` is called once every local check has passed.
        """
        with ExitStack() as stack:
            for folder in self._pending():
                stack.enter_context(folder.staging)
            self._compare_with_earlier(access, progress)
            for member, record in self.records.items():
                if self._statuses[member] == "up to date":
                    check_intact(files_of([record], self.folders[member].folder), [record], access, progress)
            pending = self._pending()
            for folder, members in pending.items():
                folder.check_before_work([member.record for member in members], self._source)
            works = {}
            for folder, members in pending.items():
                places = {file: file.path for member in members for file in member.output.files}
                works[folder] = KeptWork(folder.staging, places)
                stack.enter_context(kept_on_failure(works[folder], is_wanted=access.keeps_work))
                works[folder].take_up(reporter("checking", progress, access.cancel))
            self._fetch_bytes = self._fetched_for_planning
            if works:
                size = sum(file.size for work in works.values() for file in work.files)
                size += self._scratch_bytes - sum(work.bytes_on_disk for work in works.values())
                check_disk(next(iter(works)).folder, size, Phrase("choose another --output"))
            before_work()
            if works:
                self._convert(list(works.values()), spread, access, progress)
                self._move_into_place(works)
        return self._result()

    def _pending(self) -> dict[LocalFolder, list[PlannedOutput]]:
        pending: dict[LocalFolder, list[PlannedOutput]] = {}
        for member, folder in self.folders.items():
            if self._statuses[member] == "planned":
                pending.setdefault(folder, []).append(member)
        return pending

    def _earlier(
        self, matches: Callable[[OutputRecord, OutputRecord], bool]
    ) -> list[tuple[PlannedOutput, OutputRecord]]:
        """Pairs each pending output with an earlier one in its folder that `matches` it."""
        if not self._skips_done:
            return []
        return [
            (member, old)
            for folder, members in self._pending().items()
            for old in folder.earlier_outputs()
            for member in members
            if matches(old, member.comparable_to(old).record)
        ]

    def _keep(self, member: PlannedOutput, old: OutputRecord) -> None:
        siblings = [other for other in self.folders[member].earlier_outputs() if other != old]
        notes = [*metadata_notes(old, member.record), *outdated_notes(siblings, old)]
        if lacks_evaluation(old, member.record):
            notes.append("Its receipt and card lack these figures. --overwrite adds them.")
        self.records[member] = old
        self._statuses[member] = "up to date"
        self._changes[member] = Changes(notes=notes)

    def _compare_with_earlier(self, access: Access, progress: OnProgress | None) -> None:
        """Converts a local model again, into hashes alone, to find the outputs that are up to date."""
        candidates = dict(self._earlier(may_be_the_same))
        members = [member.comparable_to(old) for member, old in candidates.items()]
        report = reporter("comparing", progress, access.cancel)
        records = records_with_hashes(members, report, self._request.threads)
        for (member, old), record in zip(candidates.items(), records, strict=True):
            if has_the_same_bytes(old, record):
                self._keep(member, old)

    def _convert(
        self, works: Sequence[KeptWork], spread: Spread | None, access: Access, progress: OnProgress | None
    ) -> None:
        report = reporter("converting", progress, access.cancel)
        with discarding_if_hopeless(works):
            if spread:
                self._fetch_bytes += spread(works, {})
                # Only small files are left, which are not worth a second bar.
                report = reporter("converting", None, access.cancel)
            schedule = schedule_the_rest(works)
            self._fetch_bytes += schedule.fetch_size
            run(
                schedule,
                KeepingStore(works),
                watch=lambda done: report(done, schedule.size),
                threads=self._request.threads,
            )

    def _move_into_place(self, works: Mapping[LocalFolder, KeptWork]) -> None:
        finished: list[str] = []
        try:
            for folder, members in self._pending().items():
                work = works[folder]
                records = [finished_record(member.record, member.output, work.written) for member in members]
                staged = {file.path: work.path_of(file) for file in work.files}
                # Again, since files may have arrived during the conversion.
                occupancy = folder.check(records, self._source)
                folder.commit(records, staged, occupancy)
                work.discard()
                self.records |= zip(members, records, strict=True)
                self._changes |= zip(members, occupancy.changes, strict=True)
                self._statuses |= dict.fromkeys(members, "converted")
                finished.append(f"{folder.path} was written.")
        except BaseException as error:
            add_remarks(error, finished)
            raise

    def _result(self) -> Result:
        outputs = [
            with_changes(
                output_result(member, record, self.folders[member].folder, self._statuses[member]),
                self._changes[member],
            )
            for member, record in self.records.items()
        ]
        return job_result(self._source, outputs, self._fetch_bytes, self._scratch_bytes)
