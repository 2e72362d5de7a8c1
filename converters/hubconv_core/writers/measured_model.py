"""Tells whether a file from `hubconv imatrix` was measured on this model, or on another of its shape."""

import re
from collections.abc import Mapping

import numpy as np

from hubconv_core.errors import HubconvError
from hubconv_core.formats.imatrix import MEASURE_THIS_MODEL, ImportanceMatrix
from hubconv_core.models.imatrix_names import EMBEDDING_ENTRY, EXTRA_BLOCK_ROLE
from hubconv_core.models.language_blocks import find_language_blocks
from hubconv_core.source.model import Part
from hubconv_core.tensor import Reader, Tensor
from hubconv_core.units import counted

_ENTRY = re.compile(r"blk\.([0-9]{1,9})\.(.+)")
_SAMPLE_ROWS = 4
# Past the special and byte tokens, some of which are never trained.
_FIRST_SAMPLE_ROW = 1000
# A fine-tune or a quantized copy is far above this, and a model that was trained apart is near 0.
_LEAST_COSINE = 0.5


def measured_depth(matrix: ImportanceMatrix) -> int:
    entries = [(int(found[1]), found[2]) for name in matrix.entries if (found := _ENTRY.fullmatch(name))]
    extra = {block for block, role in entries if role.startswith(EXTRA_BLOCK_ROLE)}
    return 1 + max((block for block, _ in entries if block not in extra), default=-1)


def wrong_depth(matrix: ImportanceMatrix, label: str, layers: int) -> HubconvError:
    return HubconvError(
        f"{matrix.name} measures {counted(measured_depth(matrix), 'layer')} and {label} has {layers:,}, "
        "so it was made for another model.",
        MEASURE_THIS_MODEL,
    )


def check_block_count(matrix: ImportanceMatrix, part: Part) -> None:
    """Compares the number of layers with that in the keys of a GGUF."""
    from gguf import Keys

    from hubconv_core.formats.gguf_keys import StoredKeys

    keys = StoredKeys(part.checkpoint.fields)
    layers = keys.count(Keys.LLM.BLOCK_COUNT) - keys.count(Keys.LLM.NEXTN_PREDICT_LAYERS)
    if matrix.measurement and layers and measured_depth(matrix) != layers:
        raise wrong_depth(matrix, part.weights.label, layers)


def embedding_in(tensors: Mapping[str, Tensor]) -> Tensor | None:
    """Finds the embedding under llama.cpp's name or transformers'. Both hold the same values."""
    if EMBEDDING_ENTRY in tensors:
        return tensors[EMBEDDING_ENTRY]
    blocks = find_language_blocks(tensors, ())
    return tensors[blocks.embedding] if blocks and blocks.embedding else None


def rows_to_sample(embedding: Tensor) -> range:
    rows = embedding.shape[0]
    first = min(_FIRST_SAMPLE_ROW, rows // 2)
    return range(first, min(first + _SAMPLE_ROWS, rows))


def check_embedding(matrix: ImportanceMatrix, part: Part) -> None:
    """Compares the file's sample of the embedding with the model's own rows. It reads those rows."""
    sample = matrix.measurement and matrix.measurement.embedding_sample
    embedding = embedding_in(part.checkpoint.tensors)
    if not matrix.measurement or not sample or not sample.count or not embedding:
        return
    start = matrix.measurement.first_sample_row * sample.shape[-1]
    if embedding.shape[1:] == sample.shape[1:] and start + sample.count <= embedding.count:
        measured = sample.values(Reader(), range(sample.count))
        own = embedding.values(Reader(), range(start, start + sample.count))
        if measured @ own >= _LEAST_COSINE * np.linalg.norm(measured) * np.linalg.norm(own):
            return
    raise HubconvError(
        f"{matrix.name} was made for another model: its embedding is not that of {part.weights.label}.",
        MEASURE_THIS_MODEL,
    )
