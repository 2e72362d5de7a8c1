"""Estimates an output's size from two blocks of experts, since planning thousands takes a second."""

import re
from collections import defaultdict
from collections.abc import Sequence

from hubconv_core.models.blueprint import pattern_of
from hubconv_core.plan import Item, Output
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor

# With fewer matrices to leave out, a whole plan is quick enough.
_LEAST_LEFT_OUT = 2000
_STACK = re.compile(r".*\.experts\.")


class ExpertSample:
    """Of the blocks whose experts are alike, it keeps the first and the last, which is often special."""

    def __init__(self) -> None:
        self._samples: dict[Part, Part] = {}
        # How many blocks were left out for each one that stands for them, by the prefix of its experts.
        self._left_out: dict[str, int] = {}

    def of(self, part: Part) -> Part:
        """Gives the part without most of its experts, or the part itself if it has few."""
        if part not in self._samples:
            self._samples[part] = self._thinned(part)
        return self._samples[part]

    def bytes_left_out(self, output: Output) -> int | None:
        """Gives what the missing experts would add to a plan of the sample.

        It is None if experts stay unconverted, for which the whole model may be refused, or were renamed.
        """
        weights = [file for file in output.files if file.part]
        stand_ins = [item for file in weights for item in file.items if self._blocks_like(item)]
        if any(item.kept and len(item.tensor.shape) > 1 for item in stand_ins):
            return None
        if not stand_ins:
            return None if self._left_out else 0
        header_entry = sum(len(file.head) for file in weights) // sum(len(file.specs) for file in weights)
        return sum(
            self._blocks_like(item) * (item.size + header_entry * len(item.specs)) for item in stand_ins
        )

    def _blocks_like(self, item: Item) -> int:
        return self._left_out.get(_stack_of(item.tensor), 0)

    def _thinned(self, part: Part) -> Part:
        stacks: dict[str, list[Tensor]] = defaultdict(list)
        for tensor in part.checkpoint.tensors.values():
            if prefix := _stack_of(tensor):
                stacks[prefix].append(tensor)
        alike: dict[object, list[str]] = defaultdict(list)
        for prefix in sorted(stacks, key=lambda prefix: (len(prefix), prefix)):
            forms = frozenset(
                (each.name.removeprefix(prefix), each.dtype, each.shape) for each in stacks[prefix]
            )
            alike[pattern_of(prefix), forms].append(prefix)
        dropped = {prefix for prefixes in alike.values() for prefix in prefixes[1:-1]}
        if not part.primary or sum(_matrices_in(stacks[prefix]) for prefix in dropped) < _LEAST_LEFT_OUT:
            return part
        self._left_out |= {prefixes[0]: len(prefixes[1:-1]) for prefixes in alike.values()}
        tensors = part.checkpoint.tensors
        return part.with_tensors(
            {name: each for name, each in tensors.items() if _stack_of(each) not in dropped}
        )


def _stack_of(tensor: Tensor) -> str:
    found = _STACK.match(tensor.name)
    return found[0] if found else ""


def _matrices_in(tensors: Sequence[Tensor]) -> int:
    """Counts a fused tensor once for each of its experts."""
    return sum(tensor.shape[0] if len(tensor.shape) == 3 else 1 for tensor in tensors)
