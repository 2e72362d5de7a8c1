"""Decides from a blueprint which of a model's matrices to quantize."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from hubconv_core.models.blueprint import Role, Slot
from hubconv_core.models.family import CONVOLUTION, catalogue_family
from hubconv_core.models.placement import Place, Placement
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Spec

# These could be smaller, but transformers reads no scale for them.
FUSED_EXPERTS = "fused experts, which take no scale"
REARRANGED = "rearranged as it is loaded, so it takes no scale"
CONV1D = "Conv1D, which is stored transposed and takes no scale"
NOT_LINEAR = "not a Linear layer"
UNSCALABLE = (FUSED_EXPERTS, REARRANGED, CONV1D, NOT_LINEAR)
# A Sequential's layers have numbers too, but no name after the number.
_IN_A_BLOCK = re.compile(r"#\.[^.]+\.")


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
            return "embedding"
        if place.placed.is_tower and self._towers_are_minor:
            return "vision or audio tower"
        if _is_fused_experts(tensor, place.slot, loaded[0]):
            return FUSED_EXPERTS
        if len(tensor.shape) > 2 and ".weight" in tensor.name:
            return CONVOLUTION
        if place.placed.section.is_head:
            return "output head"
        if not all(map(_IN_A_BLOCK.search, (place.pattern, *loaded))):
            return "input or output layer"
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


def _is_fused_experts(tensor: Spec, slot: Slot, loaded_name: str) -> bool:
    if slot.role not in (Role.OTHER, Role.REARRANGED) or "bias" in loaded_name:
        return slot.role is Role.EXPERTS
    has_one_for_each = len(tensor.shape) == 3 and "experts" in str(slot.shape[:1])
    return has_one_for_each or "experts." in loaded_name
