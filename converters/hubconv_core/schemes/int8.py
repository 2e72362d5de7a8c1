"""INT8 with a scale for each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.encoder import Chunk, Deviation, Encoded, Encoder, beside
from hubconv_core.formats.imatrix import Importance, importance_settings
from hubconv_core.schemes.scaled import Codes, Packing, StoredLayer, nibbles
from hubconv_core.schemes.scaling import measured, rounded_for_transformers, row_scale_spec, scales_for
from hubconv_core.schemes.weighted_scales import INT8_SEARCH
from hubconv_core.tables.schemes import INT8
from hubconv_core.tensor import Spec

ROTATION_GROUP = 256
# compressed-tensors adds 128 to each code, and packs four into an int32.
_OFFSET = 128
_FOUR_IN_AN_INT32 = Packing(
    "plus 128", 4, lambda raw: (raw ^ np.uint8(_OFFSET)).view(np.int8).astype(np.float32)
)
# ComfyUI's 4-bit relative, as backends/eager/convrot_w4a4.py of comfy-kitchen 0.2.44 packs it.
W4A4_FORMAT = "convrot_w4a4"
_SIGNED_NIBBLES = Packing(
    "signed nibbles", 2, lambda raw: (nibbles(raw) ^ np.uint8(8)).astype(np.float32) - 8
)


def codes_of(layer: StoredLayer) -> Codes | None:
    """Recognises plain int8, and packed forms where the marker or the config says how many bits they have."""
    if not layer.has_float_scales or "weight_s_rel" in layer.beside:
        return None
    has_row_scales = layer.scales.shape == layer.weight.shape[:1]
    if layer.weight.dtype == INT8.dtype and layer.marked_format == W4A4_FORMAT and has_row_scales:
        return Codes(layer.weight, INT8, _SIGNED_NIBBLES, variant=W4A4_FORMAT, is_always_rotated=True)
    if layer.weight.dtype == INT8.dtype:
        return Codes(layer.weight, INT8)
    stated = {(str(group.get("num_bits")), str(group.get("type"))) for group in layer.stated_groups}
    if layer.weight.dtype == "I32" and stated == {("8", "int")}:
        return Codes(layer.weight, INT8, _FOUR_IN_AN_INT32)
    return None


@dataclass(frozen=True)
class Int8(Encoder):
    # ConvRot: a Hadamard rotation of each group of columns spreads their outliers first.
    rotates: bool = False
    scale_is_column: bool = True

    def settings(self) -> Sequence[object]:
        return "int8", self.rotates

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        shape = (tensor.shape[0], 1) if self.scale_is_column else tensor.shape[:1]
        return Spec(tensor.name, "I8", tensor.shape), beside(tensor, "weight_scale", "F32", shape)

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.int8 import rotated

        rows = rotated(chunk.rows()).view(np.uint32) if self.rotates else chunk.rows()
        scales = _row_scales(rows)
        codes, deviation = _encode(chunk, rows, scales, 0)
        return (codes, scales.view(np.uint8)), deviation


@dataclass(frozen=True)
class CompressedInt8(Encoder):
    """Stores int8 as compressed-tensors reads it. vLLM needs it packed unless there are input scales."""

    packs: bool
    importance: Importance | None = None

    def misfit(self, tensor: Spec) -> str | None:
        return "width not a multiple of 4" if self.packs and tensor.shape[1] % 4 else None

    def settings(self) -> Sequence[object]:
        return "compressed int8", self.packs, *importance_settings(self.importance)

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        if not self.packs:
            return Spec(tensor.name, "I8", tensor.shape), row_scale_spec(tensor)
        packed = beside(tensor, "weight_packed", "I32", (tensor.shape[0], tensor.shape[1] // 4))
        return packed, row_scale_spec(tensor), beside(tensor, "weight_shape", "I64", (2,))

    def encode(self, chunk: Chunk) -> Encoded:
        scales = _row_scales(chunk.rows())
        if self.importance:
            scales = INT8_SEARCH.best(scales, chunk, self.importance)
        scales, stored = rounded_for_transformers(scales, chunk.tensor)
        codes, deviation = _encode(chunk, chunk.rows(), scales, _OFFSET if self.packs else 0)
        if self.packs:
            return (codes, stored, chunk.once(np.array(chunk.tensor.shape, np.int64))), deviation
        return (codes, stored), deviation


def _row_scales(rows: NDArray[Any]) -> Floats:
    from hubconv_core.kernels.peak import row_peaks

    return scales_for(row_peaks(rows), 127)


def _encode(chunk: Chunk, rows: NDArray[Any], scales: Floats, offset: int) -> tuple[Bytes, Deviation]:
    from hubconv_core.kernels.int8 import encode

    codes = np.empty(rows.shape, np.uint8)
    return codes.reshape(-1), measured(chunk, *encode(rows, scales, codes, offset))
