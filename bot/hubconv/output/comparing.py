"""Converts into hashes alone, which is the only way to know whether a local model's output is up to date."""

from collections.abc import Callable, Iterable, Sequence

from hubconv.job.bundles import PlannedOutput
from hubconv.output.scratch import scratch_folder
from hubconv_core.engine.run import Schedule, run
from hubconv_core.engine.store import DiscardingStore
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
            DiscardingStore(scratch),
            watch=lambda done: report(done, schedule.size),
            threads=threads,
        )
    return [finished_record(member.record, member.output, written) for member in members]
