"""Importance matrices: each input column's sum of squares, for each tensor and expert.

llama-imatrix writes them. So does `hubconv imatrix`, with further tensors that docs/imatrix.md describes.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from hubconv_core.blob import Blob, Extent
from hubconv_core.dtypes import Floats
from hubconv_core.errors import HubconvError, InvalidFile
from hubconv_core.formats import lfs
from hubconv_core.phrases import Phrase
from hubconv_core.tensor import Checkpoint, Reader, Spec, Tensor

_MOST_ENDING_BYTES = 5000

VERSION = 1
VERSION_KEY = "hubconv.imatrix.version"
TEXT_HASH_KEY = "hubconv.imatrix.text_sha256"
MEASUREMENT_KEY = "hubconv.imatrix.measurement"
FIRST_SAMPLE_ROW_KEY = "hubconv.imatrix.first_sample_row"
EMBEDDING_SAMPLE = "token_embd.weight.sample"
# Each of these follows the name of a weight. llama.cpp reads the first two.
INPUT_SUMS = ".in_sum2"
COUNTS = ".counts"
OUTPUT_SUMS = ".out_sum2"
WEIGHTED_INPUT_SUMS = ".in_grad_sum2"
SENSITIVITY = ".sensitivity"

MEASURE_THIS_MODEL = Phrase("Measure this model, with --imatrix=auto or llama-imatrix.")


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
        sums = _checked_values(self.sums, range(number * columns, (number + 1) * columns))
        return sums if sums.any() else np.ones_like(sums)


def _checked_values(sums: Tensor, elements: range) -> Floats:
    values = sums.values(Reader(), elements)
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InvalidFile(
            f"{sums.extent.blob.name} has negative or non-finite values for {sums.name}.", "Measure it again."
        )
    return values


def importance_settings(importance: Importance | None) -> tuple[Tensor, ...]:
    """Gives what an encoder adds to its settings. Without an importance, its fingerprint stays as it is."""
    return (importance.sums,) if importance else ()


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What only a file from `hubconv imatrix` holds. Each mapping goes by the weight's name."""

    # Equal keys mean the same model, text and method.
    key: str
    text_sha256: str
    output_sums: Mapping[str, Tensor]
    weighted_input_sums: Mapping[str, Tensor]
    sensitivities: Mapping[str, Tensor]
    # A few rows of the embedding, by which the model is known again.
    embedding_sample: Tensor | None
    first_sample_row: int


@dataclass(frozen=True, eq=False)
class ImportanceMatrix:
    name: str
    entries: Mapping[str, Tensor]
    # The path of the text that it was measured on, and the number of chunks, if the file says.
    dataset: str = ""
    chunks: int = 0
    measurement: Measurement | None = field(default=None, kw_only=True)

    def for_tensor(self, tensor: Spec) -> Importance | None:
        if (sums := self.entries.get(tensor.name)) is None:
            return None
        self._check_count(sums, tensor, tensor.shape[-2])
        outputs = self.measurement.output_sums.get(tensor.name) if self.measurement else None
        # The head is not compared, since a fine-tune may have added tokens.
        if outputs and tensor.name.startswith("blk."):
            self._check_count(outputs, tensor, tensor.shape[-1])
        return Importance(sums)

    def weighted_inputs(self, name: str) -> Tensor | None:
        """Gives the input sums in which each token counts by its gradient."""
        return self.measurement.weighted_input_sums.get(name) if self.measurement else None

    def sensitivity(self, name: str) -> float:
        """Gives the KL that a relative squared error of 1 in that weight would cost. It is 0 if unknown."""
        stored = self.measurement.sensitivities.get(name) if self.measurement else None
        return float(_checked_values(stored, range(stored.count)).sum()) if stored else 0.0

    def _check_count(self, sums: Tensor, tensor: Spec, other_side: int) -> None:
        if sums.count * other_side != tensor.count:
            raise HubconvError(
                f"{self.name} has {sums.count:,} values for {tensor.name} {list(tensor.shape)}, so it was "
                "made for another model.",
                MEASURE_THIS_MODEL,
            )


def read_imatrix(blob: Blob) -> ImportanceMatrix:
    # Most conversions to safetensors have no matrix, and need not pay for importing gguf.
    from hubconv_core.formats import gguf

    start = blob.read(0, min(blob.size, lfs.MAX_POINTER_BYTES))
    lfs.refuse_pointer(blob.name, start)
    measurement = None
    if start.startswith(b"GGUF"):
        checkpoint = gguf.read(blob)
        measurement = _measurement(blob.name, checkpoint)
        entries = _ending_in(INPUT_SUMS, checkpoint)
        origin = _stated_origin(checkpoint.fields)
    else:
        entries = _dat_entries(blob, gguf.MAX_ENTRIES)
        origin = _dat_origin(blob, max((sums.extent.end for sums in entries.values()), default=blob.size))
    if not entries:
        raise InvalidFile(
            f"{blob.name} is not a whole importance matrix.",
            "Give the file that `hubconv imatrix` or llama-imatrix wrote.",
        )
    return ImportanceMatrix(blob.name, entries, *origin, measurement=measurement)


def _ending_in(suffix: str, checkpoint: Checkpoint) -> dict[str, Tensor]:
    return {
        name.removesuffix(suffix): tensor
        for name, tensor in checkpoint.tensors.items()
        if name.endswith(suffix) and tensor.dtype == "F32"
    }


def _measurement(name: str, checkpoint: Checkpoint) -> Measurement | None:
    from hubconv_core.formats.gguf_keys import StoredKeys

    keys = StoredKeys(checkpoint.fields)
    version = keys.count(VERSION_KEY)
    if not version:
        return None
    if version > VERSION:
        raise HubconvError(f"{name} is in format {version}, from a newer hubconv.", "Upgrade hubconv.")
    inputs = _ending_in(INPUT_SUMS, checkpoint)
    weighted = _ending_in(WEIGHTED_INPUT_SUMS, checkpoint)
    if any(entry not in inputs or inputs[entry].shape != sums.shape for entry, sums in weighted.items()):
        raise InvalidFile(f"The tensors of {name} do not belong together.", "Measure it again.")
    return Measurement(
        key=keys.text(MEASUREMENT_KEY),
        text_sha256=keys.text(TEXT_HASH_KEY),
        output_sums=_ending_in(OUTPUT_SUMS, checkpoint),
        weighted_input_sums=weighted,
        sensitivities=_ending_in(SENSITIVITY, checkpoint),
        embedding_sample=checkpoint.tensors.get(EMBEDDING_SAMPLE),
        first_sample_row=keys.count(FIRST_SAMPLE_ROW_KEY),
    )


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
