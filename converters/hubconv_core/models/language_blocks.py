"""Finds the language model among a checkpoint's tensors, whatever wraps it and whatever towers it has."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from hubconv_core.tensor import Spec

_IN_BLOCK = re.compile(r"((?:[^.]+\.)*?)(layers|h|blocks)\.([0-9]{1,4})\.(.+?)(?:\.weight)?")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)[0-9]{1,4}(?=\.)")
_USUAL_PREFIX = re.compile(
    r"(?:(?:model|language_model|text_model|thinker|llm|transformer|gpt_neox|backbone)\.)*"
)
_EMBEDDINGS = ("embed_tokens", "tok_embeddings", "word_embeddings", "embed_in", "wte", "embeddings")
_HEADS = ("lm_head", "embed_out", "output")


@dataclass(frozen=True, slots=True)
class BlockLayer:
    block: int
    # Its name within the block, without `.weight`. The number of any expert in it is replaced by 0.
    layer: str
    # Set for one expert's matrix, and not for a stack of them.
    expert: int | None


@dataclass(frozen=True)
class LanguageBlocks:
    tensors: Mapping[str, Spec]
    # Such as `model.language_model.` and `layers`.
    prefix: str
    label: str

    def layer_of(self, name: str) -> BlockLayer | None:
        """Places a tensor in its block. One of another stack, such as a vision tower's, gets no place."""
        found = _IN_BLOCK.fullmatch(name)
        if not found or (found[1], found[2]) != (self.prefix, self.label):
            return None
        expert = _EXPERT_NUMBER.search(found[4])
        layer = _EXPERT_NUMBER.sub("0", found[4])
        return BlockLayer(int(found[3]), layer, int(expert[0]) if expert else None)

    def has_layer(self, block: int, layer: str) -> bool:
        return f"{self.prefix}{self.label}.{block}.{layer}.weight" in self.tensors

    @cached_property
    def depth(self) -> int:
        """Gives the number of blocks, up to the last that has a matrix."""
        return 1 + max(place.block for place, _ in self._matrices)

    @cached_property
    def expert_counts(self) -> Mapping[int, int]:
        """Gives the number of experts in each block that has any, whether they are stacked or not."""
        counts: dict[int, int] = defaultdict(int)
        for place, tensor in self._matrices:
            if place.expert is not None:
                counts[place.block] = max(counts[place.block], place.expert + 1)
            elif "experts." in place.layer and len(tensor.shape) == 3:
                counts[place.block] = tensor.shape[0]
        return dict(counts)

    @cached_property
    def embedding(self) -> str | None:
        return _embedding_under(self.prefix, self.tensors)

    @cached_property
    def head(self) -> str | None:
        """Names the head, which lies beside the blocks or in one of the modules that wrap them."""
        words = self.prefix.split(".")[:-1]
        names = (
            ".".join([*words[:length], head, "weight"])
            for length in range(len(words), -1, -1)
            for head in _HEADS
        )
        return next((name for name in names if name in self.tensors), None)

    @cached_property
    def _matrices(self) -> list[tuple[BlockLayer, Spec]]:
        matrices = (tensor for tensor in self.tensors.values() if len(tensor.shape) > 1)
        return [(place, tensor) for tensor in matrices if (place := self.layer_of(tensor.name))]


def find_language_blocks(tensors: Mapping[str, Spec], towers: Collection[str]) -> LanguageBlocks | None:
    """Chooses among the stacks of numbered blocks, or gives None if none is surely the language model.

    `towers` names the tensors that are known to belong to another model.
    """
    matrices = (name for name, tensor in tensors.items() if len(tensor.shape) > 1 and name not in towers)
    stacks = {(found[1], found[2]) for name in matrices if (found := _IN_BLOCK.fullmatch(name))}
    usual = {stack for stack in stacks if _USUAL_PREFIX.fullmatch(stack[0])}
    with_embedding = {stack for stack in stacks if _embedding_under(stack[0], tensors)}
    best = (usual & with_embedding) or usual or with_embedding
    return LanguageBlocks(tensors, *best.pop()) if len(best) == 1 else None


def _embedding_under(prefix: str, names: Collection[str]) -> str | None:
    return next((name for each in _EMBEDDINGS if (name := f"{prefix}{each}.weight") in names), None)
