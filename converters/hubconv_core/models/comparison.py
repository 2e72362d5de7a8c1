"""Compares a checkpoint's tensors with those that its config implies."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import islice

from hubconv_core.globs import Globs
from hubconv_core.models.blueprint import ALWAYS, ONLY_BLOCK, Formula, Group, Role, numbers_in, with_numbers
from hubconv_core.models.placement import Placed, Placement
from hubconv_core.models.settings import TIE_FLAG, keys_in
from hubconv_core.tensor import Spec
from hubconv_core.units import counted

Numbers = tuple[int, ...]
MAX_MISSING = 10_000
# Only training uses these, and released checkpoints often lack them.
_FOR_TRAINING = Globs(["*masked_spec_embed", "*mask_token"])
# Only a task head uses it.
_POOLER = Globs(["*pooler"])
# Constants that older versions saved, and layers that only a server's speculative decoding runs.
_HARMLESS = Globs(
    [
        "*inv_freq",
        "*position_ids",
        "*masked_bias",
        "*attention.bias",
        "*attn.bias",
        "*_float_tensor",
        "*num_batches_tracked",
        "*mtp*",
    ]
)


@dataclass
class Differences:
    # These make the model compute garbage, or fail to load.
    missing: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    # A prefix that transformers does not look under.
    stray_prefix: str = ""
    # These change what it can do. The towers are given by their paths.
    absent_towers: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    @property
    def are_faults(self) -> bool:
        return bool(self.missing or self.misshapen or self.stray_prefix)


def compare(placement: Placement, tensors: Mapping[str, Spec]) -> Differences:
    """Finds nothing if the config states none of the model's sizes, since it then implies nothing."""
    found = Differences()
    expected = [each for each in placement.sections if each.is_expected]
    if not any(map(_has_stated_size, expected)):
        return found
    found.stray_prefix = stray_prefix(placement)
    checked = [
        each for each in expected if each.is_known and (not each.section.config or _has_stated_size(each))
    ]
    found.absent_towers = [
        each.module for each in checked if each.is_tower and not each.names and _is_built(each)
    ]
    lacks_a_tower = any(each.is_tower and not each.names for each in expected)
    for placed in checked:
        # What joins a tower to the language model goes with it.
        went_with_tower = lacks_a_tower and not placed.names and not placed.section.is_head
        if not went_with_tower:
            _SectionCheck(placed, placement, found).run(tensors)
    unknown = tuple(prefix for each in expected if not each.is_known for prefix in each.prefixes)
    dropped = re.compile("|".join(placement.blueprint.unused) or "(?!)")
    found.unused = [
        name
        for name in (*found.unused, *placement.unplaced)
        if not name.startswith(unknown) and not _HARMLESS.match(name) and not dropped.search(name[:300])
    ]
    return found


def stray_prefix(placement: Placement) -> str:
    """Gives what stands before the model's own names, if transformers would not find them under it."""
    main = placement.main
    if not main.names or not placement.knows_class or main.prefix in main.prefixes:
        return ""
    endings = [each for each in main.prefixes if f".{main.prefix}".endswith(f".{each}")]
    return main.prefix.removesuffix(max(endings, key=len, default=""))


def _is_built(placed: Placed) -> bool:
    return any(placed.settings.holds(group.when) for group in placed.section.groups)


def _has_stated_size(placed: Placed) -> bool:
    sizes = (size for slot in placed.section.slots.values() for size in slot.shape)
    return any(placed.settings.size(size) for size in sizes)


