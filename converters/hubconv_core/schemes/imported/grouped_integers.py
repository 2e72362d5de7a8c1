"""Integers of a few bits with a scale and a zero for each group: compressed-tensors, GPTQ and AWQ.

A weight is (code - zero) x scale. The layouts are those of compressed-tensors 0.21, AutoGPTQ 0.7 and
AutoAWQ's GEMM kernel.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hubconv_core.dtypes import FULL_PRECISION, Bytes, Floats
from hubconv_core.models.settings import sub_config
from hubconv_core.schemes.imported.decoded import Decoded, damaged, found_among, unpacked
from hubconv_core.schemes.in_groups import WORD_BITS, InGroups, bit_stream
from hubconv_core.schemes.scaled import Codes, Scales
from hubconv_core.tables.schemes import W4A16
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Computed, Reader, Tensor
from hubconv_core.tensor_views import Run, covering_rows

_PACKED_PARTS = ("weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape", "input_scale")
_TRANSPOSED_PARTS = ("scales", "qzeros", "g_idx")
# Where each of eight neighbouring values lies in one of AWQ's words.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Grouped(Computed):
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    # The group of each column, if the groups are not runs of columns.
    column_groups: Tensor | None
    bits: int
    columns: int
    group_size: int
    dtype = "F32"

    def settings(self) -> Sequence[object]:
        stored = self.codes, self.scales, self.zeros, self.column_groups
        return self.label, stored, self.bits, self.columns, self.group_size

    @property
    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    def stored_rows(self, reader: Reader, rows: range) -> tuple[Bytes, Floats, Floats]:
        """Gives these rows' codes, and their zeros and scales with a column for each group."""

    def read(self, reader: Reader, elements: range) -> Bytes:
        rows, within = covering_rows(elements, self.columns)
        codes, zeros, scales = self.stored_rows(reader, rows)
        groups = self._groups(reader, scales.shape[1])
        with np.errstate(all="ignore"):
            values = (codes[:, : self.columns] - zeros.take(groups, axis=1)) * scales.take(groups, axis=1)
        return values.ravel()[within].view(np.uint8)

    def _groups(self, reader: Reader, count: int) -> NDArray[Any]:
        if self.column_groups is None:
            return np.arange(self.columns) // self.group_size
        groups = reader.whole_values(self.column_groups).astype(np.intp)
        if groups.min() < 0 or groups.max() >= count:
            raise damaged(self.column_groups, "names a group that has no scale")
        return groups


class _Packed(_Grouped):
    """compressed-tensors packs each row of codes, and each column of zeros."""

    label = "packed integers"

    @property
    def wholes(self) -> list[Tensor]:  # type: ignore[override]
        return [each for each in (self.scales, self.zeros, self.column_groups) if each]

    def inputs(self, elements: range) -> Iterator[Run]:
        rows, _ = covering_rows(elements, self.columns)
        yield self.codes, range(rows.start * self.codes.shape[1], rows.stop * self.codes.shape[1])

    def stored_rows(self, reader: Reader, rows: range) -> tuple[Bytes, Floats, Floats]:
        ((_, words),) = self.inputs(range(rows.start * self.columns, rows.stop * self.columns))
        codes = unpacked(self.codes.read(reader, words).reshape(len(rows), -1), self.bits)
        scales = reader.whole_values(self.scales).reshape(self.scales.shape)[rows.start : rows.stop]
        if self.zeros is None:
            return codes, np.full(scales.shape, 1 << (self.bits - 1), np.float32), scales
        zeros = unpacked(_columns_as_rows(reader, self.zeros, slice(None)), self.bits)
        return codes, zeros[:, rows.start : rows.stop].T.astype(np.float32), scales


class _Transposed(_Grouped):
    """GPTQ and AWQ store [in, out], so every run of rows needs all of the packed matrix."""

    @property
    def wholes(self) -> list[Tensor]:  # type: ignore[override]
        return [each for each in (self.codes, self.scales, self.zeros, self.column_groups) if each]

    def inputs(self, elements: range) -> Iterator[Run]:
        yield from ()

    def scale_rows(self, reader: Reader, rows: range) -> Floats:
        return reader.whole_values(self.scales).reshape(self.scales.shape)[:, rows.start : rows.stop].T


@dataclass(frozen=True, eq=False, kw_only=True)
class _Gptq(_Transposed):
    # The first version of the format stores each zero less 1.
    zero_offset: int

    @property
    def label(self) -> str:
        return f"gptq + {self.zero_offset}"

    def stored_rows(self, reader: Reader, rows: range) -> tuple[Bytes, Floats, Floats]:
        assert self.zeros is not None
        codes = unpacked(_columns_as_rows(reader, self.codes, slice(rows.start, rows.stop)), self.bits)
        zeros = unpacked(reader.whole(self.zeros).reshape(self.zeros.shape[0], -1), self.bits)
        largest_code = np.uint8((1 << self.bits) - 1)
        zeros = (zeros[:, rows.start : rows.stop].T + np.uint8(self.zero_offset)) & largest_code
        return codes, zeros.astype(np.float32), self.scale_rows(reader, rows)


class _Awq(_Transposed):
    label = "awq"

    def stored_rows(self, reader: Reader, rows: range) -> tuple[Bytes, Floats, Floats]:
        assert self.zeros is not None
        zeros = self._rows_of(reader, self.zeros, rows).astype(np.float32)
        return self._rows_of(reader, self.codes, rows), zeros, self.scale_rows(reader, rows)

    def _rows_of(self, reader: Reader, packed: Tensor, rows: range) -> Bytes:
        words, within = covering_rows(rows, len(_AWQ_PLACES))
        stored = reader.whole(packed).reshape(packed.shape[0], -1)[:, 4 * words.start : 4 * words.stop]
        in_order = unpacked(stored, self.bits).reshape(len(stored), -1, len(_AWQ_PLACES))[:, :, _AWQ_PLACES]
        return in_order.reshape(len(stored), -1)[:, within].T


