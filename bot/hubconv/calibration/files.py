"""The files that a calibration reads and writes. None is written in part, or over another unasked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from hubconv.calibration.request import CalibrationRequest
from hubconv.calibration.simulation.checkpoint import load_backbone
from hubconv.calibration.simulation.numerics import Stored
from hubconv.job.bundles import default_name
from hubconv.job.source import Source
from hubconv.output.staging import Staging
from hubconv_core.blob import LocalBlob
from hubconv_core.errors import HubconvError, UsageError
from hubconv_core.formats.calibration_file import METADATA_KEY, CalibrationRecord, read_calibration
from hubconv_core.phrases import Phrase

ONNX_FILES = ("model.onnx", "model.onnx_data")
_READ_AND_WRITE = 0o666


@dataclass(frozen=True)
class Destinations:
    calibration: Path | None
    checkpoints: dict[str, Path]
    onnx_folders: dict[str, Path]

    @classmethod
    def of(cls, request: CalibrationRequest, source: Source, backbones: Sequence[str]) -> "Destinations":
        default = Path(f"{default_name(source.name, request.format)}-calibration.safetensors").absolute()
        saved = request.quantized_torch_ckpt_save_path
        onnx = request.onnx_dir
        is_single = len(backbones) == 1
        if saved and saved.suffix == ".pt" and not is_single:
            raise UsageError(
                "Several backbones do not fit in one checkpoint.",
                Phrase("Give a folder to --quantized-torch-ckpt-save-path."),
            )
        places = cls(
            request.output or (None if request.restore_from else default),
            {name: saved if saved.suffix == ".pt" else saved / f"{name}.pt" for name in backbones if saved},
            {name: onnx if is_single else onnx / name for name in backbones if onnx},
        )
        files = [*filter(None, [places.calibration]), *places.checkpoints.values()]
        files += [folder / name for folder in places.onnx_folders.values() for name in ONNX_FILES]
        _check_free(files, request, source)
        return places


def _check_free(files: Iterable[Path], request: CalibrationRequest, source: Source) -> None:
    """Refuses files that may not be written, before hours are spent on calibrating."""
    inputs = {
        blob.path.resolve()
        for part in source.model.parts
        for name in part.weights.paths
        if isinstance(blob := source.tree.files[name], LocalBlob)
    }
    folder = request.hf_ckpt_dir
    for file in files:
        if file.resolve() in inputs or (
            request.restore_from and file.resolve() == request.restore_from.resolve()
        ):
            raise HubconvError(f"Writing {file} would overwrite an input.", "Choose another place.")
        if folder and file.is_relative_to(folder):
            raise UsageError(
                Phrase("--hf-ckpt-dir needs a folder of its own, and {} would be in it.", file.name),
                "Choose another.",
            )
        if (
            file.is_dir()
            or (file.exists() and not request.overwrite)
            or any(parent.is_file() for parent in file.parents)
        ):
            raise HubconvError(
                f"{file} already exists, or a file is in its way.",
                Phrase("Choose another place, or pass --overwrite."),
            )
    if folder and source.folder and folder.resolve() == source.folder.resolve():
        raise HubconvError(
            f"Writing {folder} would overwrite the source.", Phrase("Choose another --hf-ckpt-dir.")
        )
    if folder and (folder.is_file() or (any(folder.glob("[!.]*")) and not request.overwrite)):
        raise HubconvError(
            f"{folder} already exists.", Phrase("Choose another --hf-ckpt-dir, or pass --overwrite.")
        )


def write_whole(path: Path, write: Callable[[Path], None], siblings: Sequence[str] = ()) -> None:
    """Writes a file and its siblings completely or not at all.

    `write` gets the file's path in a hidden folder, where it puts the siblings too.
    """
    with Staging(path, is_file=True) as staging:
        folder = staging.new_file()
        folder.mkdir()
        write(folder / path.name)
        files = {name: folder / name for name in (*siblings, path.name)}
        # safetensors and ONNX let only the owner read their files. The folder's mode follows the umask.
        usual_mode = folder.stat().st_mode & _READ_AND_WRITE
        for file in files.values():
            # Some mounted disks have no permissions, which is no reason to lose a calibration.
            with suppress(OSError):
                file.chmod(usual_mode)
        staging.commit(files, ())


def save_calibration(record: CalibrationRecord, tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    save_file(dict(tensors), path, {METADATA_KEY: record.model_dump_json()})


def checkpoints_in(path: Path) -> list[Path]:
    return sorted(path.glob("*.pt")) if path.is_dir() else [path]


def restore(path: Path) -> tuple[CalibrationRecord, Stored]:
    if path.suffix.lower() == ".safetensors":
        calibration = read_calibration(LocalBlob(path.name, path))
        return calibration.record, load_file(path)
    if not (backbones := [load_backbone(file) for file in checkpoints_in(path)]):
        raise HubconvError(f"{path} holds no .pt checkpoint.", Phrase("Check --restore-from."))
    if len({each.record.model_dump_json(exclude={"components"}) for each in backbones}) > 1:
        raise HubconvError(
            f"The checkpoints in {path} come from different calibrations.", "Give one of them."
        )
    components = {name: own for each in backbones for name, own in each.record.components.items()}
    tensors = {name: tensor.clone() for each in backbones for name, tensor in each.calibration.items()}
    return backbones[0].record.model_copy(update={"components": components}), tensors
