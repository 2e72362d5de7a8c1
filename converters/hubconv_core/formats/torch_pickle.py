"""PyTorch pickles, opened only by `torch.load(weights_only=True)`, which runs none of their code."""

import io
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from hubconv_core.blob import Blob, Extent, MemoryBlob
from hubconv_core.dtypes import BITS, Bytes
from hubconv_core.errors import HubconvError, missing_extra, some_of
from hubconv_core.formats import lfs
from hubconv_core.tensor import Checkpoint, Computed, Reader, Tensor
from hubconv_core.units import format_size

MAX_PICKLE_BYTES = 64_000_000
# The format of torch before 1.6 cannot be mapped, and is held in memory.
MAX_LEGACY_BYTES = 4_000_000_000
_MAX_BROADCAST_ELEMENTS = 1 << 20
_MAX_NESTING = 4
_NESTS = ("state_dict", "model_state_dict", "model", "module")
_DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
    "complex64": "C64",
}


def read(blob: Blob) -> Checkpoint:
    """Lists the tensors by loading the pickle on the meta device. Their data is streamed later, by offset."""
    start = blob.read(0, min(blob.size, 64))
    lfs.refuse_pointer(blob.name, start)
    if not find_spec("torch"):
        raise missing_extra("torch", f"Reading {blob.name}")
    is_zip = start.startswith(b"PK\x03\x04")
    if not is_zip and blob.size > MAX_LEGACY_BYTES:
        raise HubconvError(
            f"{blob.name} is in torch's old format, which must fit in memory, and is over "
            f"{format_size(MAX_LEGACY_BYTES)}.",
            "Load it and save it again with a current torch.",
        )
    try:
        records = _records(blob) if is_zip else None
        state = _state_dict(_load(blob, "meta" if is_zip else "cpu"), blob.name)
        tensors = [_tensor(name, value, blob, records) for name, value in state.items()]
    except HubconvError:
        raise
    except Exception as error:
        raise _unreadable(blob, error) from error
    return Checkpoint({tensor.name: tensor for tensor in tensors}, {})


def _load(blob: Blob, device: str) -> object:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(_opened(blob), map_location=device, weights_only=True)


def _unreadable(blob: Blob, error: Exception) -> HubconvError:
    if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
        return HubconvError(
            f"{blob.name} would run code ({found[1][:100]}) if it were unpickled, so it was refused.",
            "If you trust it, load it yourself and save its tensors as safetensors.",
        )
    return HubconvError(
        f"{blob.name} is truncated, damaged or not a pickle of plain tensors ({type(error).__name__}).",
        "Download it again, or save its tensors as safetensors.",
    )


def _records(blob: Blob) -> dict[int, int]:
    """Maps each offset at which a zip record's data may end to that record's size.

    The offsets that torch computes are checked against it.
    """
    with zipfile.ZipFile(_opened(blob)) as archive:
        entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
        ends = [entry.header_offset for entry in entries[1:]] + [archive.start_dir]
        others = [entry for entry in entries if "/data/" not in entry.filename]
        is_compressed = any(entry.compress_type for entry in entries)
        if is_compressed or sum(entry.file_size for entry in others) > MAX_PICKLE_BYTES:
            raise HubconvError(
                f"{blob.name} is compressed, or its pickle is over {format_size(MAX_PICKLE_BYTES)}.",
                "Save it again with torch.save.",
            )
        for entry in others:
            if entry.filename.endswith("/byteorder") and archive.read(entry).decode() != sys.byteorder:
                raise ValueError("other byte order")
            if entry.filename.endswith("/constants.pkl"):
                raise HubconvError(f"{blob.name} is a TorchScript program.", "Save its state_dict instead.")
    # A record ends with a descriptor of 16 or 24 bytes, or with none.
    return {
        end - tail: entry.file_size for entry, end in zip(entries, ends, strict=True) for tail in (0, 16, 24)
    }


