"""FP8 with a scale for each block of 128 rows and 128 columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hubconv_core.encoder import Chunk, Encoded, Encoder, beside
from hubconv_core.formats.imatrix import Importance, importance_settings
from hubconv_core.schemes.fp8 import E4M3
from hubconv_core.schemes.scaling import measured, rounded_for_transformers, row_scale_spec, scales_for
from hubconv_core.schemes.weighted_scales import FP8_SEARCH
from hubconv_core.tables.schemes import FP8_BLOCK
from hubconv_core.tensor import Spec

BLOCK = FP8_BLOCK.block
# A chunk holds at least one whole row of blocks. At this width, that is 16 million elements.
MAX_WIDTH = 1 << 17


@dataclass(frozen=True)
class BlockScaledFp8(Encoder):
    """Stores E4M3 as compressed-tensors' FP8_BLOCK. The last row of blocks may be lower than the others."""

    importance: Importance | None = None
    rows_together = BLOCK

    def misfit(self, tensor: Spec) -> str | None:
        if tensor.shape[1] % BLOCK:
            return f"width not a multiple of {BLOCK}"
        if tensor.shape[1] > MAX_WIDTH:
            return "rows too long"
        return None

    def settings(self) -> Sequence[object]:
        return "fp8 by block", *importance_settings(self.importance)

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        rows, columns = tensor.shape
        blocks = (-(-rows // BLOCK), columns // BLOCK)
        scales = beside(tensor, "weight_scale", row_scale_spec(tensor).dtype, blocks)
        return Spec(tensor.name, FP8_BLOCK.dtype, tensor.shape), scales

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.fp8 import encode_blocks
        from hubconv_core.kernels.peak import block_peaks

        rows = chunk.rows()
        scales = scales_for(block_peaks(rows, BLOCK), E4M3.largest)
        if self.importance:
            scales = FP8_SEARCH.best(scales, chunk, self.importance, height=BLOCK)
        scales, stored = rounded_for_transformers(scales, chunk.tensor)
        codes = np.empty(rows.shape, np.uint8)
        sums = encode_blocks(rows, scales, codes, E4M3.mantissa_bits)
        return (codes.reshape(-1), stored.reshape(-1)), measured(chunk, *sums)
