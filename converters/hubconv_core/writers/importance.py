"""Finds each weight's entry in an importance matrix, and refuses a file that was made for another model.

The file has llama.cpp's names and layouts. The weights have those of transformers or of MLX.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from hubconv_core.errors import HubconvError, UsageError, some_of
from hubconv_core.formats.imatrix import MEASURE_THIS_MODEL, Importance, ImportanceMatrix, read_imatrix
from hubconv_core.models.imatrix_names import (
    CYCLED_HEADS,
    EMBEDDING_ENTRY,
    HEAD_ENTRIES,
    HEAD_ENTRY,
    CycledHeads,
    entries_for,
    own_entries_for,
)
from hubconv_core.models.language_blocks import BlockLayer, LanguageBlocks, find_language_blocks
from hubconv_core.models.settings import TEXT_CONFIG, TIE_FLAG, sub_config
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import joined, reordered
from hubconv_core.writers.measured_model import measured_depth, wrong_depth
from hubconv_core.writers.order import Order

# Where a config keeps its language model's settings.
_TEXT_SECTIONS = (TEXT_CONFIG, f"thinker_config.{TEXT_CONFIG}", "llm_config", "")


class Importances:
    """Gives the weights of one part their importance. Without `--imatrix`, no weight has one."""

    def __init__(self, order: Order, part: Part) -> None:
        self._lookup = None
        self._without_entry: dict[str, None] = {}
        self._is_used = False
        if not order.recipe.imatrix:
            return
        if order.recipe.scale_search is False:
            raise UsageError(
                Phrase("--imatrix guides the search for scales, and --scale-search is turned off."),
                Phrase("Leave --imatrix out, or leave the search on."),
            )
        self._lookup = _Lookup(read_imatrix(order.recipe.imatrix), part)

    def of(self, weight: Tensor) -> Importance | None:
        """Gives the importance of a matrix, or of a stack of experts."""
        if self._lookup is None:
            return None
        if sums := self._lookup.sums_for(weight, self._lookup.matrix.entries):
            self._is_used = True
            return Importance(sums)
        # Few files have the head, so its absence is not worth a note.
        if weight.name not in (self._lookup.blocks.head, self._lookup.blocks.embedding):
            self._without_entry[weight.name] = None
        return None

    def sensitivity_of(self, weight: Tensor) -> float:
        return self._lookup.sensitivity_of(weight) if self._lookup else 0.0

    def column_weights_of(self, weight: Tensor) -> Importance | None:
        """Gives the importance in which each token counts by its gradient, if the file has one."""
        if self._lookup is None or self._lookup.matrix.measurement is None:
            return None
        sums = self._lookup.sums_for(weight, self._lookup.matrix.measurement.weighted_input_sums)
        return Importance(sums) if sums else None

    def notes(self) -> list[str]:
        """Names the weights that had no entry, once all were asked for. It refuses a file that none used."""
        if self._lookup is None:
            return []
        name = self._lookup.matrix.name
        if not self._is_used:
            raise HubconvError(
                f"{name} has nothing for any layer of {self._lookup.label} that is quantized.",
                MEASURE_THIS_MODEL,
            )
        if not self._without_entry:
            return []
        return [f"{name} has nothing for {some_of(self._without_entry)}, which got the plain fit."]


def unusable_importance(order: Order) -> UsageError:
    """Words the refusal for a writer whose encoders take no importance."""
    return UsageError(
        Phrase(
            "{} for {} does not use an importance matrix, so --imatrix would do nothing.",
            order.target.name,
            order.loader,
        ),
        Phrase("Leave it out. It serves language models in GGUF, and for transformers, vLLM and MLX."),
    )


class _Lookup:
    def __init__(self, matrix: ImportanceMatrix, part: Part) -> None:
        self.matrix = matrix
        self.label = part.weights.label
        self.blocks = _language_blocks(part)
        self._configs = [sub_config(part.config, path) for path in _TEXT_SECTIONS]
        self._check_depth()

    def sums_for(self, weight: Tensor, entries: Mapping[str, Tensor]) -> Tensor | None:
        if self._is_head(weight.name):
            sums = next(filter(None, map(entries.get, HEAD_ENTRIES)), None)
            return self._sized(sums, weight, 1) if sums else None
        place = self.blocks.layer_of(weight.name)
        if place is None:
            return None
        for role in entries_for(place.layer):
            if sums := entries.get(f"blk.{place.block}.{role}.weight"):
                return self._arranged(sums, weight, place)
        return None

    def sensitivity_of(self, weight: Tensor) -> float:
        place = self.blocks.layer_of(weight.name)
        if place is None:
            uses = [HEAD_ENTRY] if self._is_head(weight.name) else []
            if weight.name == self.blocks.embedding:
                uses.append(EMBEDDING_ENTRY)
            return sum(map(self.matrix.sensitivity, uses))

        def of_role(role: str) -> float:
            return self.matrix.sensitivity(f"blk.{place.block}.{role}.weight")

        if own := sum(map(of_role, own_entries_for(place.layer))):
            return own
        # The file has it fused with others, or under another name.
        return next(filter(None, map(of_role, entries_for(place.layer))), 0.0)

    def _is_head(self, name: str) -> bool:
        if self.blocks.head:
            return name == self.blocks.head
        stated = [config[TIE_FLAG] for config in self._configs if TIE_FLAG in config]
        is_tied = not stated or any(stated)
        return is_tied and name == self.blocks.embedding

    def _arranged(self, sums: Tensor, weight: Tensor, place: BlockLayer) -> Tensor | None:
        """Gives the part of an entry that concerns the weight, in the order of its columns."""
        columns = weight.shape[-1]
        if place.expert is not None:
            experts = max(self.blocks.expert_counts.get(place.block, sums.count // columns), place.expert + 1)
            run = range(place.expert * columns, (place.expert + 1) * columns)
            return joined(sums.name, (columns,), [(self._sized(sums, weight, experts), run)])
        sums = self._sized(sums, weight, math.prod(weight.shape[:-2]))
        cycled = CYCLED_HEADS.get(place.layer)
        if cycled and self.blocks.has_layer(place.block, cycled.beside):
            return self._side_by_side(sums, cycled)
        return sums

    def _side_by_side(self, sums: Tensor, cycled: CycledHeads) -> Tensor | None:
        """Puts value heads back in transformers' order, or gives None if the config does not count them."""
        keys = self._count(cycled.key_heads)
        values = self._count(cycled.value_heads)
        if not keys or not values or values % keys or sums.count % values:
            return None
        return reordered(sums, sums.count // values, np.arange(values).reshape(-1, keys).T.ravel())

    def _sized(self, sums: Tensor, weight: Tensor, runs: int) -> Tensor:
        """Refuses an entry that does not have that many values for each of the weight's columns."""
        expected = max(runs, 1) * weight.shape[-1]
        if sums.count != expected:
            raise HubconvError(
                f"{self.matrix.name} has {sums.count:,} values for {weight.name} {list(weight.shape)}, "
                f"and not {expected:,}, so it was made for another model.",
                MEASURE_THIS_MODEL,
            )
        return sums

    def _check_depth(self) -> None:
        measured = measured_depth(self.matrix)
        # A checkpoint may hold more blocks than its config counts, which predict further tokens.
        stated = self._count("num_hidden_layers") or self.blocks.depth
        fewest, most = sorted((stated, self.blocks.depth))
        # No real model has a single block, so such a file is only incomplete.
        if measured > most or 1 < measured < fewest:
            raise wrong_depth(self.matrix, self.label, stated)

    def _count(self, key: str) -> int | None:
        value = next((config[key] for config in self._configs if key in config), None)
        return value if type(value) is int and value > 0 else None


def language_blocks_of(part: Part) -> LanguageBlocks | None:
    if part.match.is_denoiser:
        return None
    return find_language_blocks(part.checkpoint.tensors, set(_tower_tensors(part)))


def _language_blocks(part: Part) -> LanguageBlocks:
    blocks = language_blocks_of(part)
    if blocks is None:
        raise HubconvError(
            f"An importance matrix measures a language model's blocks, and hubconv finds none in "
            f"{part.weights.label}.",
            Phrase("Leave --imatrix out."),
        )
    return blocks


def _tower_tensors(part: Part) -> Iterator[str]:
    for placed in part.placement.sections if part.placement else ():
        if placed.is_tower:
            yield from (name for names in placed.names.values() for name in names)
