"""Importance matrices from llama-imatrix: each input column's mean square, for each tensor and expert."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hubconv_core.blob import Blob, Extent
from hubconv_core.dtypes import Floats
from hubconv_core.errors import HubconvError, InvalidFile
from hubconv_core.formats import lfs
from hubconv_core.tensor import Reader, Spec, Tensor

_MOST_ENDING_BYTES = 5000


@dataclass(frozen=True, eq=False)
class Importance:
    # Sums over the tokens seen. A fit needs only their ratios within a row.
    sums: Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Importance) and self._origin == other._origin

    def __hash__(self) -> int:
        return hash(self._origin)

    @property
    def _origin(self) -> tuple[object, ...]:
        """Gives what makes two equal. Each target reads the file for itself, and gets tensors of its own."""
        return self.sums.extent, self.sums.computed, self.sums.shape

    def of_matrix(self, number: int, columns: int) -> Floats:
        """Gives each column's importance in the expert of that number. A dense tensor is expert 0.

        For an expert that no token reached, all columns count the same.
        """
        sums = self.sums.values(Reader(), range(number * columns, (number + 1) * columns))
        if not (np.isfinite(sums) & (sums >= 0)).all():
            raise InvalidFile(
                f"{self.sums.extent.blob.name} has negative or non-finite values for {self.sums.name}.",
                "Run llama-imatrix again.",
            )
        return sums if sums.any() else np.ones_like(sums)


def importance_settings(importance: Importance | None) -> tuple[Tensor, ...]:
    """Gives what an encoder adds to its settings. Without an importance, its fingerprint stays as it is."""
    return (importance.sums,) if importance else ()


@dataclass(frozen=True, eq=False)
class ImportanceMatrix:
    name: str
    entries: Mapping[str, Tensor]
    # The path of the text that it was measured on, and the number of chunks, if the file says.
    dataset: str = ""
    chunks: int = 0

    def for_tensor(self, tensor: Spec) -> Importance | None:
        if (sums := self.entries.get(tensor.name)) is None:
            return None
        if sums.count * tensor.shape[-2] != tensor.count:
            raise HubconvError(
                f"{self.name} has {sums.count:,} values for {tensor.name} {list(tensor.shape)}, so it was "
                "made for another model.",
                "Run llama-imatrix on this one.",
            )
        return Importance(sums)


def read_imatrix(blob: Blob) -> ImportanceMatrix:
    # Most conversions to safetensors have no matrix, and need not pay for importing gguf.
    from hubconv_core.formats import gguf

    start = blob.read(0, min(blob.size, lfs.MAX_POINTER_BYTES))
    lfs.refuse_pointer(blob.name, start)
    if start.startswith(b"GGUF"):
        checkpoint = gguf.read(blob)
        entries = {
            name.removesuffix(".in_sum2"): sums
            for name, sums in checkpoint.tensors.items()
            if name.endswith(".in_sum2") and sums.dtype == "F32"
        }
        origin = _stated_origin(checkpoint.fields)
    else:
        entries = _dat_entries(blob, gguf.MAX_ENTRIES)
        origin = _dat_origin(blob, max((sums.extent.end for sums in entries.values()), default=blob.size))
    if not entries:
        raise InvalidFile(
            f"{blob.name} is not a whole importance matrix.", "Give the file that llama-imatrix wrote."
        )
    return ImportanceMatrix(blob.name, entries, *origin)


def _stated_origin(fields: Mapping[str, bytes]) -> tuple[str, int]:
    from gguf import Keys

    from hubconv_core.formats.gguf_keys import StoredKeys

    keys = StoredKeys(fields)
    datasets = keys.value(Keys.IMatrix.DATASETS)
    return str(datasets[0]) if isinstance(datasets, list) and datasets else "", keys.count(
        Keys.IMatrix.CHUNK_COUNT
    )


def _dat_origin(blob: Blob, start: int) -> tuple[str, int]:
    """Reads what may follow the older form's entries: the number of chunks, and the text's path."""
    ending = blob.read(start, min(blob.size - start, _MOST_ENDING_BYTES))
    if len(ending) < 8:
        return "", 0
    chunks, length = struct.unpack_from("<II", ending)
    return ending[8 : 8 + length].decode(errors="replace"), chunks


def _dat_entries(blob: Blob, most_entries: int) -> dict[str, Tensor]:
    """Reads the older form, or gives nothing if it is damaged.

    It holds a count, and then each tensor's name, number of calls and values.
    """
    cursor = 0
    entries = {}

    def take(size: int) -> Extent:
        nonlocal cursor
        extent = Extent(blob, cursor, size)
        cursor = cursor + size
        if extent.end > blob.size:
            raise EOFError
        return extent

    def number(most: int) -> int:
        (value,) = struct.unpack("<I", blob.read(take(4).offset, 4))
        if value > most:
            raise EOFError
        return int(value)

    try:
        for _ in range(number(most_entries)):
            label = take(number(1000))
            name = blob.read(label.offset, label.size).decode()
            take(4)
            values = take(4 * number(blob.size))
            entries[name] = Tensor(name, "F32", (values.size // 4,), values)
    except (EOFError, UnicodeDecodeError):
        return {}
    return entries
