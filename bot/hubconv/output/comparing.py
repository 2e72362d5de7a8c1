"""Converts into hashes alone, which is the only way to know whether a local model's output is up to date."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from hubconv.job.bundles import PlannedOutput
from hubconv.output.staging import scratch_folder
from hubconv_core.engine.run import Schedule, run
from hubconv_core.engine.sink import Written
from hubconv_core.plan import PlannedFile
from hubconv_core.receipt.recording import finished_record
from hubconv_core.receipt.records import OutputRecord


def schedule_for(members: Iterable[PlannedOutput]) -> Schedule:
    return Schedule(list(dict.fromkeys(file for member in members for file in member.output.files)))


def records_with_hashes(
    members: Sequence[PlannedOutput], report: Callable[[int, int], None], threads: int | None
) -> list[OutputRecord]:
    """Gives the records that converting these outputs would give, and writes nothing."""
    if not members:
        return []
    schedule = schedule_for(members)
    with scratch_folder() as scratch:
        written = run(
            schedule,
            _DiscardingStore(scratch),
            watch=lambda done: report(done, schedule.size),
            threads=threads,
        )
    return [finished_record(member.record, member.output, written) for member in members]


class _DiscardingStore:
    """A store for a run that is wanted only for its hashes."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch

    def place(self, file: PlannedFile) -> Path:
        return Path(os.devnull)

    def finished(self, written: Written) -> None:
        """Does nothing, since there is no file to keep."""

    def abort(self) -> None:
        """Does nothing, since no call here waits."""
