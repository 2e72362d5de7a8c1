"""How each scheme is stored and described, as compressed-tensors 0.21 reads it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

from hubconv_core.encoder import Encoder
from hubconv_core.formats.imatrix import Importance
from hubconv_core.schemes.fp8 import RowScaledFp8
from hubconv_core.schemes.fp8_block import BlockScaledFp8
from hubconv_core.schemes.int8 import CompressedInt8
from hubconv_core.schemes.microscaled import Dialect
from hubconv_core.schemes.mxfp8 import MXFP8_DESCRIPTION, Mxfp8
from hubconv_core.schemes.nvfp4 import Nvfp4, describe_nvfp4
from hubconv_core.schemes.w4a16 import W4A16Encoder, describe_w4a16
from hubconv_core.tables.schemes import FP8, FP8_BLOCK, INT8, MXFP8, NVFP4, W4A16, W8A8, Scheme
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import constant

QUANT_METHOD = "compressed-tensors"
_DIALECT = Dialect(label="transformers", is_compressed_tensors=True)
PACKED_INTEGERS = "pack-quantized"
PLAIN_INTEGERS = "int-quantized"


class Inputs(Enum):
    """What the config has a loader do with each quantized layer's inputs."""

    UNTOUCHED = auto()
    # It quantizes them with scales that it finds as it runs.
    DYNAMIC = auto()
    # It quantizes them with a stored scale for each layer.
    CALIBRATED = auto()


@dataclass(frozen=True, kw_only=True)
class Form(ABC):
    """A scheme, with the choices that hold for a whole model. It gives the config and the encoders."""

    scheme: ClassVar[Scheme]
    # Whether transformers takes the weights for packed, as it does all but 8-bit floats.
    is_packed: ClassVar[bool] = False
    # Whether transformers makes bf16 of stacked experts and layers with input scales, in any model.
    needs_bf16: ClassVar[bool] = False
    # Whether its blocks are so wide that most layers of a real model may fit none.
    has_wide_blocks: ClassVar[bool] = False
    # How the config's entry for calibrated inputs differs from that for the weights.
    calibrated_inputs: ClassVar[Mapping[str, object]] = {"strategy": "tensor"}
    # Which inputs share a scale that is found as the model runs.
    dynamic_inputs: ClassVar[Mapping[str, object]] = {"strategy": "token"}

    inputs: Inputs = Inputs.UNTOUCHED
    # For a scheme that has a choice of them.
    group_size: int | None = None
    searches: bool = True
    # Whether the model's code reads `weight` itself, so that codes must keep that name if they can.
    avoids_packing: bool = False
    # Whether the loader reads some of the model's integer codes only if they are packed.
    needs_packing: bool = False

    @classmethod
    def usual_inputs(cls, *, generates_text: bool, weights_only: bool) -> Inputs:
        """Says what becomes of the inputs if there is no calibration."""
        return Inputs.UNTOUCHED

    @property
    @abstractmethod
    def format(self) -> str:
        """Gives the config's name for the layout."""

    @property
    @abstractmethod
    def weights(self) -> Mapping[str, object]:
        """Gives the config's entry for the weights."""

    @property
    @abstractmethod
    def description(self) -> str:
        """Gives the words that follow "Linear weights in" on the card."""

    @abstractmethod
    def encoder(self, importance: Importance | None = None, *, has_overall_scale: bool = True) -> Encoder: ...

    def input_scale_tensor(self, scale: float) -> Tensor:
        return constant("input_scale", [scale])

    def quantization_config(self, ignore: Sequence[str]) -> dict[str, Any]:
        weights = {**self.weights, "symmetric": True, "dynamic": False}
        group = {
            "targets": ["Linear"],
            "format": self.format,
            "input_activations": self._input_activations(weights),
            "weights": weights,
        }
        return {
            "quant_method": QUANT_METHOD,
            "format": self.format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": list(ignore),
        }

    def _input_activations(self, weights: Mapping[str, object]) -> dict[str, object] | None:
        if self.inputs is Inputs.CALIBRATED:
            return {**weights, **self.calibrated_inputs}
        if self.inputs is Inputs.DYNAMIC:
            numbers = {key: weights[key] for key in ("num_bits", "type", "symmetric")}
            return {**numbers, **self.dynamic_inputs, "dynamic": True}
        return None


