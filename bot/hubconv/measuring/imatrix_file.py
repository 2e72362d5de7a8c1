"""Lays a measurement out as llama.cpp's importance matrix, with hubconv's further tensors."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from gguf import GGUFType, Keys

from hubconv.measuring.arrangement import Arrangement, Matrix, Side
from hubconv.measuring.statistics import Findings, Statistics
from hubconv_core.blob import Blob
from hubconv_core.dtypes import Floats
from hubconv_core.formats import gguf, imatrix
from hubconv_core.models.imatrix_names import EMBEDDING_ENTRY, HEAD_ENTRY
from hubconv_core.tensor import Reader, Spec
from hubconv_core.writers.measured_model import embedding_in, rows_to_sample

_EXPERTS_COUNTS = re.compile(rf"blk\.([0-9]+)\.\w+_exps\.weight{re.escape(imatrix.COUNTS)}")
# The arrays of one weight, by what follows its name.
Entry = dict[str, Floats]


def write_imatrix(
    path: Path, arrangement: Arrangement, findings: Findings, keys: Mapping[str, gguf.Value]
) -> None:
    arrays = {
        name + suffix: array
        for name, entry in _entries(arrangement, findings)
        for suffix, array in entry.items()
    }
    fields: dict[str, gguf.Value] = {
        Keys.General.TYPE: GGUFType.IMATRIX,
        **keys,
        imatrix.VERSION_KEY: imatrix.VERSION,
    }
    if embedding := embedding_in(arrangement.part.checkpoint.tensors):
        rows = rows_to_sample(embedding)
        width = embedding.shape[-1]
        sample = embedding.values(Reader(), range(rows.start * width, rows.stop * width))
        arrays[imatrix.EMBEDDING_SAMPLE] = sample.reshape(-1, width)
        fields[imatrix.FIRST_SAMPLE_ROW_KEY] = rows.start
    with path.open("wb") as file:
        specs = [Spec(name, "F32", array.shape) for name, array in arrays.items()]
        file.write(gguf.header(gguf.fields_of(fields), specs))
        for array in arrays.values():
            size = file.write(np.ascontiguousarray(array, "<f4").data)
            file.write(bytes(-size % gguf.ALIGNMENT))


def unreached_experts(file: Blob) -> dict[int, list[int]]:
    """Lists the experts that no token reached, by the number of their layer."""
    unreached: dict[int, set[int]] = defaultdict(set)
    for name, counts in gguf.read(file).tensors.items():
        if found := _EXPERTS_COUNTS.fullmatch(name):
            tokens = counts.values(Reader(), range(counts.count))
            unreached[int(found[1])].update(np.flatnonzero(tokens == 0).tolist())
    return {layer: sorted(experts) for layer, experts in sorted(unreached.items()) if experts}


class BlankImatrix(Blob):
    """Stands for a file that is yet to be measured, so that a job can be planned. All its sums are 1."""

    def __init__(self, name: str, arrangement: Arrangement, text_name: str) -> None:
        specs = [
            Spec(entry + imatrix.INPUT_SUMS, "F32", (*tensor.shape[:-2], tensor.shape[-1]))
            for entry, tensor in arrangement.tensors.items()
            if entry.startswith("blk.")
        ]
        # A GGUF repeats these, and so they count toward its size.
        keys = gguf.fields_of({Keys.IMatrix.DATASETS: [text_name], Keys.IMatrix.CHUNK_COUNT: 1})
        self._head = gguf.header(keys, specs)
        super().__init__(name, len(self._head) + sum(spec.size + gguf.ALIGNMENT for spec in specs))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        from_head = self._head[offset : offset + len(buffer)]
        ones = np.ones(len(buffer) // 4 + 2, "<f4").tobytes()[(offset + len(from_head)) % 4 :]
        buffer[:] = (from_head + ones)[: len(buffer)]


def _entries(arrangement: Arrangement, findings: Findings) -> Iterator[tuple[str, Entry]]:
    head = _head_entry(findings.head)
    yield HEAD_ENTRY, head
    for name in arrangement.tensors:
        saved = arrangement.saved_name(name)
        if saved in findings.lookups:
            # A tied embedding is rounded for its work as the head.
            is_head_too = findings.is_tied and name == EMBEDDING_ENTRY
            inputs = (imatrix.INPUT_SUMS, imatrix.COUNTS, imatrix.WEIGHTED_INPUT_SUMS) if is_head_too else ()
            sensitivity = np.array([[findings.lookups[saved]]], np.float32)
            yield name, {suffix: head[suffix] for suffix in inputs} | {imatrix.SENSITIVITY: sensitivity}
        elif saved in findings.matrices:
            yield (
                name,
                _stacked(
                    [_row_for(each, findings.matrices[each.saved]) for each in arrangement.matrices(name)]
                ),
            )


def _head_entry(head: Statistics) -> Entry:
    return {
        imatrix.INPUT_SUMS: head.inputs,
        imatrix.COUNTS: head.counts[:, None],
        imatrix.OUTPUT_SUMS: head.outputs,
        imatrix.WEIGHTED_INPUT_SUMS: head.weighted_inputs,
        imatrix.SENSITIVITY: head.sensitivities.sum(axis=1, keepdims=True),
    }


def _row_for(matrix: Matrix, measured: Statistics) -> Entry:
    """Gives one expert's row of each array.

    Latent attention has a matrix that llama.cpp applies from the other side. Its inputs there are in
    proportion to the gradients of its outputs here, and so each side takes the sums of what it was.
    """
    expert = matrix.expert

    def are_inputs(side: Side) -> bool:
        return side.are_saved_columns != measured.is_transposed

    def along(side: Side, inputs: Floats, outputs: Floats) -> Floats:
        return np.take((inputs if are_inputs(side) else outputs)[expert], side.places)

    outputs = matrix.rows if are_inputs(matrix.columns) else matrix.columns
    return {
        imatrix.INPUT_SUMS: along(matrix.columns, measured.inputs, measured.outputs),
        imatrix.COUNTS: measured.counts[expert, None],
        imatrix.OUTPUT_SUMS: along(matrix.rows, measured.inputs, measured.outputs),
        imatrix.WEIGHTED_INPUT_SUMS: along(
            matrix.columns, measured.weighted_inputs, measured.weighted_outputs
        ),
        imatrix.SENSITIVITY: measured.sensitivities[expert, outputs.places].sum(keepdims=True),
    }


def _stacked(rows: Sequence[Entry]) -> Entry:
    return {suffix: np.stack([row[suffix] for row in rows]) for suffix in rows[0]}