def _state_dict(content: Any, name: str) -> Mapping[str, Any]:
    """Finds the one dict of tensors, which trainers nest under keys such as `state_dict`."""
    is_ambiguous = False
    for _ in range(_MAX_NESTING):
        nested = _entries_of_type(content, dict)
        holding = [key for key, value in nested.items() if _tensors_in(value)]
        usual = [key for key in _NESTS if key in nested]
        if usual:
            content = nested[usual[0]]
        elif len(holding) == 1 and not _tensors_in(content):
            content = nested[holding[0]]
        else:
            is_ambiguous = bool(holding)
            break
    if is_ambiguous or not _tensors_in(content):
        keys = some_of(map(str, content), 8) if isinstance(content, dict) else type(content).__name__
        raise HubconvError(
            f"{name} has no single state dict (it holds {keys}).", "Save the one that you want by itself."
        )
    return _tensors_in(content)


def _tensors_in(content: object) -> dict[str, Any]:
    import torch

    entries = _entries_of_type(content, torch.Tensor)
    return {key: tensor for key, tensor in entries.items() if isinstance(key, str)}


def _entries_of_type(content: object, kind: type) -> dict[Any, Any]:
    if not isinstance(content, dict):
        return {}
    return {key: value for key, value in content.items() if isinstance(value, kind)}


def _tensor(name: str, value: Any, blob: Blob, records: Mapping[int, int] | None) -> Tensor:
    """Finds a loaded tensor's bytes. `records` is None for the old format, whose tensors are in memory."""
    name.encode()  # Real loaders reject lone surrogates.
    if value.is_conj() or value.is_neg():
        raise ValueError("a lazy view")
    dtype = _DTYPES[str(value.dtype).removeprefix("torch.")]
    shape = tuple(value.shape)
    if not value.numel():
        return Tensor(name, dtype, shape, Extent(blob, 0, 0))
    strides = tuple(value.stride())
    # The number of elements from the view's first to its last.
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = _storage_of(value, blob, records)
    width = BITS[dtype] // 8
    extent = Extent(storage.blob, storage.offset + value.storage_offset() * width, span * width)
    if extent.end > storage.end or value.numel() > max(span, _MAX_BROADCAST_ELEMENTS):
        raise ValueError("a tensor is larger than its storage")
    if value.is_contiguous():
        return Tensor(name, dtype, shape, extent)
    return Tensor(name, dtype, shape, extent, _Strided(Tensor(name, dtype, (span,), extent), shape, strides))


def _storage_of(value: Any, blob: Blob, records: Mapping[int, int] | None) -> Extent:
    import torch

    storage = value.untyped_storage()
    if records is None:
        memory = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        return Extent(MemoryBlob(blob.name, memory.data), 0, memory.size)
    extent = Extent(blob, storage._checkpoint_offset, storage.nbytes())
    if records.get(extent.end) != extent.size:
        raise ValueError("a record is not where torch expects it")
    return extent


class _Strided(Computed):
    """A transposed or sliced view. Its span is held in memory while it is converted."""

    def __init__(self, span: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        self.dtype = span.dtype
        self.wholes = (span,)
        self._shape = shape
        self._strides = strides

    def settings(self) -> Sequence[object]:
        return "strided", self.wholes, self._strides

    def inputs(self, elements: range) -> Iterator[tuple[Tensor, range]]:
        return iter(())

    def read(self, reader: Reader, elements: range) -> Bytes:
        span = reader.whole(self.wholes[0]).view(f"u{BITS[self.dtype] // 8}")
        view = np.lib.stride_tricks.as_strided(
            span, self._shape, [step * span.itemsize for step in self._strides]
        )
        return np.ascontiguousarray(view.flat[elements.start : elements.stop]).view(np.uint8)


def _opened(blob: Blob) -> io.BufferedReader:
    return io.BufferedReader(_BlobFile(blob), 4096)


class _BlobFile(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._blob.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._blob.size - self._position)]
        self._blob.read_into(self._position, view)
        self._position += len(view)
        return len(view)
