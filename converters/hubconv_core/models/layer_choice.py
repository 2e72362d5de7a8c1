"""Decides from a blueprint which of a model's matrices to quantize."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

from hubconv_core.models.blueprint import Role, Slot
from hubconv_core.models.family import CONVOLUTION, ROUTER, catalogue_family
from hubconv_core.models.placement import Place, Placement
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Spec

# These could be smaller, but transformers reads no scale for them.
FUSED_EXPERTS = "fused experts, which take no scale"
REARRANGED = "rearranged as it is loaded, so it takes no scale"
CONV1D = "Conv1D, which is stored transposed and takes no scale"
NOT_LINEAR = "not a Linear layer"
EMBEDDING = "embedding"
SENSITIVE = "kept precise by diffusers"
_OUTSIDE_BLOCKS = "input or output layer"
UNSCALABLE = (FUSED_EXPERTS, REARRANGED, CONV1D, NOT_LINEAR)
# A Sequential's layers have numbers too, but no name after the number.
_IN_A_BLOCK = re.compile(r"#\.[^.]+\.")
# diffusers' own FeedForward numbers its layers, and has names after the number.
_FEED_FORWARD_LAYER = re.compile(r"\bnet\.#")
_NAMED_LIKE_A_ROUTER = re.compile(r"(gate|gating|router)[^.]{0,40}\.weight$")


class LayerChoice:
    def __init__(self, placement: Placement, tensors: Mapping[str, Spec]) -> None:
        self._placement = placement
        self._tensors = tensors

    def reason_to_keep(self, tensor: Spec, place: Place) -> str | None:
        """Says why a tensor with two or more dimensions must stay. Returns None for a weight to quantize."""
        role = place.slot.role
        loaded = place.slot.loads_as or (place.pattern,)
        if reason := catalogue_family().reason_by_name(tensor.name):
            return reason
        # Some embeddings are saved in pieces.
        if place.placed.section.slots.get(loaded[0], place.slot).role is Role.EMBEDDING:
            return EMBEDDING
        if place.placed.is_tower and self._towers_are_minor:
            return "vision or audio tower"
        if _is_fused_experts(tensor, place.slot, loaded[0]):
            return FUSED_EXPERTS
        if len(tensor.shape) > 2 and ".weight" in tensor.name:
            return CONVOLUTION
        if place.placed.section.is_head:
            return "output head"
        if not all(map(_IN_A_BLOCK.search, (place.pattern, *loaded))):
            return _OUTSIDE_BLOCKS
        if role is Role.REARRANGED:
            return REARRANGED
        if role is Role.CONV1D:
            return CONV1D
        if role is not Role.LINEAR or not tensor.name.endswith(".weight"):
            return NOT_LINEAR
        if place.slot.is_tied:
            return "shared by several layers"
        return None if len(tensor.shape) == 2 and tensor.shape[1] <= MAX_ROW_ELEMENTS else "rows too long"

    @cached_property
    def _towers_are_minor(self) -> bool:
        """Tells whether the language model is the larger part. In many speech models it is not."""
        counts: Counter[bool] = Counter()
        for placed in self._placement.sections:
            for pattern, names in placed.names.items():
                if placed.section.slots[pattern].role in (Role.LINEAR, Role.EXPERTS) and "#" in pattern:
                    counts[placed.is_tower] += sum(self._tensors[name].count for name in names)
        return counts[True] <= counts[False]


class DenoiserLayerChoice:
    """Follows diffusers, and judges only what it leaves unsaid: which layers are routers."""

    def __init__(self, sensitive: Sequence[str], neighbours: "Neighbours") -> None:
        self._sensitive = re.compile("|".join(sensitive) or "(?!)")
        self._neighbours = neighbours

    def reason_to_keep(self, tensor: Spec, place: Place) -> str | None:
        """Says why a tensor with two or more dimensions must stay. Returns None for a weight to quantize."""
        role = place.slot.role
        if role is Role.EMBEDDING:
            return EMBEDDING
        if len(tensor.shape) > 2 and role in (Role.CONVOLUTION, Role.LINEAR):
            return CONVOLUTION
        if len(tensor.shape) == 3 and "experts." in place.pattern:
            return FUSED_EXPERTS
        if role is not Role.LINEAR:
            return NOT_LINEAR
        if not _IN_A_BLOCK.search(_FEED_FORWARD_LAYER.sub("net", place.pattern)):
            return _OUTSIDE_BLOCKS
        if self._is_sensitive(tensor.name.removeprefix(place.placed.prefix)):
            return SENSITIVE
        if self._is_router(tensor):
            return ROUTER
        return None if tensor.shape[1] <= MAX_ROW_ELEMENTS else "rows too long"

    def _is_sensitive(self, name: str) -> bool:
        """Tries each module on the way to the tensor, as diffusers' layerwise casting does."""
        ends = (position for position, letter in enumerate(name) if letter == ".")
        return any(self._sensitive.search(name[:end]) for end in ends)

    def _is_router(self, tensor: Spec) -> bool:
        rows, columns = tensor.shape
        if rows >= columns or not _NAMED_LIKE_A_ROUTER.search(tensor.name):
            return False
        return self._neighbours.as_wide_as(tensor) is None


class Neighbours:
    """Tells an MLP's or attention's gate from a router: only the gate has a layer of its size beside it."""

    def __init__(self, tensors: Mapping[str, Spec]) -> None:
        self._tensors = tensors

    def as_wide_as(self, gate: Spec) -> Spec | None:
        """Finds another layer of the gate's module that has the same two sides, in either order."""
        return self._by_module_and_sides.get(_module_and_sides(gate))

    @cached_property
    def _by_module_and_sides(self) -> dict[tuple[str, frozenset[int]], Spec]:
        matrices = (each for each in self._tensors.values() if len(each.shape) == 2)
        weights = (each for each in matrices if each.name.endswith(".weight"))
        return {
            _module_and_sides(each): each for each in weights if not _NAMED_LIKE_A_ROUTER.search(each.name)
        }


def _module_and_sides(weight: Spec) -> tuple[str, frozenset[int]]:
    layer = weight.name.removesuffix(".weight")
    return layer.rpartition(".")[0], frozenset(weight.shape)


def _is_fused_experts(tensor: Spec, slot: Slot, loaded_name: str) -> bool:
    if slot.role not in (Role.OTHER, Role.REARRANGED) or "bias" in loaded_name:
        return slot.role is Role.EXPERTS
    has_one_for_each = len(tensor.shape) == 3 and "experts" in str(slot.shape[:1])
    return has_one_for_each or "experts." in loaded_name
