"""The model that a source holds: the parts to convert, and the files around them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hubconv_core.blob import Blob
from hubconv_core.dtypes import NARROW_FLOATS, is_in_blocks
from hubconv_core.errors import HubconvError
from hubconv_core.models.family import Family
from hubconv_core.models.recognition import Match, is_transformers
from hubconv_core.source.weight_sets import WeightSet
from hubconv_core.tensor import Checkpoint, Tensor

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

    @property
    def family(self) -> Family:
        return self.match.family

    @property
    def is_transformers(self) -> bool:
        """Tells whether transformers' `from_pretrained` reads it."""
        return is_transformers(self.config)

    @property
    def is_diffusers(self) -> bool:
        """Tells whether diffusers' `from_pretrained` reads it. Wan has such a config beside other names."""
        has_other_names = self.match.is_denoiser and not self.match.has_diffusers_names
        return "_class_name" in self.config and not has_other_names

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Part":
        return replace(self, checkpoint=Checkpoint(tensors, self.checkpoint.metadata))


@dataclass(frozen=True)
class Model:
    name: str
    parts: tuple[Part, ...]
    # Output path to source file: configs, tokenizers, licences.
    side_files: Mapping[str, Blob]
    # Source path to the reason.
    left_out: Mapping[str, str]
    notes: tuple[str, ...]
    # For a diffusers pipeline: the class that its model_index.json names.
    pipeline_class: str | None = None
    # Tells a model with LoRAs from the plain one, in the names of files that a loader does not dictate.
    suffix: str = ""
    # Parts of the source that the output will not hold. A companion may still draw on them.
    set_aside: tuple[Part, ...] = ()
    # Further files that a loader takes beside the model, such as llama.cpp's `mmproj`, by name.
    companions: Mapping[str, Part] = field(default_factory=dict)
    # One of the family's `gguf_components`, if only that file is wanted.
    chosen_gguf_component: str | None = None

    @property
    def is_pipeline(self) -> bool:
        return self.pipeline_class is not None

    @property
    def primary_parts(self) -> list[Part]:
        return [part for part in self.parts if part.primary]

    @property
    def short_name(self) -> str:
        """Gives its name without its owner's."""
        return self.name.rpartition("/")[2]

    def with_parts(self, parts: Iterable[Part], *notes: str) -> "Model":
        return replace(self, parts=tuple(parts), notes=(*self.notes, *notes))


def sign_of_quantization(checkpoint: Checkpoint, config: Mapping[str, Any]) -> str | None:
    if config.get("quantization_config") or config.get("quantization"):
        return "config.json has a quantization_config"
    for tensor in checkpoint.tensors.values():
        if tensor.dtype in NARROW_FLOATS or is_in_blocks(tensor.dtype):
            return f"{tensor.name} is {tensor.dtype}"
        if tensor.name.rpartition(".")[2] in _QUANTIZER_TENSORS:
            return f"it holds {tensor.name}"
    return None


def refuse_quantized(part: Part) -> None:
    """Refuses a part that is still quantized, because dequantizing did not know its form."""
    if sign := sign_of_quantization(part.checkpoint, part.config):
        raise HubconvError(
            f"{part.weights.label} is already quantized ({sign}), in a form that hubconv cannot read.",
            "Convert the full-precision original.",
        )
