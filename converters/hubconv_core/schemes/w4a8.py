"""W4A8: 4-bit codes that ComfyUI expands to rotated int8 as it runs.

A code picks an entry of the layer's codebook. That entry times its group's E4M3 scale, rounded, is an int8
value, which the row's scale multiplies. The layout is that of backends/eager/w4a8_int8.py in comfy-kitchen
0.2.44.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import FULL_PRECISION, Bytes, Floats, to_float32
from hubconv_core.encoder import Chunk, Encoded, Encoder, beside
from hubconv_core.schemes.scaled import Codes, StoredLayer, nibbles
from hubconv_core.schemes.scaling import measured, scales_for
from hubconv_core.tables.schemes import W4A8
from hubconv_core.tensor import Reader, Spec, Tensor
from hubconv_core.tensor_views import covering_rows

# The same layout with 6-bit codes, which hubconv only reads.
W6A8_FORMAT = "w6a8_int8"
_BITS = {W4A8.marker: 4, W6A8_FORMAT: 6}
_LARGEST = 127
# Fitted by Lloyd's algorithm to Gaussian values, under the kernel's search for scales. The rotation makes
# real weights so nearly Gaussian that one table serves every layer.
_MAGNITUDES = np.array([0.0504, 0.1536, 0.2612, 0.3754, 0.4995, 0.6364, 0.7967, 0.9872], np.float32)
_CODEBOOK = np.concatenate([-_MAGNITUDES[::-1], _MAGNITUDES])


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedCodes(Codes):
    """Codes whose values are the int8 numbers that they expand to. They are read in whole rows."""

    bits: int
    group_scales: Tensor
    # Without one, the levels are evenly spaced.
    codebook: Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[0], self.stored.shape[1] * 8 // self.bits

    @property
    def wholes(self) -> list[Tensor]:
        return [self.group_scales, self.codebook] if self.codebook else [self.group_scales]

    def stored_run(self, elements: range) -> range:
        rows, _ = covering_rows(elements, self.shape[1])
        return range(rows.start * self.stored.shape[1], rows.stop * self.stored.shape[1])

    def values(self, reader: Reader, elements: range) -> Floats:
        _, within = covering_rows(elements, self.shape[1])
        scales = self._scales(reader, elements)
        codes = self._unpacked(self.stored.read(reader, self.stored_run(elements)))
        return _as_int8(self._table(reader).take(codes).reshape(len(scales), -1) * scales).ravel()[within]

    def levels(self, reader: Reader, elements: range) -> Floats:
        """Gives a row for each group, with the int8 value of each code."""
        return _as_int8(self._table(reader) * self._scales(reader, elements))

    def _scales(self, reader: Reader, elements: range) -> Floats:
        rows, _ = covering_rows(elements, self.shape[1])
        raw = reader.whole(self.group_scales).reshape(self.shape[0], -1)[rows.start : rows.stop]
        dtype = "F8_E4M3" if self.group_scales.dtype == "U8" else self.group_scales.dtype
        return to_float32(raw.ravel(), dtype)[:, None]

    def _table(self, reader: Reader) -> Floats:
        if self.codebook:
            return reader.whole_values(self.codebook)
        half = 1 << (self.bits - 1)
        return np.arange(-half, half, dtype=np.float32)

    def _unpacked(self, raw: Bytes) -> Bytes:
        if self.bits == 4:
            return nibbles(raw)
        # A row holds the low four bits of all its codes, and then their high two.
        low, high = np.split(raw.reshape(-1, self.stored.shape[1]), [self.shape[1] // 2], axis=1)
        pairs = np.stack([high >> shift & 3 for shift in (0, 2, 4, 6)], axis=-1)
        return np.asarray(nibbles(low) | pairs.ravel() << 4, np.uint8)


def _as_int8(values: Floats) -> Floats:
    return np.asarray(np.clip(np.rint(values), -_LARGEST, _LARGEST))


def codes_of(layer: StoredLayer) -> Codes | None:
    """Recognises the format that the marker names. Shapes alone do not tell the bits from the group size."""
    bits = _BITS.get(layer.marked_format)
    group_scales = layer.beside.get("weight_s_rel")
    codebook = layer.beside.get("weight_codebook")
    weight = layer.weight
    if not (bits and layer.marker and group_scales and weight.dtype == W4A8.dtype and len(weight.shape) == 2):
        return None
    if not layer.has_float_scales or layer.scales.shape != weight.shape[:1]:
        return None
    if codebook and (codebook.shape != (2**bits,) or codebook.dtype not in FULL_PRECISION):
        return None
    group = layer.marker.settings.get("group_size", W4A8.block)
    if type(group) is not int or group < 4 or group % 4 or not weight.count:
        return None
    groups, spare_bits = divmod(weight.shape[1] * 8, group * bits)
    if spare_bits or group_scales.shape != (weight.shape[0], groups):
        return None
    if group_scales.dtype not in ("F8_E4M3", "U8", *FULL_PRECISION):
        return None
    return GroupedCodes(
        weight,
        W4A8,
        variant=layer.marked_format,
        is_always_rotated=True,
        bits=bits,
        group_scales=group_scales,
        codebook=codebook,
    )


@dataclass(frozen=True)
class W4A8Encoder(Encoder):
    def settings(self) -> Sequence[object]:
        return ("w4a8",)

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        rows, columns = tensor.shape
        return (
            Spec(tensor.name, W4A8.dtype, (rows, columns // 2)),
            beside(tensor, "weight_s_rel", "F8_E4M3", (rows, columns // W4A8.block)),
            beside(tensor, "weight_s_channel", "F32", (rows,)),
            beside(tensor, "weight_codebook", "F32", _CODEBOOK.shape),
        )

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.int8 import rotated
        from hubconv_core.kernels.peak import row_peaks
        from hubconv_core.kernels.w4a8 import encode

        rows = rotated(chunk.rows())
        row_scales = scales_for(row_peaks(rows.view(np.uint32)), _LARGEST)
        codes = np.empty(rows.size // 2, np.uint8)
        group_scales = np.empty(rows.size // W4A8.block, np.uint8)
        sums = encode(rows, row_scales, _MAGNITUDES, codes, group_scales)
        pieces = codes, group_scales, row_scales.view(np.uint8), chunk.once(_CODEBOOK)
        return pieces, measured(chunk, *sums)
