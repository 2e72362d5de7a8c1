"""Experts and other tensors that transformers joins as it loads them, which limits how they are stored."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.models.blueprint import Role
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.tensor import Spec

_EXPERT = re.compile(r"(.*\.experts)\.")


def stack_of(part: Part, tensor: Spec) -> str | None:
    """Names the module whose experts this matrix is stacked with, if it is."""
    found = _EXPERT.match(tensor.name)
    if not found or len(tensor.shape) < 2:
        return None
    place = part.placement.place_of(tensor.name) if part.placement else None
    if place:
        # Some models keep a module for each expert. The others' loaded names lack the expert's number.
        is_stacked = any(loaded.count("#") < place.pattern.count("#") for loaded in place.slot.loads_as)
    else:
        is_stacked = not part.has_transposed_experts
    return found[1] if is_stacked else None


def has_quantized_stacks(part: Part, items: Sequence[Item]) -> bool:
    return any(stack_of(part, item.tensor) for item in items if not item.kept)


def partly_kept_stacks(part: Part, items: Sequence[Item]) -> Iterator[HubconvError]:
    """Yields a refusal if a layer has both kept and quantized experts."""
    kept = {stack_of(part, item.tensor) for item in items if item.kept} - {None}
    for item in items if kept else ():
        if not item.kept and (stack := stack_of(part, item.tensor)) in kept:
            yield HubconvError(
                f"Only part of {stack} would be quantized, but the loader stacks a layer's experts into "
                "one tensor.",
                Phrase("Keep all of them (--keep={}) or none.", stack),
            )
            return


def kept_joined_tensors(part: Part, items: Sequence[Item], target: str) -> Iterator[HubconvError]:
    """Yields a refusal of kept tensors that are joined on load. transformers drops them among packed ones."""
    sources: Counter[str] = Counter()
    kept = [item.tensor for item in items if item.kept and item.tensor.name.endswith(".weight")]
    for tensor in kept:
        place = part.placement.place_of(tensor.name) if part.placement else None
        if stack := stack_of(part, tensor):
            sources[stack] += 1
        elif place and place.slot.role is Role.REARRANGED:
            sources.update(place.loaded_paths(tensor.name))
    if joined := [name for name, count in sources.items() if count > 1]:
        yield HubconvError(
            f"transformers cannot load {some_of(joined)} unquantized in {target}, since it joins several "
            "tensors into each.",
            Phrase("Use --to=fp8."),
        )
