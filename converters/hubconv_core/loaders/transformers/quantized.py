"""How transformers and vLLM store each scheme, as compressed-tensors 0.21 reads it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from hubconv_core.encoder import Encoder
from hubconv_core.errors import HubconvError
from hubconv_core.loaders.stored import QUANTIZATION_CONFIG
from hubconv_core.loaders.transformers.ignored_layers import ignore_list, names_on_load
from hubconv_core.loaders.transformers.narrowing import narrowed, narrowing_notes, with_stated_dtype
from hubconv_core.loaders.transformers.stacked_experts import (
    check_experts_agree,
    check_joined_are_packed,
    has_quantized_stacks,
    stack_of,
)
from hubconv_core.models.family import NOT_UNDERSTOOD, Family
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.schemes.fp8 import RowScaledFp8
from hubconv_core.schemes.int8 import CompressedInt8
from hubconv_core.schemes.microscaled import Dialect
from hubconv_core.schemes.mxfp8 import MXFP8_DESCRIPTION, Mxfp8
from hubconv_core.schemes.nvfp4 import Nvfp4, describe_nvfp4
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import BF16, FP8, INT8, MXFP8, NVFP4
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import constant
from hubconv_core.writers.base import Candidate
from hubconv_core.writers.common import check_config_is_written
from hubconv_core.writers.linear import (
    LinearWriter,
    kept_as,
    remedies_for_unknown_layers,
    with_model_type,
    with_shapes,
)
from hubconv_core.writers.order import Order
from hubconv_core.writers.whole_model import with_dtype

QUANT_METHOD = "compressed-tensors"
# With this, transformers expands the weights as it loads them. Otherwise it waits for a call of the whole
# model, which an encoder-decoder's `generate` and sentence-transformers never make.
EXPANDS_ON_LOAD = "dequantize"
_DIALECT = Dialect(label="transformers", is_compressed_tensors=True)


class CompressedTensorsWriter(LinearWriter):
    splits_experts = True
    # The config's name for the layout, and how it describes the weights and any calibrated inputs.
    format: ClassVar[str]
    weights: ClassVar[Mapping[str, object]]
    input_changes: ClassVar[Mapping[str, object]] = {"strategy": "tensor"}
    # Whether stacked experts and layers with input scales become bf16, whatever the rest of the model is.
    needs_bf16: ClassVar[bool] = False
    # Whether the loader takes the weights for packed, as it does all but 8-bit floats.
    is_packed: ClassVar[bool] = False

    def __init__(self, order: Order) -> None:
        check_config_is_written(order)
        super().__init__(order)

    @classmethod
    def quantization_config(
        cls, part: Part, items: Sequence[Item], *, has_input_scales: bool
    ) -> dict[str, Any]:
        """Gives the settings that follow from the stored tensors, which `verify` derives again."""
        format = cls.format_for(part.family, has_input_scales=has_input_scales)
        weights = {**cls.weights, "symmetric": True, "dynamic": False}
        group = {
            "targets": ["Linear"],
            "format": format,
            "input_activations": {**weights, **cls.input_changes} if has_input_scales else None,
            "weights": weights,
        }
        return {
            "quant_method": QUANT_METHOD,
            "format": format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ignore_list(items, part.family),
        }

    @classmethod
    def format_for(cls, family: Family, *, has_input_scales: bool) -> str:
        return cls.format

    @property
    def description(self) -> str:
        return f"{super().description} (compressed-tensors)"

    def check_takes_input_scales(self) -> None:
        """Accepts a calibration, since compressed-tensors applies input scales."""

    def input_scale_tensor(self, scale: float) -> Tensor:
        return constant("input_scale", [scale])

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        if self.order.target.name in failing_targets(part):
            raise HubconvError(
                f"transformers does not load {with_model_type(part)} rightly in {self.order.target.name}.",
                Phrase("Use --to=fp8 or bf16."),
            )
        items = super().assign(part, candidates)
        if part.match.guessed and (unknown := kept_as(items, NOT_UNDERSTOOD)):
            raise HubconvError(
                f"hubconv does not know {with_model_type(part)}, so it cannot tell how transformers loads "
                f"{with_shapes(unknown)}, and a wrong guess would compute garbage.",
                *remedies_for_unknown_layers(part),
            )
        check_experts_agree(part, items)
        if self.is_packed:
            check_joined_are_packed(part, items, self.order.target.name)
        return _sharing_scales(narrowed(part, items), part.family)

    def config_for(self, part: Part, items: Sequence[Item]) -> Mapping[str, Any]:
        config = with_stated_dtype(part)
        settings = self.quantization_config(part, items, has_input_scales=self._has_input_scales)
        settings["ignore"] += names_on_load(items, part, settings["ignore"])
        # Only compressed-tensors' own layers apply input scales.
        if not self._has_input_scales:
            settings[EXPANDS_ON_LOAD] = True
        if self.needs_bf16 and (self._has_input_scales or has_quantized_stacks(part, items)):
            config = with_dtype(config, BF16)
        return {**config, QUANTIZATION_CONFIG: settings}

    def notes_for(self, part: Part, items: Sequence[Item]) -> list[str]:
        notes = [*super().notes_for(part, items), *narrowing_notes(items)]
        kept = {part.family.fused_group(item.tensor.name) for item in items if item.kept} - {None}
        if kept and any(part.family.fused_group(item.tensor.name) in kept for item in items if not item.kept):
            notes.append(
                "vLLM cannot load this: it fuses q, k and v, and gate and up, and only some are quantized."
            )
        return notes

    @property
    def _has_input_scales(self) -> bool:
        return self.order.recipe.calibration is not None


def failing_targets(part: Part) -> set[str]:
    """Lists the formats in which transformers is known not to load this model, or a model within it."""
    sections = part.placement.sections if part.placement else ()
    return {
        target for placed in sections if placed.is_expected for target in placed.blueprint.failing_targets
    }


def _sharing_scales(items: Sequence[Item], family: Family) -> list[Item]:
    """Gives the layers that vLLM joins into one matrix the same overall scale, since it can have only one."""
    labels = [family.fused_group(item.tensor.name) if item.encoder.needs_peak else None for item in items]
    groups: dict[str | None, list[Tensor]] = defaultdict(list)
    for label, item in zip(labels, items, strict=True):
        groups[label].append(item.tensor)
    return [
        replace(item, scale_group=tuple(groups[label])) if label else item
        for label, item in zip(labels, items, strict=True)
    ]


class _Fp8(CompressedTensorsWriter):
    weights_description = f"{FP8.torch_name}, with one scale per row"
    format = "float-quantized"
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}

    def encoder_for(self, part: Part, weight: Tensor) -> Encoder:
        return RowScaledFp8()


class _Int8(CompressedTensorsWriter):
    weights_description = "int8, with one scale per row"
    format = "pack-quantized"
    is_packed = True
    weights = {"num_bits": 8, "type": "int", "strategy": "channel"}

    @classmethod
    def format_for(cls, family: Family, *, has_input_scales: bool) -> str:
        return "int-quantized" if family.needs_unpacked_weights or has_input_scales else cls.format

    def encoder_for(self, part: Part, weight: Tensor) -> Encoder:
        format = self.format_for(part.family, has_input_scales=self._has_input_scales)
        return CompressedInt8(packs=format == self.format)


class _Nvfp4(CompressedTensorsWriter):
    format = "nvfp4-pack-quantized"
    weights = {
        "num_bits": 4,
        "type": "float",
        "strategy": "tensor_group",
        "group_size": NVFP4.block,
        "scale_dtype": "torch.float8_e4m3fn",
    }
    input_changes = {"dynamic": "local"}
    is_packed = True
    needs_bf16 = True

    @property
    def weights_description(self) -> str:
        return describe_nvfp4(searches=self._searches)

    def candidates(self, part: Part) -> Iterable[Candidate]:
        if part.family.needs_unpacked_weights and self._has_input_scales:
            raise HubconvError(
                f"transformers cannot load {part.family.title} with packed weights and input scales.",
                Phrase("Use --to=fp8 or int8, or leave --calibration out."),
            )
        return super().candidates(part)

    def encoder_for(self, part: Part, weight: Tensor) -> Encoder:
        # transformers ignores an expert's overall scale as it stacks them.
        return Nvfp4(dialect=_DIALECT, searches=self._searches, has_overall_scale=not stack_of(part, weight))

    def input_scale_tensor(self, scale: float) -> Tensor:
        return constant("input_global_scale", [1 / scale])

    def notes_for(self, part: Part, items: Sequence[Item]) -> list[str]:
        notes = super().notes_for(part, items)
        if has_quantized_stacks(part, items):
            notes.append(
                "Experts have an overall scale of 1, since transformers ignores any other. That costs some "
                "precision."
            )
        return notes

    @property
    def _searches(self) -> bool:
        return self.order.recipe.scale_search is not False


class _Mxfp8(CompressedTensorsWriter):
    weights_description = MXFP8_DESCRIPTION
    format = "mxfp8-quantized"
    weights = {
        "num_bits": 8,
        "type": "float",
        "strategy": "group",
        "group_size": MXFP8.block,
        "scale_dtype": "torch.uint8",
    }
    needs_bf16 = True

    def encoder_for(self, part: Part, weight: Tensor) -> Encoder:
        return Mxfp8(_DIALECT)

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        items = super().assign(part, candidates)
        if has_quantized_stacks(part, items):
            raise HubconvError(
                "transformers cannot load experts in MXFP8.",
                Phrase("Use --to=fp8, or --keep={}.", "*.experts"),
            )
        return items


QUANTIZED_WRITERS: dict[str, type[CompressedTensorsWriter]] = {
    FP8.name: _Fp8,
    INT8.name: _Int8,
    NVFP4.name: _Nvfp4,
    MXFP8.name: _Mxfp8,
}
