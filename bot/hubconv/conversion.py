"""`hubconv.convert`: plan, check, stream, and put in place."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from hubconv.failures import explaining_os_errors
from hubconv.local_folder import LocalFolder, check_disk
from hubconv.planning import Bundle, Planned, output_path, plan_bundles, tensor_groups
from hubconv.request import Request
from hubconv.results import OnProgress, OutputResult, Progress, Result
from hubconv.sources import Access, open_source
from hubconv_core.engine.run import Schedule, run
from hubconv_core.engine.sink import Written
from hubconv_core.plan import PlannedFile
from hubconv_core.receipt import OutputRecord, finished_record


def convert(
    source: str | os.PathLike[str],
    to: str | Sequence[str],
    *,
    loader: str | None = None,
    output: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    file: str | None = None,
    component: str | None = None,
    family: str | os.PathLike[str] | None = None,
    keep: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    max_shard_size: str | int | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    token: str | bool | None = None,
    progress: OnProgress | None = None,
    cancel: threading.Event | None = None,
) -> Result:
    """Convert a model on the Hub or on disk. The options are those of `hubconv convert`.

    `loader` is `--for`. `token` is a Hub token, None for the logged-in user's, or False for none.
    `progress` is called in the calling thread. Setting `cancel` raises `Cancelled`; any other failure
    raises `HubconvError`. Either way nothing is left half-written.
    """
    options = {name: value for name, value in locals().items() if name in Request.model_fields}
    return carry_out(Request.of(**options), Access(token, cancel), progress)


@explaining_os_errors()
def carry_out(request: Request, access: Access, progress: OnProgress | None = None) -> Result:
    source = open_source(request, access)
    bundles = plan_bundles(request, source)
    folders = {
        bundle: LocalFolder(
            output_path(request, source, bundle, bundles),
            is_file=bool(request.file_name),
            overwrite=request.overwrite,
        )
        for bundle in bundles
    }
    schedule = Schedule([file for b in bundles for member in b.members for file in member.output.files])
    fetch_bytes = source.bytes_fetched + schedule.fetch.size
    records = {member: member.record for bundle in bundles for member in bundle.members}
    if not request.dry_run:
        with ExitStack() as stack:
            for folder in folders.values():
                stack.enter_context(folder.staging)
            occupancies = {bundle: folder.check(bundle.records, source) for bundle, folder in folders.items()}
            size = sum(file.size for file in schedule.files) + schedule.fetch.scratch_size
            check_disk(folders[bundles[0]].folder, size, "choose another --output")
            store = _LocalStore(folders)

            def report(done: int) -> None:
                if progress:
                    progress(Progress("converting", done, schedule.size))

            written = run(schedule, store, progress=report, cancel=access.cancel, threads=request.threads)
            records = {m: finished_record(m.record, m.output, written) for m in records}
            for bundle, folder in folders.items():
                staged = {f.path: store.paths[f] for m in bundle.members for f in m.output.files}
                folder.commit([records[m] for m in bundle.members], staged, occupancies[bundle])
    return Result(
        source=source.record,
        outputs=[_result(m, records[m], folders[b].folder, request) for b in bundles for m in b.members],
        left_out=dict(source.model.left_out),
        fetch_bytes=fetch_bytes,
        scratch_bytes=schedule.fetch.scratch_size,
    )


class _LocalStore:
    def __init__(self, folders: Mapping[Bundle, LocalFolder]) -> None:
        self.scratch = next(iter(folders.values())).staging.folder
        self.paths = {
            file: folder.staging.new_file()
            for bundle, folder in folders.items()
            for member in bundle.members
            for file in member.output.files
        }

    def place(self, file: PlannedFile) -> Path:
        return self.paths[file]

    def finished(self, written: Written) -> None:
        pass


def _result(planned: Planned, record: OutputRecord, path: Path, request: Request) -> OutputResult:
    converted, kept = tensor_groups(planned.output)
    return OutputResult(
        target=record.target,
        loader=record.loader,
        path=path,
        files=record.files,
        status="planned" if request.dry_run else "converted",
        description=record.description,
        family=record.hints["family"],
        source_bytes=record.source_bytes,
        weight_bytes=record.weight_bytes,
        converted=converted,
        kept=kept,
        error=record.error,
        notes=record.notes,
    )
