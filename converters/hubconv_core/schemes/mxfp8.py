"""MXFP8: E4M3 values, with a power of two for each block."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hubconv_core.encoder import Chunk, Encoded, Encoder
from hubconv_core.schemes.microscaled import Dialect, block_misfit, block_scale_spec
from hubconv_core.schemes.scaled import Codes, StoredLayer
from hubconv_core.schemes.scaling import measured
from hubconv_core.tables.schemes import MXFP8
from hubconv_core.tensor import Spec

MXFP8_DESCRIPTION = "MXFP8, with a scale for each 32"


def codes_of(layer: StoredLayer) -> Codes | None:
    """Recognises E4M3 under a grid of one-byte exponents."""
    has_exponents = layer.scales.dtype in ("U8", "F8_E8M0") and len(layer.scales.shape) == 2
    if layer.weight.dtype == MXFP8.dtype and has_exponents and not layer.overall_scale:
        return Codes(layer.weight, MXFP8)
    return None


@dataclass(frozen=True)
class Mxfp8(Encoder):
    dialect: Dialect

    def misfit(self, tensor: Spec) -> str | None:
        return block_misfit(tensor, MXFP8.block, self.dialect)

    def settings(self) -> Sequence[object]:
        return "mxfp8", self.dialect.label

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        scales = block_scale_spec(tensor, "U8", MXFP8.block, self.dialect)
        return Spec(tensor.name, MXFP8.dtype, tensor.shape), scales

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.microscaled import mxfp8

        values = chunk.rows().reshape(-1)
        codes = np.empty(values.size, np.uint8)
        scales = np.empty(values.size // MXFP8.block, np.uint8)
        return (codes, scales), measured(chunk, *mxfp8(values, codes, scales))