def _columns_as_rows(reader: Reader, words: Tensor, columns: slice) -> Bytes:
    chosen = reader.whole(words).view("<u4").reshape(words.shape)[:, columns]
    return np.ascontiguousarray(chosen.T).view(np.uint8)


def layers_in(tensors: Mapping[str, Tensor], settings: Mapping[str, Any], dtype: str) -> Iterator[Decoded]:
    for name, codes in tensors.items():
        if codes.dtype != "I32" or len(codes.shape) != 2 or not codes.count:
            continue
        layer, dot, kind = name.rpartition(".")
        if kind == "weight_packed":
            parts = found_among(tensors, layer + dot, _PACKED_PARTS)
            computed = _as_packed(codes, parts, settings)
        elif kind == "qweight":
            parts = found_among(tensors, layer + dot, _TRANSPOSED_PARTS)
            computed = _as_transposed(codes, parts, settings)
        else:
            continue
        if computed is None or computed.columns > MAX_ROW_ELEMENTS:
            continue
        if computed.column_groups and computed.column_groups.shape != (computed.columns,):
            raise damaged(
                computed.column_groups, f"does not have a group for each of {computed.columns} columns"
            )
        rows = computed.scales.shape[0 if kind == "weight_packed" else 1]
        shape = (rows, computed.columns)
        weight = Tensor(f"{layer}{dot}weight", dtype, shape, codes.extent, _as_w4a16(computed) or computed)
        yield Decoded(weight, [codes, *parts.values()])


def _as_w4a16(layer: _Grouped) -> InGroups | None:
    """Recognises the form that hubconv writes, whose codes and scales `verify` looks at."""
    is_plain = isinstance(layer, _Packed) and not layer.zeros and not layer.column_groups
    if not is_plain or layer.bits != 4 or layer.columns % 8:
        return None
    codes = Codes(layer.codes, W4A16, bit_stream(4, lowest=-8))
    return InGroups(codes, Scales(layer.scales, (1, layer.group_size)))


def _is_grid(scales: Tensor | None) -> bool:
    return bool(scales and scales.dtype in FULL_PRECISION and len(scales.shape) == 2 and scales.count)


def _as_packed(codes: Tensor, parts: Mapping[str, Tensor], settings: Mapping[str, Any]) -> _Grouped | None:
    """Recognises the layer if exactly one of the config's groups fits its shapes."""
    if not _is_grid(parts.get("weight_scale")) or parts["weight_scale"].shape[0] != codes.shape[0]:
        return None
    scales = parts["weight_scale"]
    zeros = parts.get("weight_zero_point")
    fitting = set()
    for group in sub_config(settings, "config_groups").values():
        weights = sub_config(group, "weights") if isinstance(group, Mapping) else {}
        bits = weights.get("num_bits")
        if weights.get("type", "int") != "int" or type(bits) is not int or not 1 <= bits <= 8:
            continue
        stated = weights.get("group_size")
        size = stated if type(stated) is int and stated > 0 else codes.shape[1] * WORD_BITS // bits
        has_its_zeros = zeros is not None or weights.get("symmetric", True)
        if has_its_zeros and math.ceil(scales.shape[1] * size * bits / WORD_BITS) == codes.shape[1]:
            fitting.add((bits, size))
    if len(fitting) != 1:
        return None
    ((bits, size),) = fitting
    packed_rows = math.ceil(codes.shape[0] * bits / WORD_BITS)
    if zeros and (zeros.dtype, zeros.shape) != ("I32", (packed_rows, scales.shape[1])):
        return None
    return _Packed(
        codes=codes,
        scales=scales,
        zeros=zeros,
        column_groups=parts.get("weight_g_idx"),
        bits=bits,
        columns=scales.shape[1] * size,
        group_size=size,
    )


def _as_transposed(
    codes: Tensor, parts: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> _Grouped | None:
    """Recognises GPTQ or AWQ. The shapes tell which it is, and how many bits it has."""
    zeros = parts.get("qzeros")
    if not _is_grid(parts.get("scales")) or not zeros or zeros.dtype != "I32" or len(zeros.shape) != 2:
        return None
    groups, rows = parts["scales"].shape
    bits, rest = divmod(zeros.shape[1] * WORD_BITS, rows)
    if rest or bits not in (2, 3, 4, 8) or zeros.shape[0] != groups:
        return None
    method = str(settings.get("quant_method")).lower()
    layout = str(
        settings.get("checkpoint_format") or settings.get("format") or settings.get("version")
    ).lower()
    is_awq = codes.shape[1] == zeros.shape[1] and bits == 4
    columns = codes.shape[0] if is_awq else codes.shape[0] * WORD_BITS // bits
    stated = settings.get("group_size")
    is_stated = type(stated) is int and stated > 0 and math.ceil(columns / stated) == groups
    shared: dict[str, Any] = {
        "codes": codes,
        "scales": parts["scales"],
        "zeros": zeros,
        "column_groups": parts.get("g_idx"),
        "bits": bits,
        "columns": columns,
        "group_size": stated if is_stated else math.ceil(columns / groups),
    }
    # Other methods and layouts have tensors of the same names and shapes, in another order.
    if is_awq and method in ("awq", "none") and layout in ("gemm", "none"):
        return _Awq(**shared)
    if codes.shape[1] == rows and method in ("gptq", "none") and layout in ("gptq", "gptq_v2", "none"):
        return _Gptq(**shared, zero_offset=0 if layout == "gptq_v2" else 1)
    return None
