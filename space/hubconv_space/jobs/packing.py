"""Makes the files of a download into parcels, with names that tell them apart in a Downloads folder."""

import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path

from hubconv import OutputResult, Progress, Result
from hubconv.job.bundles import default_name
from hubconv.job.placeholders import safe_name
from hubconv.job.request import Request
from hubconv_core.models.all_in_one import DENOISER_NAMES
from hubconv_core.plan import IMATRIX_FORMAT
from hubconv_core.receipt.naming import lora_suffix
from hubconv_core.receipt.records import FileRecord
from hubconv_core.source.side_files import is_licence
from hubconv_core.source.weight_sets import STANDARD_STEMS
from hubconv_core.tables.targets import label_of
from hubconv_space.jobs.parcels import Parcel, zipped
from hubconv_space.jobs.timeline import Step

# Every other repo has a file that starts so.
_COMMON_STEMS = (*STANDARD_STEMS, *DENOISER_NAMES)


class Packer:
    def __init__(self, result: Result, root: Path, progress: Callable[[Progress], None]) -> None:
        self._result = result
        self._root = root
        self._progress = progress
        self._suffix = lora_suffix(result.source, (lora.source for lora in result.loras))

    def everything(self, request: Request) -> Parcel:
        labels = "-".join(dict.fromkeys(label_of(target.name) for target in request.targets))
        return self._zip(default_name(self._result.source.name, labels, self._suffix), self._root)

    def parcels_of(self, outputs: Sequence[OutputResult], folder: Path) -> tuple[list[Parcel], list[Parcel]]:
        """Gives the parcels of the model in a folder, and those of the files that it can do without."""
        if not stands_alone(outputs):
            labels = "-".join(dict.fromkeys(label_of(output.target, output.fit) for output in outputs))
            return [self._zip(default_name(self._model_name(), labels, self._suffix), folder)], []
        weights = dict.fromkeys(file.path for output in outputs for file in output.files if file.part)
        others = [path for path in _files_in(folder) if path not in weights]
        return (
            [Parcel.of_file(self.name_of(path), folder, path, self._root) for path in weights],
            [Parcel.of_file(path.replace("/", "-"), folder, path, self._root) for path in others],
        )

    def name_of(self, path: str) -> str:
        """Gives the name that a weights file is downloaded under."""
        name = path.replace("/", "-")
        model = safe_name(self._result.source.name)
        if name.lower().startswith(_COMMON_STEMS) and not name.startswith(model):
            return f"{model}-{name}"
        return name

    def _model_name(self) -> str:
        source = self._result.source
        file = posixpath.basename(source.file or "").partition(".safetensors")[0]
        chosen = [source.component, None if file in STANDARD_STEMS else file]
        return "-".join([source.name, *(name.replace("/", "-") for name in chosen if name)])

    def _zip(self, stem: str, folder: Path) -> Parcel:
        members = {path: folder / path for path in _files_in(folder)}
        total = sum(path.stat().st_size for path in members.values())
        done = 0

        def on_read(size: int) -> None:
            nonlocal done
            done += size
            self._progress(Progress(Step.PACKING, done, total))

        return zipped(f"{stem}.zip", members, self._root, on_read)


def stands_alone(outputs: Sequence[OutputResult]) -> bool:
    """Tells whether the weights files are all that a loader needs: no config, tokenizer or index."""
    return all(file.part or _is_optional(file) for output in outputs for file in output.files)


def _is_optional(file: FileRecord) -> bool:
    return is_licence(file.path) or file.format == IMATRIX_FORMAT


def _files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return sorted(path.relative_to(folder).as_posix() for path in paths)