class _SectionCheck:
    def __init__(self, placed: Placed, placement: Placement, found: Differences) -> None:
        self._placed = placed
        self._placement = placement
        self._found = found
        self._slots = placed.section.slots
        self._settings = placed.settings
        # For each pattern of the loaded model: the blocks that have it, each with a saved tensor.
        self._present: dict[str, dict[Numbers, str]] = defaultdict(dict)

    def run(self, tensors: Mapping[str, Spec]) -> None:
        single_experts: dict[str, set[Numbers]] = {}
        for pattern, names in self._placed.names.items():
            self._check_shapes(pattern, [tensors[name] for name in names])
            numbers = [numbers_in(name) for name in names]
            for loaded in self._slots[pattern].loads_as or (pattern,):
                levels = loaded.count("#")
                self._present[loaded].update(zip((each[:levels] for each in numbers), names, strict=True))
            if self._fused_pattern(pattern):
                single_experts[pattern] = set(numbers)
        for group in self._placed.section.groups:
            self._check_group(group)
        self._check_experts(single_experts)

    def _check_shapes(self, pattern: str, tensors: Sequence[Spec]) -> None:
        formulas = self._slots[pattern].shape
        sizes = [self._settings.size(formula) for formula in formulas]
        if not any(sizes):
            return
        is_convolution = self._slots[pattern].role is Role.CONVOLUTION
        for shape, tensor in {each.shape: each for each in reversed(tensors)}.items():
            # A setting such as the length of `patch_size` can decide whether a kernel is 2-D or 3-D.
            if is_convolution and len(shape) > 2 and len(shape) != len(sizes):
                continue
            if len(shape) != len(sizes):
                implied = counted(len(sizes), "dimension")
            elif wrong := [axis for axis, size in enumerate(sizes) if size not in (None, shape[axis])]:
                keys = dict.fromkeys(key for axis in wrong for key in keys_in(str(formulas[axis])))
                implied = str([size or side for size, side in zip(sizes, shape, strict=True)])
                implied += f" by {' and '.join(keys)}" if keys else ""
            else:
                continue
            self._found.misshapen.append(f"{tensor.name} is {list(shape)}, where it implies {implied}")

    def _check_group(self, group: Group) -> None:
        blocks = {numbers for name in group.names for numbers in self._present[name]}
        holds = self._settings.holds(group.when)
        if holds is False:
            if TIE_FLAG not in str(group.when):
                self._found.unused += [
                    saved for name in group.names for saved in self._present[name].values()
                ]
            return
        if not holds and not blocks:
            return
        needed = list(islice(self._blocks(group.counts, blocks), MAX_MISSING + len(blocks)))
        if holds and group.when != ALWAYS and not needed:
            needed = [(0,) * len(group.counts)]
        for name in group.names:
            lacking = [numbers for numbers in needed if numbers not in self._present[name]]
            if lacking and not self._may_lack(name):
                self._found.missing += [self._saved_name(name, numbers) for numbers in lacking]
        self._note_further_blocks(group)

    def _blocks(self, counts: Sequence[Formula], found: Set[Numbers]) -> Iterator[Numbers]:
        """Yields the blocks that need a group's tensors. Without a count, those that have any do."""
        if not counts:
            yield ()
            return
        below: dict[int, set[Numbers]] = defaultdict(set)
        for numbers in found:
            below[numbers[0]].add(numbers[1:])
        for number in self._numbers(counts[0], sorted(below)):
            for rest in self._blocks(counts[1:], below[number]):
                yield number, *rest

    def _numbers(self, count: Formula, found: Sequence[int]) -> Sequence[int]:
        if count and count.startswith(ONLY_BLOCK):
            return [int(count.removeprefix(ONLY_BLOCK))]
        size = self._settings.size(count)
        return range(min(size, len(found) + MAX_MISSING)) if size else found

    def _note_further_blocks(self, group: Group) -> None:
        first = group.counts[0] if group.counts else None
        count = None if not first or first.startswith(ONLY_BLOCK) else self._settings.size(first)
        if not count:
            return
        count += self._settings.size("num_nextn_predict_layers") or 0
        for name in group.names:
            self._found.unused += [
                saved for numbers, saved in self._present[name].items() if numbers[0] >= count
            ]

    def _may_lack(self, pattern: str) -> bool:
        if _FOR_TRAINING.match(pattern):
            return True
        sections = self._placement.sections
        has_head = any(each.is_expected and each.section.is_head for each in sections)
        if _POOLER.match(pattern) and (not has_head or self._placed.section.config):
            return True
        # The loader ties in either direction, so any one of the tied tensors will do.
        if not self._slots[pattern].is_tied or self._settings.holds(TIE_FLAG) is False:
            return False
        kind = pattern.rpartition(".")[2]
        return any(
            each.section.slots[name].is_tied and name.endswith(kind)
            for each in sections
            for name in each.names
        )

    def _saved_name(self, loaded: str, numbers: Numbers) -> str:
        """Names a missing tensor as this checkpoint would spell it."""
        found = self._placed.names
        spellings = [name for name, slot in self._slots.items() if loaded in slot.loads_as]
        is_renamed = any(self._slots[name].loads_as for name in found) and loaded not in found
        pattern = max(spellings, key=found.__contains__) if spellings and is_renamed else loaded
        prefix = self._placed.prefix if found else min(self._placed.prefixes, key=len)
        return prefix + with_numbers(pattern, (*numbers, *[0] * pattern.count("#")))

    def _fused_pattern(self, pattern: str) -> str | None:
        """Gives the loaded tensor with all of a layer's experts, if the pattern is that of one expert."""
        slot = self._slots[pattern]
        is_one_expert = slot.role is Role.LINEAR and len(slot.loads_as) == 1
        if is_one_expert and pattern.count("#") == slot.loads_as[0].count("#") + 1:
            fused = self._slots.get(slot.loads_as[0])
            return slot.loads_as[0] if fused and fused.role is Role.EXPERTS else None
        return None

    def _check_experts(self, saved: Mapping[str, Set[Numbers]]) -> None:
        """Checks that each layer has every matrix of every expert."""
        for module in {pattern[: pattern.rfind("#")] for pattern in saved}:
            patterns = [
                each for each in self._slots if each.startswith(f"{module}#") and self._fused_pattern(each)
            ]
            found = {numbers for pattern in patterns for numbers in saved.get(pattern, ())}
            fused = self._slots[str(self._fused_pattern(patterns[0]))]
            count = fused.shape[0] if fused.shape else None
            stated = self._settings.size(count)
            if beyond := [numbers for numbers in found if stated and numbers[-1] >= stated]:
                name = self._placed.prefix + with_numbers(patterns[0], min(beyond))
                self._found.misshapen.append(f"{name} is there, where it implies {stated} experts")
            counts = [*[None] * module.count("#"), count]
            needed = list(islice(self._blocks(counts, found), MAX_MISSING + len(found)))
            for pattern in patterns:
                lacking = [numbers for numbers in needed if numbers not in saved.get(pattern, ())]
                self._found.missing += [self._placed.prefix + with_numbers(pattern, each) for each in lacking]