class Fp8Form(Form):
    scheme = FP8
    format = "float-quantized"
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    description = f"{FP8.torch_name}, with one scale per row"

    @classmethod
    def usual_inputs(cls, *, generates_text: bool, weights_only: bool) -> Inputs:
        return Inputs.DYNAMIC if generates_text and not weights_only else Inputs.UNTOUCHED

    def encoder(self, importance: Importance | None = None, *, has_overall_scale: bool = True) -> Encoder:
        return RowScaledFp8(importance=importance)


class Fp8BlockForm(Form):
    scheme = FP8_BLOCK
    has_wide_blocks = True
    dynamic_inputs = {"strategy": "group", "group_size": FP8_BLOCK.block}
    format = "float-quantized"
    weights = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [FP8_BLOCK.block] * 2}
    description = f"{FP8.torch_name}, with one scale per block of {FP8_BLOCK.block} x {FP8_BLOCK.block}"

    @classmethod
    def usual_inputs(cls, *, generates_text: bool, weights_only: bool) -> Inputs:
        return Inputs.UNTOUCHED if weights_only else Inputs.DYNAMIC

    def encoder(self, importance: Importance | None = None, *, has_overall_scale: bool = True) -> Encoder:
        return BlockScaledFp8(importance=importance)


class Int8Form(Form):
    scheme = INT8
    is_packed = True
    weights = {"num_bits": 8, "type": "int", "strategy": "channel"}
    description = "int8, with one scale per row"

    @property
    def format(self) -> str:
        if self.avoids_packing or self.inputs is not Inputs.UNTOUCHED:
            return PLAIN_INTEGERS
        return PACKED_INTEGERS

    def encoder(self, importance: Importance | None = None, *, has_overall_scale: bool = True) -> Encoder:
        return CompressedInt8(packs=self.format == PACKED_INTEGERS, importance=importance)


class W8A8Form(Int8Form):
    scheme = W8A8

    @classmethod
    def usual_inputs(cls, *, generates_text: bool, weights_only: bool) -> Inputs:
        return Inputs.DYNAMIC

    @property
    def format(self) -> str:
        return PACKED_INTEGERS if self.needs_packing else PLAIN_INTEGERS


class W4A16Form(Form):
    scheme = W4A16
    is_packed = True
    has_wide_blocks = True
    format = PACKED_INTEGERS

    @property
    def weights(self) -> Mapping[str, object]:
        return {"num_bits": 4, "type": "int", "strategy": "group", "group_size": self._group_size}

    @property
    def description(self) -> str:
        return describe_w4a16(group_size=self._group_size, searches=self.searches)

    def encoder(self, importance: Importance | None = None, *, has_overall_scale: bool = True) -> Encoder:
        return W4A16Encoder(group_size=self._group_size, searches=self.searches, importance=importance)

    @property
    def _group_size(self) -> int:
        return self.group_size or W4A16.group_sizes[0]


class Nvfp4Form(Form):
    scheme = NVFP4
    is_packed = True
    needs_bf16 = True
    calibrated_inputs = {"dynamic": "local"}
    format = "nvfp4-pack-quantized"
    weights = {
        "num_bits": 4,
        "type": "float",
        "strategy": "tensor_group",
        "group_size": NVFP4.block,
        "scale_dtype": "torch.float8_e4m3fn",
    }

    @property
    def description(self) -> str:
        return describe_nvfp4(searches=self.searches)

    def encoder(self, importance: Importance | None = None, *, has_overall_scale: bool = True) -> Encoder:
        return Nvfp4(
            dialect=_DIALECT,
            searches=self.searches,
            has_overall_scale=has_overall_scale,
            importance=importance,
        )

    def input_scale_tensor(self, scale: float) -> Tensor:
        return constant("input_global_scale", [1 / scale])


class Mxfp8Form(Form):
    scheme = MXFP8
    needs_bf16 = True
    format = "mxfp8-quantized"
    weights = {
        "num_bits": 8,
        "type": "float",
        "strategy": "group",
        "group_size": MXFP8.block,
        "scale_dtype": "torch.uint8",
    }
    description = MXFP8_DESCRIPTION

    def encoder(self, importance: Importance | None = None, *, has_overall_scale: bool = True) -> Encoder:
        return Mxfp8(_DIALECT)


# By the name of their target.
FORMS: dict[str, type[Form]] = {
    form.scheme.name: form
    for form in (Fp8Form, Fp8BlockForm, Int8Form, W8A8Form, W4A16Form, Nvfp4Form, Mxfp8Form)
}
