"""How ComfyUI stores each scheme, as comfy/ops.py and comfy/quant_ops.py of v0.31 read it."""

import json
from collections.abc import Sequence
from functools import cache

from hubconv_core.blob import MemoryBlob
from hubconv_core.encoder import Encoder, WithExtras
from hubconv_core.errors import HubconvError
from hubconv_core.globs import Globs
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.schemes.fp8 import TensorScaledFp8
from hubconv_core.schemes.int8 import ROTATION_GROUP, Int8
from hubconv_core.schemes.microscaled import Dialect
from hubconv_core.schemes.mxfp8 import MXFP8_DESCRIPTION, Mxfp8
from hubconv_core.schemes.nvfp4 import Nvfp4, describe_nvfp4
from hubconv_core.schemes.w4a8 import W4A8Encoder
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import FP8, FP8_E5M2, INT8, INT8_CONVROT, MXFP8, NVFP4, W4A8
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import constant
from hubconv_core.writers.base import KEPT_BY_USER, NewWriter
from hubconv_core.writers.linear import LinearWriter

_DIALECT = Dialect(label="comfyui", swizzles_scales=True, even_column_is_high=True)


class _MarkedWriter(LinearWriter):
    fate_of_misfits = "stay in full precision. fp8 and int8 fit every layer"

    def marked(self, encoder: Encoder, **settings: object) -> Encoder:
        """Adds the marker, which is what makes ComfyUI apply a layer's scales."""
        return _with_marker(encoder, json.dumps({"format": self.order.scheme.marker, **settings}))

    def check_takes_input_scales(self) -> None:
        """Accepts a calibration, since ComfyUI applies input scales."""

    def input_scale_tensor(self, scale: float) -> Tensor:
        return constant("input_scale", scale)

    def item_for(self, part: Part, tensor: Tensor) -> Item:
        item = super().item_for(part, tensor)
        is_packed = item.specs[0].shape != tensor.shape
        if is_packed and _is_measured(part, tensor):
            return Item(tensor, kept="ComfyUI detects the model by its width")
        return item

    def notes_for(self, part: Part, items: Sequence[Item]) -> list[str]:
        notes = super().notes_for(part, items)
        linear = [
            item for item in items if not part.reason_to_keep(item.tensor) and item.kept != KEPT_BY_USER
        ]
        misfits = sum(item.tensor.count for item in linear if self.misfits(item.tensor))
        total = sum(item.tensor.count for item in linear)
        if 2 * misfits <= total:
            return notes
        return [
            *notes,
            f"{misfits / total:.0%} of the Linear weights of {part.weights.label} have sizes that do not fit "
            f"{self.order.target.name}, and {self.fate_of_misfits}.",
        ]

    def misfits(self, weight: Tensor) -> bool:
        return any(side % self.order.scheme.block for side in weight.shape)


def _is_measured(part: Part, weight: Tensor) -> bool:
    return _globs(part.family.measured_by_comfyui).match(weight.name, part.match.prefix)


# These two are asked once for each tensor, and there are only a few different answers.
_globs = cache(Globs)


@cache
def _with_marker(encoder: Encoder, marker: str) -> Encoder:
    return WithExtras(encoder, (Tensor.of_file(MemoryBlob("comfy_quant", memoryview(marker.encode()))),))


class _Fp8(_MarkedWriter):
    @property
    def weights_description(self) -> str:
        return f"{self.order.scheme.torch_name}, with one scale per tensor"

    def encoder_for(self, part: Part, weight: Tensor) -> Encoder:
        encoder = TensorScaledFp8(self.order.scheme.dtype)
        if self.order.recipe.calibration:
            return self.marked(encoder)
        # With no calibrated input scale, an fp8 matmul would cast activations unscaled and could saturate.
        return self.marked(encoder, full_precision_matrix_mult=True)


class _Int8(_MarkedWriter):
    weights_description = "int8, with one scale per row"

    def check_takes_input_scales(self) -> None:
        raise HubconvError(
            Phrase("ComfyUI scales int8 inputs as it runs, so --calibration would do nothing."),
            "Leave it out.",
        )

    def encoder_for(self, part: Part, weight: Tensor) -> Encoder:
        return _with_marker(Int8(), json.dumps({"format": INT8.marker}))


class _RotatedInt8(_Int8):
    weights_description = (
        f"int8, with one scale per row, after a Hadamard rotation where the width divides by {ROTATION_GROUP}"
    )

    def encoder_for(self, part: Part, weight: Tensor) -> Encoder:
        if weight.shape[1] % ROTATION_GROUP:
            return super().encoder_for(part, weight)
        settings = {"format": INT8.marker, "convrot": True, "convrot_groupsize": ROTATION_GROUP}
        return _with_marker(Int8(rotates=True), json.dumps(settings))


class _W4A8(_RotatedInt8):
    """Falls back to int8, which runs on the same GPUs, for a layer that cannot be rotated or packed."""

    weights_description = (
        f"4 bits, with a scale for each {W4A8.block}, after a Hadamard rotation, or in int8 where they do "
        "not fit"
    )
    fate_of_misfits = "are stored in int8"

    def misfits(self, weight: Tensor) -> bool:
        return weight.shape[1] % ROTATION_GROUP != 0

    def encoder_for(self, part: Part, weight: Tensor) -> Encoder:
        if self.misfits(weight) or _is_measured(part, weight):
            return super().encoder_for(part, weight)
        return self.marked(W4A8Encoder(), group_size=W4A8.block, convrot_groupsize=ROTATION_GROUP)


class _Nvfp4(_MarkedWriter):
    @property
    def weights_description(self) -> str:
        return describe_nvfp4(searches=self._searches)

    def encoder_for(self, part: Part, weight: Tensor) -> Encoder:
        return self.marked(Nvfp4(dialect=_DIALECT, searches=self._searches))

    @property
    def _searches(self) -> bool:
        return self.order.recipe.scale_search is not False


class _Mxfp8(_MarkedWriter):
    weights_description = MXFP8_DESCRIPTION

    def encoder_for(self, part: Part, weight: Tensor) -> Encoder:
        return self.marked(Mxfp8(_DIALECT))


QUANTIZED_WRITERS: dict[str, NewWriter] = {
    FP8.name: _Fp8,
    FP8_E5M2.name: _Fp8,
    INT8.name: _Int8,
    INT8_CONVROT.name: _RotatedInt8,
    NVFP4.name: _Nvfp4,
    MXFP8.name: _Mxfp8,
    W4A8.name: _W4A8,
}
