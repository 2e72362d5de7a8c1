"""Settles whether the output has a head of its own, or MLX takes the embedding for it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hubconv_core.dtypes import Bytes, to_float32
from hubconv_core.errors import HubconvError
from hubconv_core.models.mlx_types import MlxType
from hubconv_core.models.settings import TIE_FLAG
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Part
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Computed, Reader, Tensor
from hubconv_core.tensor_views import Run

_ALWAYS_TIED = ("always", "twice")


class _EqualToHead(Computed):
    """An embedding that stands for the head too. It fails if a row differs, such as a new token's."""

    def __init__(self, embedding: Tensor, head: Tensor, error: HubconvError) -> None:
        self._embedding = embedding
        self._head = head
        self._error = error
        self.dtype = embedding.read_dtype

    def settings(self) -> Sequence[object]:
        return "equal to head", self._embedding, self._head

    def inputs(self, elements: range) -> Iterator[Run]:
        yield self._embedding, elements
        yield self._head, elements

    def read(self, reader: Reader, elements: range) -> Bytes:
        raw = self._embedding.read(reader, elements)
        if not np.array_equal(
            to_float32(raw, self.dtype), self._head.values(reader, elements), equal_nan=True
        ):
            raise self._error
        return raw


def with_head_settled(
    tensors: Mapping[str, Tensor], rules: MlxType, part: Part, settings: Mapping[str, Any], notes: list[str]
) -> tuple[dict[str, Tensor], bool]:
    """Gives the tensors with one matrix or two, as MLX needs, and whether they are tied."""
    result = dict(tensors)
    embedding = result.get(rules.embedding)
    head = result.get(rules.head)
    # A wrapper and its language model may each state the flag.
    outer = {**rules.other_defaults.get("", {}), **part.config}
    is_tied = bool(settings.get(TIE_FLAG) or outer.get(TIE_FLAG))
    if embedding and head:
        could_tie = is_tied or rules.ties in _ALWAYS_TIED
        if not could_tie or not _look_equal(embedding, head):
            if rules.ties in _ALWAYS_TIED:
                raise _differing_error(part, rules)
            # transformers goes by the wrapper's flag.
            if outer.get(TIE_FLAG, is_tied):
                notes.append(
                    "config.json ties the head to the embedding, but they differ, so both were kept."
                )
            return result, False
        embedding = replace(embedding, computed=_EqualToHead(embedding, head, _differing_error(part, rules)))
    shared = embedding or head
    if not shared or not (is_tied or (embedding and head)):
        # A config that states no sizes implies no tensor, here as in the check of the source.
        if "vocab_size" not in settings:
            return result, head is None
        raise HubconvError(
            f"{part.weights.label} has nothing for {rules.head if embedding else rules.embedding}, which MLX "
            "needs to generate text.",
            Phrase("Convert the whole model, with its head. For a bare one, use --for=transformers."),
        )
    result[rules.embedding] = replace(shared, name=rules.embedding)
    if rules.ties == "never":
        result[rules.head] = replace(shared, name=rules.head)
        return result, False
    result.pop(rules.head, None)
    return result, True


def _differing_error(part: Part, rules: MlxType) -> HubconvError:
    if rules.ties in _ALWAYS_TIED:
        return HubconvError(
            f"{part.weights.label} has a head of its own, and MLX's {part.config['model_type']} always takes "
            "the embedding for the head.",
            Phrase("Use --to=gguf, or --for=transformers."),
        )
    return HubconvError(
        f"The config.json of {part.weights.label} ties the head to the embedding, but some rows differ.",
        f"In a copy of the model, set {TIE_FLAG} to false.",
    )


def _look_equal(embedding: Tensor, head: Tensor) -> bool:
    """Compares three rows, since most training changes every row. transformers ties no unequal matrices."""
    if embedding.shape != head.shape or len(head.shape) != 2 or not head.count:
        return False
    rows, columns = head.shape
    readers = Reader(), Reader()
    for row in {0, rows // 2, rows - 1}:
        elements = range(row * columns, row * columns + min(columns, MAX_ROW_ELEMENTS))
        if not np.array_equal(embedding.values(readers[0], elements), head.values(readers[1], elements)):
            return False
    return True
