"""The calibration file: what running a model on prompts found out. See docs/calibration.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field

from hubconv_core.blob import Blob, MemoryBlob
from hubconv_core.dtypes import FULL_PRECISION, Floats
from hubconv_core.errors import InvalidFile
from hubconv_core.formats import json_file, safetensors
from hubconv_core.formats.versioned import parse_versioned
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Checkpoint, Reader, Tensor

METADATA_KEY = "hubconv_calibration"
PICTURE = "evidence.png"
Format = Literal["int8", "fp8", "fp4"]
Algorithm = Literal["max", "smoothquant", "svdquant"]
CollectMethod = Literal["default", "global_min", "min-max", "min-mean", "mean-max"]
BlockSize = Literal[16, 32, 64, 128]
SMOOTHING = "pre_quant_scale"
UP = "svdquant_lora_b"
DOWN = "svdquant_lora_a"
_SAMPLE_SIZE = 32
# Rounding the weights to another float type stays below it.
_SAME_WEIGHTS = 0.006
_MAX_REMOTE_SAMPLES = 24
# Past these, 8-bit or calibrated layers do more harm than 4-bit weights alone usually do.
_LARGE_DIVERGENCE = 0.25
_LOW_PSNR = 18
Peak = Annotated[float, Field(ge=0, lt=1e38)]


@dataclass(frozen=True, kw_only=True)
class FormatRules:
    """What sets one of the formats that can be calibrated apart."""

    # A tensor's largest magnitude is divided by this to give its scale.
    range: int
    # Whether each short block has a scale of its own, below one overall scale that fused layers share.
    has_blocks: bool = False
    # Whether `--collect-method` decides the input scale of a Conv2d.
    collects_by_step: bool = False
    # The options of `hubconv calibrate` that Model-Optimizer refuses with it.
    refuses: tuple[str, ...] = ()
    # The options to suggest when the plain algorithm does much damage.
    gentler: str = "--quant-algo smoothquant --alpha 0.8"


FORMAT_RULES: dict[Format, FormatRules] = {
    "int8": FormatRules(range=127, collects_by_step=True, refuses=("quantize-mha", "compress")),
    "fp8": FormatRules(range=448, refuses=("collect-method",)),
    "fp4": FormatRules(range=6 * 448, has_blocks=True, gentler="--quant-algo svdquant"),
}


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def _one_by_one(kind: type[BaseModel]) -> BeforeValidator:
    """Validates a map up to its first fault. pydantic would collect all, and a hostile file has millions."""

    def validate(given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {key: kind.model_validate(value) for key, value in given.items()}

    return BeforeValidator(validate)


class Layer(_Strict):
    shape: Annotated[tuple[int, ...], FailFast()]
    # The largest input magnitude to expect, after any smoothing.
    input_peak: Peak
    # Layers that loaders fuse have one group, and share their smoothing and overall fp4 scale.
    group: str
    # Its first weights, by which a calibration of another model is recognised.
    sample: Annotated[tuple[float, ...], FailFast()]


class Component(_Strict):
    """What was measured in one backbone. Layers go by their names in the checkpoint, without `.weight`."""

    layers: Annotated[dict[str, Layer], _one_by_one(Layer)]
    # Peaks of attention's own operands, under Model-Optimizer's tensor names.
    attention: dict[Annotated[str, Field(pattern=r"_quantizer\._amax$")], Peak] = {}


class Evidence(_Strict):
    """The quantized model against the original, on prompts that were not calibrated on."""

    measure: Literal["KL divergence", "PSNR"]
    value: float
    prompts: int

    @property
    def shows_large_damage(self) -> bool:
        if self.measure == "PSNR":
            return self.value < _LOW_PSNR
        return self.value > _LARGE_DIVERGENCE

    def __str__(self) -> str:
        figure = f"{self.value:.1f} dB" if self.measure == "PSNR" else f"{self.value:.3g}"
        return f"{self.measure} {figure} against the original, on {self.prompts} held-out prompts"


class CalibrationRecord(_Strict):
    version: Literal[1] = 1
    source: str
    format: Format
    algorithm: Algorithm
    block_size: BlockSize = 16
    components: Annotated[dict[str, Component], _one_by_one(Component)]
    # How it was made. Converting needs none of these.
    settings: dict[str, str | bool | int | float] = {}
    evidence: Evidence | None = None

    @property
    def warnings(self) -> list[str]:
        """Warns of large damage, which the weights' own error does not show, since it is the inputs'."""
        if not self.evidence or not self.evidence.shows_large_damage:
            return []
        others = FORMAT_RULES[self.format].gentler if self.algorithm == "max" else "other settings"
        return [
            f"The quantized model is much worse than the original: {self.evidence}. Calibrate again with "
            f"{others}, or convert without --calibration, which quantizes only the weights."
        ]


@dataclass(frozen=True, eq=False)
class Calibration:
    name: str
    record: CalibrationRecord
    tensors: Mapping[str, Tensor]

    def corrections(self, component: str, layer: str) -> dict[str, Tensor]:
        """Gives the layer's smoothing vector and low-rank factors, where it has them."""
        names = {kind: tensor_name(component, layer, kind) for kind in (SMOOTHING, UP, DOWN)}
        found = {kind: self.tensors[name] for kind, name in names.items() if name in self.tensors}
        shape = self.record.components[component].layers[layer].shape
        rank = found[DOWN].shape[:1] if DOWN in found else ()
        expected = {SMOOTHING: shape[1:], UP: (*shape[:1], *rank), DOWN: (*rank, *shape[1:])}
        has_lone_factor = (UP in found) != (DOWN in found)
        is_misshapen = any(len(shape) != 2 or each.shape != expected[kind] for kind, each in found.items())
        is_quantized = any(each.dtype not in FULL_PRECISION for each in found.values())
        if has_lone_factor or is_misshapen or is_quantized:
            raise InvalidFile(f"{self.name} has tensors that do not fit {layer}.", "Calibrate again.")
        return found


