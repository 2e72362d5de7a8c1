"""What this server takes on."""

import os
from dataclasses import dataclass
from typing import Self

from hubconv import HubconvError, Result, UsageError
from hubconv.job.request import Request
from hubconv_core.errors import some_of
from hubconv_core.phrases import Phrase
from hubconv_core.receipt.records import FileRecord
from hubconv_core.source.side_files import is_pickle
from hubconv_core.units import format_size, parse_duration, parse_size


class RunItYourself(HubconvError):
    """A job that this server refuses and the command line would do."""

    def __init__(self, reason: str, request: Request) -> None:
        super().__init__(reason, "This command does the same on your own machine:")
        self.command = request.as_command()


@dataclass(frozen=True)
class Limits:
    """The defaults fit a CPU Basic Space: two jobs and the stored downloads share its 50 GB."""

    source_bytes: int = 200 * 10**9
    disk_bytes: int = 15 * 10**9
    running_jobs: int = 2
    waiting_jobs: int = 8
    job_seconds: float = 6 * 3600
    download_seconds: float = 6 * 3600

    @classmethod
    def from_environment(cls) -> Self:
        settings = {
            "source_bytes": ("HUBCONV_MAX_SOURCE_SIZE", parse_size),
            "disk_bytes": ("HUBCONV_MAX_DISK", parse_size),
            "running_jobs": ("HUBCONV_RUNNING_JOBS", _count),
            "waiting_jobs": ("HUBCONV_WAITING_JOBS", _count),
            "download_seconds": ("HUBCONV_DOWNLOAD_TIME", parse_duration),
        }
        return cls(
            **{
                field: parse(os.environ[name])
                for field, (name, parse) in settings.items()
                if name in os.environ
            }
        )

    def check(self, request: Request, plan: Result) -> None:
        files = files_to_write(plan)
        if pickles := [file.path for file in files if is_pickle(file.path)]:
            reason = (
                f"The result would include pickles ({some_of(pickles)}), which this server does not handle."
            )
            raise RunItYourself(reason, request)
        restricted = restricted_sources(plan)
        if restricted and not request.publishes:
            raise HubconvError(
                f"{restricted[0]} is private or gated, and this server keeps no such weights for download.",
                Phrase("Choose --push, which will be private."),
            )
        if plan.fetch_bytes > self.source_bytes:
            size = format_size(plan.fetch_bytes)
            limit = format_size(self.source_bytes)
            raise RunItYourself(
                f"This model is too big: {size} to read, and the limit here is {limit}.", request
            )
        disk = plan.scratch_bytes
        if not request.publishes:
            disk += sum(file.bytes for file in files)
        if disk > self.disk_bytes:
            size = format_size(disk)
            limit = format_size(self.disk_bytes)
            way_out = "" if request.publishes else " A new repo needs less disk than a download."
            raise RunItYourself(
                f"This job is too big: {size} of disk, and the limit here is {limit}.{way_out}", request
            )


def files_to_write(plan: Result) -> list[FileRecord]:
    """Lists the files of the outputs that are not there yet. One that outputs share is listed once."""
    planned = [output for output in plan.outputs if output.status == "planned"]
    by_place = {(output.path, output.url, file.path): file for output in planned for file in output.files}
    return list(by_place.values())


def restricted_sources(plan: Result) -> list[str]:
    sources = [plan.source, *([plan.base] if plan.base else []), *(lora.source for lora in plan.loras)]
    return list(dict.fromkeys(source.name for source in sources if source.restricted))


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) <= 100:
        raise UsageError(f"{text!r} is not a number of jobs.", "Give one from 1 to 100.")
    return int(text)
