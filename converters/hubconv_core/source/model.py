"""The model that a source holds: the parts to convert, and the files around them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from hubconv_core.blob import Blob
from hubconv_core.dtypes import FULL_PRECISION, NARROW_FLOATS, is_in_blocks
from hubconv_core.errors import HubconvError
from hubconv_core.models.blueprint import Blueprint, Role
from hubconv_core.models.comparison import Differences, compare
from hubconv_core.models.denoiser_fit import DenoiserFit
from hubconv_core.models.family import CONVOLUTION, NOT_UNDERSTOOD, ROUTER, Family
from hubconv_core.models.layer_choice import LayerChoice, Neighbours
from hubconv_core.models.placement import Placement
from hubconv_core.models.recognition import Match, is_transformers
from hubconv_core.models.settings import sub_config
from hubconv_core.source.mlx_signs import first_mlx_scales
from hubconv_core.source.weight_sets import WeightSet
from hubconv_core.tensor import Checkpoint, Tensor

_QUANTIZER_TENSORS = frozenset(
    ("comfy_quant", "scaled_fp8", "weight_scale", "weight_scale_inv", "weight_packed", "qweight", "SCB")
) | {"absmax", "gate_up_proj_scales"}
# The reason that the generic family gives for whatever is named like a router.
_GUESSED_ROUTER = "expert router"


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

    @property
    def is_adapter(self) -> bool:
        return self.weights.is_adapter

    @property
    def has_own_code(self) -> bool:
        """Tells whether the repo has a model class of its own, which transformers loads if it is trusted."""
        classes = self.config.get("auto_map")
        return isinstance(classes, dict) and any(name.startswith("AutoModel") for name in classes)

    @cached_property
    def sign_of_quantization(self) -> str | None:
        return sign_of_quantization(self.checkpoint, self.config)

    @cached_property
    def placement(self) -> Placement | None:
        """Finds each tensor's place in the blueprint of a transformers model, if there is one."""
        blueprint = self.match.blueprint
        if blueprint is None or blueprint.diffusers:
            return None
        named = Placement(blueprint, self.config, self.checkpoint.tensors)
        return _as_saved(named, self.checkpoint) or named

    @cached_property
    def differences(self) -> Differences:
        """Compares the tensors with those that the config implies."""
        return compare(self.placement, self.checkpoint.tensors) if self.placement else Differences()

    @cached_property
    def denoiser_fit(self) -> DenoiserFit | None:
        """Lays the tensors against the blueprint of their diffusers class, if there is one."""
        blueprint = self.match.blueprint
        if blueprint is None or not blueprint.diffusers:
            return None
        return DenoiserFit(blueprint, self.config, self.checkpoint.tensors)

    @property
    def has_guessed_layers(self) -> bool:
        """Tells whether generic rules choose the layers, since neither a family nor diffusers does."""
        return self.match.guessed and self._deciding_fit is None

    @cached_property
    def _deciding_fit(self) -> DenoiserFit | None:
        fit = self.denoiser_fit if self.match.guessed else None
        return fit if fit and fit.explains_most else None

    def reason_to_keep(self, tensor: Tensor) -> str | None:
        """Says why a quantizer must leave this tensor alone. The family decides first, then the blueprint."""
        if tensor not in self._reasons:
            self._reasons[tensor] = self._find_reason_to_keep(tensor)
        return self._reasons[tensor]

    def reason_to_keep_in_denoiser(self, tensor: Tensor, prefix: str) -> str | None:
        """Asks the family about a tensor under this prefix, and diffusers if the family cannot tell."""
        is_matrix = tensor.dtype in FULL_PRECISION and len(tensor.shape) >= 2 and tensor.count > 0
        if self._deciding_fit and is_matrix:
            return self._deciding_fit.reason_to_keep(tensor)
        reason = self.family.reason_to_keep(tensor, prefix)
        if reason == _GUESSED_ROUTER and (neighbour := self._neighbours.as_wide_as(tensor)):
            return self.family.reason_to_keep(neighbour, prefix)
        # A class may have more layers than the family that it resembles, and a glob may catch its router.
        # Under names that ComfyUI reads too, diffusers cannot vouch for any layer.
        if reason in (None, NOT_UNDERSTOOD) and self.denoiser_fit and not self.match.has_comfyui_names:
            own = self.denoiser_fit.reason_to_keep(tensor)
            if reason == NOT_UNDERSTOOD or own == ROUTER:
                return own
        return reason

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours(self.checkpoint.tensors)

    def _find_reason_to_keep(self, tensor: Tensor) -> str | None:
        reason = self.reason_to_keep_in_denoiser(tensor, self.match.prefix)
        if reason not in (NOT_UNDERSTOOD, CONVOLUTION) or self.placement is None:
            return reason
        place = self.placement.place_of(tensor.name)
        return self._layer_choice.reason_to_keep(tensor, place) if place else reason

    @cached_property
    def _reasons(self) -> dict[Tensor, str | None]:
        """Remembers the answers, since a plan asks twice and a large model has thousands of experts."""
        return {}

    def role_of(self, tensor: Tensor) -> Role | None:
        place = self.placement.place_of(tensor.name) if self.placement else None
        return place.slot.role if place else None

    @property
    def expert_names(self) -> tuple[str, ...]:
        """Names the matrices that fused experts are split into. It is empty if they cannot be split."""
        if self._experts_blueprint:
            return self._experts_blueprint.expert_names
        return self.family.expert_names if self.family.fused_experts else ()

    @property
    def has_transposed_experts(self) -> bool:
        return bool(self._experts_blueprint and self._experts_blueprint.has_transposed_experts)

    @cached_property
    def _experts_blueprint(self) -> Blueprint | None:
        """Finds the blueprint that has the experts, which may be that of a sub-model."""
        sections = self.placement.sections if self.placement else ()
        return next((each.blueprint for each in sections if each.names and each.blueprint.expert_names), None)

    @cached_property
    def _layer_choice(self) -> LayerChoice:
        assert self.placement is not None
        return LayerChoice(self.placement, self.checkpoint.tensors)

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
    # The `library_name` on the source's card.
    card_library: str = ""
    # The fields of that card which describe the model, such as its licence and its own base.
    card: Mapping[str, str | list[str]] = field(default_factory=dict)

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


