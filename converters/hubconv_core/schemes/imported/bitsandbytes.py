"""bitsandbytes 0.51: NF4 and FP4 in blocks, with or without quantized scales, and int8 by row."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.engine.workers import map_on_threads
from hubconv_core.schemes.imported.decoded import Decoded, damaged, found_among
from hubconv_core.tensor import Computed, Reader, Tensor
from hubconv_core.tensor_views import Run, edited, stored_as

_STATE = ".quant_state.bitsandbytes__"
_MAX_STATE_BYTES = 10_000
_TABLES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


@dataclass(frozen=True, eq=False, kw_only=True)
class _FourBits(Computed):
    """Each code is an index into a table, the first of two in a byte's high half. Blocks ignore rows."""

    codes: Tensor
    tables: Mapping[str, Tensor]
    block: int
    # For quantized scales: how many share a scale of their own, and what is added to each.
    nested_block: int
    nested_offset: float
    dtype = "F32"

    @property
    def wholes(self) -> list[Tensor]:  # type: ignore[override]
        return list(self.tables.values())

    def settings(self) -> Sequence[object]:
        return "bitsandbytes", self.codes, self.wholes, self.block, self.nested_block, self.nested_offset

    def inputs(self, elements: range) -> Iterator[Run]:
        yield self.codes, range(elements.start // 2, (elements.stop + 1) // 2)

    def read(self, reader: Reader, elements: range) -> Bytes:
        ((_, run),) = self.inputs(elements)
        packed = self.codes.read(reader, run)
        codes = np.stack([packed >> 4, packed & 15], axis=1).ravel()[elements.start % 2 :][: len(elements)]
        first, skipped = divmod(elements.start, self.block)
        blocks = np.arange(first, math.ceil(elements.stop / self.block))
        scales = np.repeat(self._scales(reader, blocks), self.block)[skipped : skipped + len(elements)]
        with np.errstate(all="ignore"):
            return (reader.whole_values(self.tables["quant_map"]).take(codes) * scales).view(np.uint8)

    def _scales(self, reader: Reader, blocks: NDArray[np.int_]) -> Floats:
        if not self.nested_block:
            return reader.whole_values(self.tables["absmax"]).take(blocks)
        codes = reader.whole(self.tables["absmax"]).take(blocks)
        outer = reader.whole_values(self.tables["nested_absmax"]).take(blocks // self.nested_block)
        inner = reader.whole_values(self.tables["nested_quant_map"]).take(codes)
        return np.asarray(inner * outer + np.float32(self.nested_offset))


def layers_in(tensors: Mapping[str, Tensor], settings: Mapping[str, Any], dtype: str) -> Iterator[Decoded]:
    states = [tensor for name, tensor in tensors.items() if _STATE in name]
    # Only these small tensors hold the layers' shapes, so planning has to read them.
    for state, values in zip(states, map_on_threads(_read_state, states, 16), strict=True):
        yield _four_bits(tensors, state, values, dtype)
    for name, scales in tensors.items():
        if name.endswith(".SCB") and (layer := _eight_bits(tensors, scales, dtype)):
            yield layer


def _read_state(state: Tensor) -> dict[str, Any]:
    try:
        if state.size > _MAX_STATE_BYTES:
            raise ValueError("it is too long")
        return dict(json.loads(state.read(Reader(), range(state.count)).tobytes()))
    except (ValueError, TypeError, RecursionError):
        raise damaged(state, "is not the JSON that bitsandbytes writes") from None


def _four_bits(
    tensors: Mapping[str, Tensor], state: Tensor, values: Mapping[str, Any], dtype: str
) -> Decoded:
    name = state.name.partition(_STATE)[0]
    tables = found_among(tensors, f"{name}.", _TABLES)
    shape = values.get("shape")
    block = values.get("blocksize")
    nested_block = values.get("nested_blocksize", 0)
    offset = values.get("nested_offset", 0.0)
    if name not in tensors or not isinstance(shape, list) or not isinstance(offset, int | float):
        raise damaged(state, "does not describe a weight")
    if any(type(size) is not int or size < 1 for size in (*shape, block, nested_block or 1)):
        raise damaged(state, "does not describe a weight")
    assert isinstance(block, int)
    count = math.prod(shape)
    blocks = -(-count // block)
    expected = {"absmax": blocks, "quant_map": 16}
    if nested_block:
        expected |= {"nested_absmax": -(-blocks // nested_block), "nested_quant_map": 256}
    stored = tensors[name]
    has_its_tables = {key: table.count for key, table in tables.items()} == expected
    if (
        not has_its_tables
        or stored.size != (count + 1) // 2
        or (tables["absmax"].dtype == "U8") != bool(nested_block)
    ):
        raise damaged(stored, "does not fit the scales that are stored with it")
    # For FSDP, the bytes may be stored as floats.
    codes = Tensor(name, "U8", (stored.size,), stored.extent)
    computed = _FourBits(
        codes=codes, tables=tables, block=block, nested_block=nested_block, nested_offset=offset
    )
    return Decoded(
        Tensor(name, dtype, tuple(shape), stored.extent, computed), [stored, state, *tables.values()]
    )


def _eight_bits(tensors: Mapping[str, Tensor], scales: Tensor, dtype: str) -> Decoded | None:
    parts = found_among(tensors, scales.name.removesuffix("SCB"), ("weight", "weight_format"))
    codes = parts.get("weight")
    if not codes or codes.dtype != "I8" or len(codes.shape) != 2 or scales.shape != codes.shape[:1]:
        return None
    formats = [parts["weight_format"]] if "weight_format" in parts else []

    def scaled(values: Floats, rows: slice, peaks: Floats, *stated_formats: Floats) -> Floats:
        if any(each.any() for each in stated_formats):
            raise damaged(codes, "is in a tiled order, which only an old bitsandbytes wrote")
        return values * (peaks[rows, None] / np.float32(127))

    weight = edited(codes, "bitsandbytes int8", [scales, *formats], scaled)
    return Decoded(stored_as(weight, dtype), [scales, *parts.values()])
