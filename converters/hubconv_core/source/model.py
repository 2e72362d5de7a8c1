"""The model that a source holds: the parts to convert, and the files around them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hubconv_core.blob import Blob
from hubconv_core.dtypes import BITS, NARROW_FLOATS
from hubconv_core.errors import HubconvError
from hubconv_core.models.recognition import Match, is_transformers
from hubconv_core.source.weight_sets import WeightSet
from hubconv_core.tensor import Checkpoint

_QUANTIZER_TENSORS = frozenset(
    ("comfy_quant", "scaled_fp8", "weight_scale", "weight_scale_inv", "weight_packed", "qweight", "SCB")
) | {"absmax", "gate_up_proj_scales"}


@dataclass(frozen=True, eq=False)
class Part:
    weights: WeightSet
    # Where the part goes in an output folder.
    folder: str
    match: Match
    # A denoiser or the model itself, as opposed to a VAE or text encoder beside it.
    primary: bool
    # At first those of `weights`. Transforms replace them.
    checkpoint: Checkpoint
    config: Mapping[str, Any]
    was_quantized: bool = False
    # Which of several files it is, where one set of weights gives several.
    role: str = ""

    @property
    def label(self) -> str:
        return f"{self.weights.label} ({self.role})" if self.role else self.weights.label

    @property
    def library(self) -> str | None:
        """The library whose `from_pretrained` reads this part."""
        config = self.config
        if is_transformers(config):
            return "transformers"
        original_names = self.match.is_denoiser and "diffusers" not in self.match.loaders
        return "diffusers" if "_class_name" in config and not original_names else None


@dataclass(frozen=True)
class Model:
    name: str
    parts: tuple[Part, ...]
    is_pipeline: bool
    # Output path to source file: configs, tokenizers, licences.
    side_files: Mapping[str, Blob]
    # Source path to the reason.
    left_out: Mapping[str, str]
    notes: tuple[str, ...]
    pipeline_class: str = ""
    # Tells a model with LoRAs from the plain one, in the names of files that a loader does not dictate.
    suffix: str = ""

    @property
    def primary_parts(self) -> list[Part]:
        return [part for part in self.parts if part.primary]


def sign_of_quantization(checkpoint: Checkpoint, config: Mapping[str, Any]) -> str | None:
    if config.get("quantization_config") or config.get("quantization"):
        return "config.json has a quantization_config"
    for tensor in checkpoint.tensors.values():
        if tensor.dtype in NARROW_FLOATS or tensor.dtype not in BITS:
            return f"{tensor.name} is {tensor.dtype}"
        if tensor.name.rpartition(".")[2] in _QUANTIZER_TENSORS:
            return f"it holds {tensor.name}"
    return None


def refuse_quantized(part: Part) -> None:
    """For a part that dequantizing has been through."""
    if sign := sign_of_quantization(part.checkpoint, part.config):
        raise HubconvError(
            f"{part.weights.label} is already quantized ({sign}), in a form that hubconv cannot read.",
            "Convert the full-precision original.",
        )