def _as_saved(named: Placement, checkpoint: Checkpoint) -> Placement | None:
    """Finds the class that was saved, if it was the model below the one that the config names."""
    main = named.main
    is_bare = main.prefix == (f"{main.module}." if main.module else "")
    if not is_bare or not compare(named, checkpoint.tensors).missing:
        return None
    for name, kind in named.blueprint.classes.items():
        if kind.base_prefix:
            continue
        other = Placement(named.blueprint, named.config, checkpoint.tensors, name)
        has_spare_tensors = any(each.names for each in other.sections if not each.is_expected)
        if not has_spare_tensors and not compare(other, checkpoint.tensors).are_faults:
            return other
    return None


def quantization_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gives the `quantization_config`, which a multimodal model may state for its language model alone.

    MLX's own key comes first, since the other may be left from the model that it converted.
    """
    if "bits" in (for_mlx := sub_config(config, "quantization")):
        return for_mlx
    return sub_config(config, "quantization_config") or sub_config(config, "text_config.quantization_config")


def without_quantization_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in ("quantization_config", "quantization")}
    if text_config := sub_config(config, "text_config"):
        kept["text_config"] = without_quantization_settings(text_config)
    return kept


def sign_of_quantization(checkpoint: Checkpoint, config: Mapping[str, Any]) -> str | None:
    if quantization_settings(config) or config.get("quantization"):
        return "config.json has a quantization_config"
    for tensor in checkpoint.tensors.values():
        if tensor.dtype in NARROW_FLOATS or is_in_blocks(tensor.dtype):
            return f"{tensor.name} is {tensor.dtype}"
        if tensor.name.rpartition(".")[2] in _QUANTIZER_TENSORS:
            return f"it holds {tensor.name}"
    scales = first_mlx_scales(checkpoint)
    return f"it holds {scales}" if scales else None


def refuse_quantized(part: Part) -> None:
    """Refuses a part that is still quantized, because dequantizing did not know its form."""
    if sign := part.sign_of_quantization:
        method = quantization_settings(part.config).get("quant_method")
        named = f", by {str(method)[:50]}" if method else ""
        raise HubconvError(
            f"{part.weights.label} is already quantized ({sign}{named}), in a form that hubconv cannot read.",
            "Convert the full-precision original.",
        )
