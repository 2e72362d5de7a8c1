"""GGUF headers. The library's reader maps a local file and has no limits, so both directions are here.

Key-value fields are kept as their bytes, so that requantizing carries any architecture's over exactly.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gguf import (
    GGUF_DEFAULT_ALIGNMENT,
    GGUF_MAGIC,
    GGUF_VERSION,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    Keys,
)
from numpy.typing import NDArray

from hubconv_core.blob import Blob, Extent
from hubconv_core.dtypes import gguf_block
from hubconv_core.errors import HubconvError
from hubconv_core.formats import lfs
from hubconv_core.tensor import Checkpoint, Spec, Tensor

ALIGNMENT = GGUF_DEFAULT_ALIGNMENT
MAX_HEADER_BYTES = 64_000_000
MAX_ENTRIES = 100_000
MAX_ARRAY_STRINGS = 2_000_000
_MAX_DIMENSIONS = 8
_MAGIC = struct.pack("<I", GGUF_MAGIC)
_STRING = GGUFValueType.STRING
_ARRAY = GGUFValueType.ARRAY
_LENGTH = struct.Struct("<Q").unpack_from
_SCALAR_TYPES = {kind: np.dtype(scalar) for kind, scalar in GGUFReader.gguf_scalar_to_np.items()}
_KINDS = {dtype: kind for kind, dtype in _SCALAR_TYPES.items()}

_Scalar = str | bool | int | float | np.integer[Any]
Value = _Scalar | list[str] | list[bool] | list[int] | list[float] | NDArray[Any]


def field(value: Value) -> bytes:
    """Encodes a key's value with its type.

    Whole numbers are uint32, and int32 in a list, as llama.cpp reads them.
    """
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", _ARRAY, _KINDS[value.dtype], value.size) + value.tobytes()
    if not isinstance(value, list):
        types = {bool: np.bool_, float: np.float32, int: np.uint32}
        scalar = np.array(value, types.get(type(value)))
        return struct.pack("<I", _KINDS[scalar.dtype]) + scalar.tobytes()
    if not value or isinstance(value[0], str):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(
            _string(str(each)) for each in value
        )
    return field(np.array(value, {bool: np.bool_, float: np.float32, int: np.int32}[type(value[0])]))


def fields_of(values: Mapping[str, Value]) -> dict[str, bytes]:
    try:
        return {key: field(value) for key, value in values.items()}
    except (UnicodeEncodeError, OverflowError) as error:
        raise HubconvError(
            f"A setting or token of the model cannot be stored in GGUF ({error}).", "Repair it."
        ) from error


def text_of(stored: bytes) -> str:
    return stored[12:].decode() if stored[:1] == bytes([_STRING]) else ""


def value_of(stored: bytes) -> Any:
    """Decodes a field that `read` gave. An array becomes a list."""
    (kind,) = struct.unpack_from("<I", stored)
    if kind == _STRING:
        return stored[12:].decode(errors="replace")
    if kind != _ARRAY:
        return np.frombuffer(stored, _SCALAR_TYPES[kind], offset=4).item()
    kind, count = struct.unpack_from("<IQ", stored, 4)
    if kind != _STRING:
        return np.frombuffer(stored, _SCALAR_TYPES[kind], offset=16).tolist()
    texts = []
    end = 16
    for _ in range(count):
        start = end + 8
        end = start + _LENGTH(stored, end)[0]
        texts.append(stored[start:end].decode(errors="replace"))
    return texts


def first_integer(stored: bytes) -> int:
    """Decodes a field that holds a 32-bit number, or the first of a list of them."""
    start = 16 if stored[0] == _ARRAY else 4
    return int.from_bytes(stored[start : start + 4], "little")


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def header(fields: Mapping[str, bytes], specs: Sequence[Spec]) -> bytes:
    """Encodes all that comes before the tensors' data.

    Each tensor's data must then be padded to `ALIGNMENT`.
    """
    parts = [_MAGIC, struct.pack("<IQQ", GGUF_VERSION, len(specs), len(fields))]
    parts += [_string(key) + value for key, value in fields.items()]
    offset = 0
    for spec in specs:
        shape = spec.shape[::-1]
        kind = GGMLQuantizationType[spec.dtype]
        parts.append(_string(spec.name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset))
        offset += spec.size + -spec.size % ALIGNMENT
    head = b"".join(parts)
    return head + bytes(-len(head) % ALIGNMENT)


def read(blob: Blob) -> Checkpoint:
    cursor = _Cursor(blob)
    try:
        magic, version, tensor_count, field_count = cursor.unpack("<4sIQQ")
        if magic != _MAGIC or version not in (2, 3):
            lfs.refuse_pointer(blob.name, cursor.data)
            raise ValueError("it is not a little-endian GGUF of version 2 or 3")
        if max(tensor_count, field_count) > MAX_ENTRIES:
            raise ValueError(f"it lists over {MAX_ENTRIES:,} tensors or keys")
        fields = dict(cursor.field() for _ in range(field_count))
        entries = [cursor.tensor() for _ in range(tensor_count)]
        if len(fields) < field_count or len({spec.name for spec, _ in entries}) < tensor_count:
            raise ValueError("a name is repeated")
        alignment = int.from_bytes(fields.get(Keys.General.ALIGNMENT, field(ALIGNMENT))[4:], "little")
        if alignment.bit_count() != 1:
            raise ValueError("its alignment is not a power of two")
        start = end = cursor.position + -cursor.position % alignment
        tensors = {}
        for spec, offset in sorted(entries, key=lambda entry: (entry[1], entry[0].size)):
            if start + offset < end:
                raise ValueError(f"tensor {spec.name} overlaps its neighbour")
            tensors[spec.name] = Tensor(
                spec.name, spec.dtype, spec.shape, Extent(blob, start + offset, spec.size)
            )
            end = start + offset + spec.size
        if tensors and end > blob.size:
            raise EOFError
        texts = {
            key: text_of(value)
            for key, value in fields.items()
            if value[0] == _STRING and not key.startswith("tokenizer.")
        }
    except EOFError:
        raise HubconvError(f"{blob.name} is truncated.", "Download it again.") from None
    except ValueError as error:
        raise HubconvError(
            f"{blob.name} has a damaged header: {str(error)[:300]}.", "Download it again."
        ) from error
    return Checkpoint(tensors, texts, fields)


class _Cursor:
    """Reads ahead in growing steps, since nothing says how long the header is."""

    def __init__(self, blob: Blob) -> None:
        self.data = b""
        self.position = 0
        self._blob = blob
        self._strings = 0

    def skip(self, size: int) -> int:
        start = self.position
        self.position = self.position + size
        if self.position > len(self.data):
            if self.position > self._blob.size:
                raise EOFError
            if self.position > MAX_HEADER_BYTES:
                raise ValueError(f"it is over {MAX_HEADER_BYTES:,} bytes")
            end = min(max(self.position, 4096, len(self.data) * 3 // 2), self._blob.size)
            self.data += self._blob.read(len(self.data), end - len(self.data))
        return start

    def unpack(self, form: str) -> tuple[Any, ...]:
        start = self.skip(struct.calcsize(form))
        return struct.unpack_from(form, self.data, start)

    def string(self) -> str:
        start = self.skip(*self.unpack("<Q"))
        return self.data[start : self.position].decode()

    def field(self) -> tuple[str, bytes]:
        key = self.string()
        start = self.position
        (kind,) = self.unpack("<I")
        count = 1
        if kind == _ARRAY:
            kind, count = self.unpack("<IQ")
        if kind == _STRING:
            self._strings += count
            if self._strings > MAX_ARRAY_STRINGS:
                raise ValueError(f"it has over {MAX_ARRAY_STRINGS:,} strings")
            self._skip_strings(count)
        elif kind in _SCALAR_TYPES:
            self.skip(count * _SCALAR_TYPES[kind].itemsize)
        else:
            raise ValueError(f"{key} has an unknown type")
        return key, self.data[start : self.position]

    def _skip_strings(self, count: int) -> None:
        """Moves past that many strings.

        A vocabulary has a million, so only the steps that need more data go through `skip`.
        """
        while count:
            self.skip(*self.unpack("<Q"))
            count -= 1
            data = self.data
            position = self.position
            last_length = len(data) - 8
            while count and position <= last_length:
                end = position + 8 + _LENGTH(data, position)[0]
                if end > last_length:
                    break
                count -= 1
                position = end
            self.position = position

    def tensor(self) -> tuple[Spec, int]:
        name = self.string()
        (dimensions,) = self.unpack("<I")
        if dimensions > _MAX_DIMENSIONS:
            raise ValueError(f"tensor {name} has {dimensions} dimensions")
        *shape, kind, offset = self.unpack(f"<{dimensions}QIQ")
        dtype = GGMLQuantizationType(kind).name
        # GGUF lists the row's length first.
        columns = shape[0] if shape else 1
        if columns % gguf_block(dtype)[0] or max([*shape, math.prod(shape)]) >= 1 << 62:
            raise ValueError(f"tensor {name} has an invalid shape")
        return Spec(name, dtype, tuple(shape[::-1])), offset
