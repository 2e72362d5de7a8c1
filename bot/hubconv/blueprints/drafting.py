"""Turns observations of a model into a section of its blueprint."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from hubconv.blueprints.observation import Owned, Owner, Seen
from hubconv_core.models.blueprint import (
    ALWAYS,
    ONLY_BLOCK,
    Formula,
    Group,
    Role,
    Section,
    Slot,
    numbers_in,
    pattern_of,
    with_numbers,
)

Numbers = frozenset[tuple[int, ...]]


class Explainer(Protocol):
    """Finds the rule behind what was seen. Each mapping has the position of an observation as its key."""

    def size(self, seen: Mapping[int, int]) -> Formula: ...

    def condition(self, is_there: Mapping[int, bool]) -> str | None: ...


class AsSeen:
    """Explains everything by the one model that was seen."""

    def size(self, seen: Mapping[int, int]) -> Formula:
        return str(seen[0])

    def condition(self, is_there: Mapping[int, bool]) -> str | None:
        return ALWAYS


@dataclass
class _Sightings:
    """One pattern's tensors across the observations."""

    tensors: dict[int, list[Seen]] = field(default_factory=lambda: defaultdict(list))
    loads_as: set[str] = field(default_factory=set)


def draft_section(owner: Owner, observed: Sequence[Owned], explainer: Explainer) -> Section:
    patterns: dict[str, _Sightings] = defaultdict(_Sightings)
    # A blueprint cannot tell which saved tensor gives these, since the loader numbers them anew.
    untraceable: set[str] = set()
    for position, owned in enumerate(observed):
        for name, seen in owned.tensors.items():
            sightings = patterns[pattern_of(name)]
            sightings.tensors[position].append(seen)
            for loaded in seen.loads_as:
                if _keeps_its_numbers(name, loaded):
                    sightings.loads_as.add(pattern_of(loaded))
                else:
                    untraceable.add(pattern_of(loaded))
    return Section(
        config=owner.config,
        model_type=owner.model_type,
        module=owner.module,
        prefixes=tuple(sorted(set().union(*(owned.prefixes for owned in observed)))),
        is_head=owner.is_head,
        is_tower=owner.is_tower,
        slots={pattern: _slot(pattern, patterns[pattern], explainer) for pattern in sorted(patterns)},
        groups=tuple(_groups(observed, untraceable, explainer)),
    )


def _keeps_its_numbers(saved: str, loaded: str) -> bool:
    numbers = numbers_in(saved)
    return len(numbers) >= len(numbers_in(loaded)) and with_numbers(pattern_of(loaded), numbers) == loaded


def _slot(pattern: str, sightings: _Sightings, explainer: Explainer) -> Slot:
    everywhere = [seen for tensors in sightings.tensors.values() for seen in tensors]
    # In a Sequential, one pattern stands for a norm's vector as well as for a Linear layer's matrix.
    roles = {seen.role for seen in everywhere if len(seen.shape) != 1}
    # A checkpoint's own shape tells whether a layer that can be either is a convolution.
    if Role.LINEAR in roles:
        roles.discard(Role.CONVOLUTION)
    ranks = {len(seen.shape) for seen in everywhere}
    shape = []
    for axis in range(ranks.pop() if len(ranks) == 1 else 0):
        sides = {
            position: {seen.shape[axis] for seen in each} for position, each in sightings.tensors.items()
        }
        shape.append(_size(sides, explainer))
    return Slot(
        role=roles.pop() if len(roles) == 1 else Role.OTHER,
        shape=tuple(shape) if any(shape) else (),
        loads_as=() if sightings.loads_as == {pattern} else tuple(sorted(sightings.loads_as)),
        is_tied=any(seen.is_tied for seen in everywhere),
    )


def _size(sizes: Mapping[int, set[int]], explainer: Explainer) -> Formula:
    """Explains a size that is the same throughout each observation."""
    if any(len(each) != 1 for each in sizes.values()):
        return None
    return explainer.size({position: min(each) for position, each in sizes.items()})


def _groups(observed: Sequence[Owned], untraceable: set[str], explainer: Explainer) -> Iterable[Group]:
    needed: dict[str, list[set[tuple[int, ...]]]] = defaultdict(lambda: [set() for _ in observed])
    for position, owned in enumerate(observed):
        for name in owned.needed:
            needed[pattern_of(name)][position].add(numbers_in(name))
    together: dict[tuple[str, tuple[Numbers, ...]], list[str]] = defaultdict(list)
    for pattern in sorted(needed.keys() - untraceable):
        blocks = pattern[: pattern.rfind("#") + 1]
        together[blocks, tuple(map(frozenset, needed[pattern]))].append(pattern)
    for (blocks, numbers), names in together.items():
        yield Group(
            names=tuple(names),
            counts=tuple(_count(numbers, level, explainer) for level in range(blocks.count("#"))),
            when=explainer.condition({position: bool(each) for position, each in enumerate(numbers)}),
        )


def _count(observed: Sequence[Numbers], level: int, explainer: Explainer) -> Formula:
    """Explains which blocks one `#` stands for, if the tensors are in every one or in a single one."""
    everywhere = {each[level] for numbers in observed for each in numbers}
    if len(everywhere) == 1 and observed[0]:
        return f"{ONLY_BLOCK}{everywhere.pop()}"
    counts: dict[int, set[int]] = defaultdict(set)
    for position, numbers in enumerate(observed):
        below: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for each in numbers:
            below[each[:level]].add(each[level])
        for found in below.values():
            if found != set(range(len(found))):
                return None
            counts[position].add(len(found))
    return _size(counts, explainer)
