"""NVFP4: 4-bit floats, with an E4M3 scale for each block and one overall scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import Floats
from hubconv_core.encoder import Chunk, Encoded, Encoder, beside
from hubconv_core.formats.imatrix import Importance, importance_settings
from hubconv_core.schemes.microscaled import Dialect, block_misfit, block_scale_spec
from hubconv_core.schemes.scaled import Codes, Packing, StoredLayer
from hubconv_core.schemes.scaling import importance_within_groups, measured, scales_for
from hubconv_core.tables.schemes import NVFP4
from hubconv_core.tensor import Spec

# The largest code times the largest block scale. The search needs room for scales above the usual one.
_RANGE = 6 * 448
_SEARCHED_RANGE = 6 * 256
LEVELS = np.array([sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
# The two values of each byte, the low nibble's first.
_PAIRS = np.stack([np.tile(LEVELS, 16), np.repeat(LEVELS, 16)], axis=1)
_LOW_FIRST = Packing("low nibble first", 2, lambda raw: _PAIRS.take(raw, axis=0).ravel())
_HIGH_FIRST = Packing("high nibble first", 2, lambda raw: _PAIRS[:, ::-1].take(raw, axis=0).ravel())


def codes_of(layer: StoredLayer) -> Codes | None:
    """Recognises NVFP4. Only a ComfyUI marker tells that the even column is in the high nibble."""
    if layer.weight.dtype == "U8" and layer.scales.dtype == "F8_E4M3" and layer.overall_scale:
        return Codes(layer.weight, NVFP4, _HIGH_FIRST if layer.marker else _LOW_FIRST)
    return None


def describe_nvfp4(*, searches: bool) -> str:
    return f"NVFP4, with the scale of each 16 {'searched by error' if searches else 'set by their largest'}"


@dataclass(frozen=True, kw_only=True)
class Nvfp4(Encoder):
    dialect: Dialect
    searches: bool
    block: int = NVFP4.block
    # Without it, the overall scale is 1.
    has_overall_scale: bool = True
    # Only the search uses it.
    importance: Importance | None = None

    @property
    def needs_peak(self) -> bool:
        return self.has_overall_scale

    def misfit(self, tensor: Spec) -> str | None:
        return block_misfit(tensor, self.block, self.dialect)

    def settings(self) -> Sequence[object]:
        settings = "nvfp4", self.dialect.label, self.searches, self.block, self.has_overall_scale
        return *settings, *importance_settings(self.importance)

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        shape = (tensor.shape[0], tensor.shape[1] // 2)
        scales = block_scale_spec(tensor, "F8_E4M3", self.block, self.dialect)
        if self.dialect.is_compressed_tensors:
            overall = beside(tensor, "weight_global_scale", "F32", (1,))
            return beside(tensor, "weight_packed", "U8", shape), scales, overall
        return Spec(tensor.name, "U8", shape), scales, beside(tensor, "weight_scale_2", "F32", ())

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.microscaled import nvfp4

        values = chunk.rows().reshape(-1)
        overall = scales_for(chunk.peak, _SEARCHED_RANGE if self.searches else _RANGE)
        codes = np.empty(values.size // 2, np.uint8)
        scales = np.empty(values.size // self.block, np.uint8)
        importance = self._importance_for_tiles(chunk.tensor.shape[1])
        high_first = self.dialect.even_column_is_high
        sums = nvfp4(values, importance, overall[0], self.block, self.searches, high_first, codes, scales)
        stored = 1 / overall if self.dialect.is_compressed_tensors else overall
        return (codes, scales, chunk.once(stored)), measured(chunk, *sums)

    def _importance_for_tiles(self, columns: int) -> Floats:
        from hubconv_core.kernels.tiles import wrapped_around

        if not self.importance:
            return np.empty(0, np.float32)
        return wrapped_around(importance_within_groups(self.importance, columns, self.block), self.block)
