"""A quantized backbone as one `.pt` file of tensors and strings, which `weights_only` can open."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from hubconv.calibration.simulation.layers import quantizers_of
from hubconv.calibration.simulation.numerics import Stored
from hubconv.calibration.simulation.quantizing import quantize_model
from hubconv.calibration.simulation.rebuilding import rebuild
from hubconv_core.errors import InvalidFile
from hubconv_core.formats.calibration_file import METADATA_KEY, CalibrationRecord, parse_record


@dataclass(frozen=True)
class Backbone:
    """The record's version is the file's too."""

    record: CalibrationRecord
    calibration: Stored
    config: str
    # The original weights, or with `compress` the packed ones.
    state: Stored
    # Those that a state dict leaves out. Their type depends on how the model was loaded.
    buffers: Stored

    def save(self, path: Path) -> None:
        content = {
            METADATA_KEY: self.record.model_dump_json(),
            "calibration": self.calibration,
            "config": self.config,
            "model_state_dict": self.state,
            "buffers": self.buffers,
        }
        with path.open("wb") as file:
            torch.save(content, file)

    def model(self, dtype: torch.dtype | None, *, compress: bool) -> nn.Module:
        model = rebuild(json.loads(self.config), dict(self.state), dtype, compress=compress)
        if dtype is None:
            for name, buffer in self.buffers.items():
                owner, _, attribute = name.rpartition(".")
                model.get_submodule(owner).register_buffer(attribute, buffer, persistent=False)
        if not quantizers_of(model):
            (component,) = self.record.components
            quantize_model(model, component, self.record, self.calibration, compress=compress)
        return model


def unsaved_buffers(model: nn.Module) -> Stored:
    saved = model.state_dict()
    return {name: buffer.cpu() for name, buffer in model.named_buffers() if name not in saved}


def packed_state(model: nn.Module, attention: dict[str, float]) -> Stored:
    packed = {
        f"{name}.{kind}": t
        for name, quantizer in quantizers_of(model).items()
        for kind, t in quantizer.stored().items()
    }
    return {**model.state_dict(), **packed, **{name: torch.tensor(peak) for name, peak in attention.items()}}


def load_backbone(path: Path) -> Backbone:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        record = parse_record(path.name, content.get(METADATA_KEY))
        return Backbone(
            record, *(content[key] for key in ("calibration", "config", "model_state_dict", "buffers"))
        )
    except (pickle.UnpicklingError, RuntimeError, AttributeError, KeyError, EOFError) as error:
        raise InvalidFile(
            f"{path.name} is damaged, or is not a checkpoint from `hubconv calibrate`.",
            "Model-Optimizer's own cannot be loaded safely; calibrate again.",
        ) from error
