"""`hubconv.imatrix`: measures a language model's importance matrix, a layer at a time."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from hubconv.job.access import Access
from hubconv.job.failures import explaining_os_errors
from hubconv.job.opening import open_source
from hubconv.job.request import ImatrixRequest
from hubconv.job.results import ImatrixResult, OnProgress
from hubconv.job.source import Source
from hubconv.measuring.imatrix_file import unreached_experts
from hubconv.measuring.importance import Measurer, notes_on_experts
from hubconv.measuring.texts import given_text, measuring_text
from hubconv.output.local_folder import source_files
from hubconv.output.staging import Staging
from hubconv_core.blob import LocalBlob
from hubconv_core.errors import HubconvError, UsageError
from hubconv_core.formats.imatrix import read_imatrix
from hubconv_core.phrases import Phrase


def imatrix(
    source: str | os.PathLike[str],
    *,
    text: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    device: str | None = None,
    revision: str | None = None,
    file: str | None = None,
    component: str | None = None,
    family: str | os.PathLike[str] | None = None,
    onto: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    skip_unmatched: bool = False,
    overwrite: bool = False,
    token: str | bool | None = None,
    progress: OnProgress | None = None,
    cancel: threading.Event | None = None,
) -> ImatrixResult:
    """Measures an importance matrix with sensitivities. The options are those of `hubconv imatrix`.

    `token`, `progress` and `cancel` are as for `convert`. After a failure, nothing is left half-written.
    """
    request = ImatrixRequest.of_arguments({**locals(), "loader": None})
    access = Access(token, cancel)
    with explaining_os_errors():
        chosen = given_text(request.text, access) if request.text else measuring_text()
        opened = open_source(request, access)
        measurer = Measurer(opened, chosen, access)
        path = _destination(request, measurer.file_name)
        with Staging(path, is_file=True) as staging:
            _check_is_free(path, request, opened)
            staged = staging.new_file()
            run = measurer.measure_into(staged, request.device, progress)
            # Again, since a file may have arrived in the meantime.
            _check_is_free(path, request, opened)
            staging.commit({path.name: staged}, ())
        measurer.keep_copy_of(path)
        written = LocalBlob(path.name, path)
        unreached = unreached_experts(written)
        return ImatrixResult(
            source=opened.record,
            path=path,
            tokens=run.chunks * run.chunk_tokens,
            chunks=run.chunks,
            device=run.device,
            entries=len(read_imatrix(written).entries),
            unreached_experts=unreached,
            notes=[*opened.notes, *notes_on_experts(unreached)],
        )


def _destination(request: ImatrixRequest, usual_name: str) -> Path:
    path = (request.output or Path(usual_name)).expanduser()
    if path.is_dir():
        path /= usual_name
    return path.parent.resolve() / path.name


def _check_is_free(path: Path, request: ImatrixRequest, source: Source) -> None:
    if not path.exists():
        return
    inputs = [Path(request.text).expanduser()] if request.text else []
    inputs += source_files(source)
    if any(each.exists() and path.samefile(each) for each in inputs):
        raise UsageError(f"Writing {path} would overwrite an input.", Phrase("Choose another --output."))
    if not request.overwrite:
        raise HubconvError(f"{path} already exists.", Phrase("Choose another --output, or pass --overwrite."))