def tensor_name(component: str, layer: str, kind: str) -> str:
    return f"{component}/{layer}.{kind}"


def read_calibration(blob: Blob) -> Calibration:
    checkpoint = safetensors.read(blob)
    return Calibration(
        blob.name, parse_record(blob.name, checkpoint.metadata.get(METADATA_KEY)), checkpoint.tensors
    )


def parse_record(name: str, text: object) -> CalibrationRecord:
    if not isinstance(text, str):
        raise InvalidFile(f"{name} holds no calibration.", "Give a file that `hubconv calibrate` wrote.")
    content = json_file.read_object(
        MemoryBlob(name, memoryview(text.encode())), most_values=safetensors.MAX_HEADER_VALUES
    )
    return parse_versioned(CalibrationRecord, content, name, "calibration", "Calibrate again.")


def sample_of(weight: Tensor) -> Floats:
    return weight.values(Reader(), range(min(weight.count, _SAMPLE_SIZE)))


def difference_from(component: Component, checkpoint: Checkpoint) -> str | None:
    """Says why these are not the weights that were calibrated, or gives None if they are."""
    weights = {}
    for name, layer in component.layers.items():
        weight = checkpoint.tensors.get(f"{name}.weight")
        if (
            not weight
            or weight.shape != layer.shape
            or weight.dtype not in FULL_PRECISION
            or max(weight.shape, default=0) > MAX_ROW_ELEMENTS
        ):
            return f"the source has no full-precision {name} of shape {list(layer.shape)}"
        weights[name] = weight
    is_remote = any(weight.extent.blob.remote for weight in weights.values())
    # Each sample from the Hub costs a request.
    stride = math.ceil(len(weights) / _MAX_REMOTE_SAMPLES) if is_remote else 1
    for name in list(weights)[::stride]:
        if not _is_close(sample_of(weights[name]), component.layers[name].sample):
            return f"{name} has other weights"
    return None


def _is_close(found: Floats, sample: tuple[float, ...]) -> bool:
    expected = np.array(sample)
    if found.shape != expected.shape:
        return False
    return bool(np.linalg.norm(found - expected) <= _SAME_WEIGHTS * np.linalg.norm(expected))
