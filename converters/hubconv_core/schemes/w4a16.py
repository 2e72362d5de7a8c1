"""W4A16: 4-bit integers with a scale for each group of a row, as compressed-tensors packs them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import to_float32
from hubconv_core.encoder import Chunk, Encoded, Encoder, beside
from hubconv_core.formats.imatrix import Importance
from hubconv_core.schemes.scaling import measured, rounded_for_transformers, row_scale_spec, scales_for
from hubconv_core.tables.schemes import W4A16
from hubconv_core.tensor import Spec

_CODES_IN_A_WORD = 8


def describe_w4a16(*, group_size: int, searches: bool) -> str:
    choice = "searched by error" if searches else "set by their largest"
    return f"4-bit integers, with the scale of each {group_size} {choice}"


@dataclass(frozen=True, kw_only=True)
class W4A16Encoder(Encoder):
    group_size: int
    searches: bool
    importance: Importance | None = None

    def misfit(self, tensor: Spec) -> str | None:
        return f"width not a multiple of {self.group_size}" if tensor.shape[1] % self.group_size else None

    def settings(self) -> Sequence[object]:
        return "w4a16", self.group_size, self.searches, self.importance and self.importance.sums

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        rows, columns = tensor.shape
        return (
            beside(tensor, "weight_packed", W4A16.dtype, (rows, columns // _CODES_IN_A_WORD)),
            beside(tensor, "weight_scale", row_scale_spec(tensor).dtype, (rows, columns // self.group_size)),
            beside(tensor, "weight_shape", "I64", (2,)),
        )

    def encode(self, chunk: Chunk) -> Encoded:
        groups = to_float32(chunk.raw, chunk.tensor.read_dtype).reshape(-1, self.group_size)
        scales, stored = rounded_for_transformers(scales_for(np.abs(groups).max(1), 7.5), chunk.tensor)
        with np.errstate(all="ignore"):
            levels = np.clip(np.rint(groups / scales[:, None]), -8, 7)
            noise = np.square(levels * scales[:, None] - groups, dtype=np.float64).sum()
            deviation = measured(chunk, noise, np.square(groups, dtype=np.float64).sum())
        codes = (levels + 8).astype(np.uint8).ravel()
        packed = codes[::2] | codes[1::2] << 4
        return (packed, stored, chunk.once(np.array(chunk.tensor.shape, np.int64))), deviation
