"""Opens a checkpoint, or a folder or repo in Model-Optimizer's layout, as a torch module."""

from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import load_file
from torch import nn

from hubconv.calibration.files import checkpoints_in
from hubconv.calibration.simulation.checkpoint import load_backbone
from hubconv.calibration.simulation.rebuilding import rebuild
from hubconv.calibration.subjects import explaining, local_folder
from hubconv.job.access import Access
from hubconv.job.opening import open_alone
from hubconv.job.request import Selection
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.tables.loaders import SourceForm
from hubconv_core.transforms.dequantize import is_model_optimizers

Found = TypeVar("Found")


def load_module(
    location: str, component: str | None, dtype: torch.dtype | None, access: Access, *, compress: bool | None
) -> nn.Module:
    path = Path(location).expanduser()
    if path.is_file() and path.suffix == ".pt":
        return _from_checkpoint(path, dtype, compress=compress)
    if path.is_dir() and checkpoints_in(path) and not any(path.glob("*.json")):
        files = {file.stem: file for file in checkpoints_in(path) if component in (None, file.stem)}
        return _from_checkpoint(_only(files, location), dtype, compress=compress)
    return _from_exported_layout(location, component, dtype, access, compress=bool(compress))


def _from_checkpoint(path: Path, dtype: torch.dtype | None, *, compress: bool | None) -> nn.Module:
    backbone = load_backbone(path)
    if compress is None:
        compress = bool(backbone.record.settings.get("compress"))
    with explaining(f"loading {path.name}"):
        return backbone.model(dtype, compress=compress)


def _from_exported_layout(
    location: str, component: str | None, dtype: torch.dtype | None, access: Access, *, compress: bool
) -> nn.Module:
    source = open_alone(Selection.of(source=location, component=component), access, SourceForm.PIPELINE)
    quantized = {part.weights.folder: part for part in source.model.parts if is_model_optimizers(part.config)}
    part = _only(quantized, location)
    if not component and part.folder:
        source = source.choosing(None, part.weights.folder)
    folder = local_folder(source, access)
    # Our own reader has checked these headers, and would have said what is wrong with them.
    shards = {tensor.extent.blob.name for tensor in part.checkpoint.tensors.values()}
    with explaining(f"loading {source.name}"):
        tensors = {}
        for shard in sorted(shards):
            tensors.update(load_file(folder / shard))
        return rebuild(part.config, tensors, dtype, compress=compress)


def _only(found: dict[str, Found], location: str) -> Found:
    if len(found) > 1:
        raise HubconvError(
            f"{location} holds several quantized models.",
            f"Choose one with component=: {some_of(found, 10)}.",
        )
    if not found:
        raise HubconvError(
            f"{location} holds no such model from `hubconv calibrate` or `--for modelopt`.",
            "Load other outputs as their card says.",
        )
    return next(iter(found.values()))
