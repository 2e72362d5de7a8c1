"""Plans one format of a model for any number of sizes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hubconv_core.errors import Cancelled, HubconvError
from hubconv_core.fitting.allocation import Menu, allocate
from hubconv_core.fitting.losses import Losses, guessed_losses, measured_losses
from hubconv_core.loaders.base import loader_named
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Output, PlannedFile
from hubconv_core.tables.fit import STANDARD_MIXES, USUAL_BITS, Budget
from hubconv_core.tables.targets import Target, format_of
from hubconv_core.units import format_size
from hubconv_core.writers.adjustable import Adjustable, Chosen

# It takes the standard mix that names the output, the size, and the types of each part.
Plan = Callable[[Target, Budget | None, Sequence[Chosen]], Output]

_LEAST_SHARE = 0.99
# The header's size depends a little on the types, so the choice aims above the least.
_LEAST_SHARE_AIMED_AT = 0.992


@dataclass(frozen=True)
class _Choice:
    """The types of one part's tensors, and where they come from."""

    encoders: Chosen
    mixes: Sequence[Target] = ()


class Fitter:
    def __init__(
        self,
        widest: Output,
        parts: Sequence[Sequence[Adjustable]],
        plan: Plan,
        watch: Callable[[int, int], None],
        *,
        awaits_sensitivities: bool = False,
    ) -> None:
        """Starts from the format's plan at 8 bits, and from the tensors of each part whose type is open.

        With `awaits_sensitivities`, it accepts any size that could be reached once they are measured.
        """
        if not parts:
            raise HubconvError(
                Phrase("--fit is for a model's own file, and this output is only a companion of it."),
                Phrase("Leave --component out, or name a type with --to."),
            )
        self._format = format_of(widest.target)
        self._widest = widest
        self._parts = parts
        self._plan = plan
        self._watch = watch
        self.has_sensitivities = any(each.sensitivity for each in self._parts[0])
        self._may_leave_the_mixes = self.has_sensitivities or awaits_sensitivities

    def has_room_for_8_bits(self, budget: Budget) -> bool:
        sizes = self._sizes(self._widest, budget)
        return all(size <= limit for size, limit in zip(sizes, self._limits(budget), strict=True))

    def plan(self, budget: Budget) -> Output:
        limits = self._limits(budget)
        if self.has_room_for_8_bits(budget):
            output = self._plan(STANDARD_MIXES[self._format][0], budget, ())
            note = f"At 8 bits it is smaller than {budget.name} already, and more bits would gain nothing."
            return replace(output, notes=[*output.notes, note])
        name = self._nearest_mix(budget, limits[0])
        smallest = [_Choice(self._smallest(part)) for part in range(len(limits))]
        output = self._planned(name, budget, smallest)
        least = self._sizes(output, budget)
        self._check_reachable(budget, least, limits)
        # How far each part's tensors may grow from their smallest types.
        rooms = [limit - size for size, limit in zip(least, limits, strict=True)]
        while min(rooms) >= 0:
            choices = [self._choose(part, rooms[part], limits[part]) for part in range(len(limits))]
            fitted = self._planned(name, budget, choices)
            excesses = [size - limit for size, limit in zip(self._sizes(fitted, budget), limits, strict=True)]
            if max(excesses) <= 0:
                return self._described(fitted, budget, choices, limits)
            rooms = [room - max(excess, 0) for room, excess in zip(rooms, excesses, strict=True)]
        return self._described(output, budget, smallest, limits)

    @cached_property
    def _mixes(self) -> dict[Target, Output]:
        """Plans the standard mixes. Some are refused without an importance matrix."""
        widest, *narrower = STANDARD_MIXES[self._format]
        outputs = {widest: self._widest}
        for mix in narrower:
            if mix.name not in loader_named(self._widest.loader).writers:
                continue
            try:
                outputs[mix] = self._plan(mix, None, ())
            except Cancelled:
                raise
            except HubconvError:
                continue
        return outputs

    def _nearest_mix(self, budget: Budget, limit: int) -> Target:
        """Chooses the mix that the output is named after, since apps know a file by such a name."""
        if not self._may_leave_the_mixes:
            return min(self._mixes, key=lambda mix: abs(self._sizes(self._mixes[mix], budget)[0] - limit))
        # In a model with odd widths, a mix is far larger than its name says.
        bits = 8 * limit / _weights_in(self._files_of(self._widest)[0])
        return min(self._mixes, key=lambda mix: abs(USUAL_BITS[mix] - bits))

    def _planned(self, name: Target, budget: Budget, choices: Sequence[_Choice]) -> Output:
        return self._plan(name, budget, [choice.encoders for choice in choices])

    def _limits(self, budget: Budget) -> list[int]:
        return [budget.bytes_for(_weights_in(files)) for files in self._files_of(self._widest)]

    def _files_of(self, output: Output) -> list[list[PlannedFile]]:
        """Gives the files of each part that is fitted. A companion such as an `mmproj` comes after them."""
        labels = list(dict.fromkeys(file.part for file in output.files if file.part))[: len(self._parts)]
        return [[file for file in output.files if file.part == label] for label in labels]

    def _sizes(self, output: Output, budget: Budget) -> list[int]:
        if budget.is_per_weight:
            return [
                sum(item.size for file in files for item in file.items) for files in self._files_of(output)
            ]
        return [sum(file.size for file in files) for files in self._files_of(output)]

    def _smallest(self, part: int) -> Chosen:
        if not self._may_leave_the_mixes:
            return self._in_mix(part, self._mixes_by_size(part)[0])
        return {each.tensor.name: each.encoders[int(np.argmin(each.sizes))] for each in self._parts[part]}

    def _in_mix(self, part: int, mix: Target) -> Chosen:
        files = self._files_of(self._mixes[mix])[part]
        encoders = {item.tensor.name: item.encoder for file in files for item in file.items}
        return {each.tensor.name: encoders[each.tensor.name] for each in self._parts[part]}

    def _size_of(self, part: int, chosen: Chosen) -> int:
        return sum(each.size_with(chosen[each.tensor.name]) for each in self._parts[part])

    def _mixes_by_size(self, part: int) -> list[Target]:
        return sorted(
            self._mixes, key=lambda mix: sum(f.size for f in self._files_of(self._mixes[mix])[part])
        )

    def _choose(self, part: int, room: int, limit: int) -> _Choice:
        at_most = self._size_of(part, self._smallest(part)) + room
        at_least = at_most - int(limit * (1 - _LEAST_SHARE_AIMED_AT))
        tensors = self._parts[part]
        if part == 0 and self.has_sensitivities:
            return _Choice(_allocated(tensors, self._measured_losses, at_least, at_most))
        choice = None
        for mixes in self._neighbours(part, at_most):
            in_mixes = [self._in_mix(part, mix) for mix in mixes]
            tensors = [_among(each, in_mixes) for each in self._parts[part]]
            choice = _Choice(
                _allocated(tensors, list(map(guessed_losses, tensors)), at_least, at_most), mixes
            )
            if self._size_of(part, choice.encoders) >= at_least:
                break
        return choice or _Choice(_allocated(tensors, list(map(guessed_losses, tensors)), at_least, at_most))

    def _neighbours(self, part: int, size: int) -> Iterator[list[Target]]:
        """Yields the two mixes around that size, and then ever more, for a model with few tensors to move."""
        mixes = self._mixes_by_size(part)
        below = sum(self._size_of(part, self._in_mix(part, mix)) <= size for mix in mixes)
        for reach in range(1, len(mixes) + 1) if below else ():
            yield mixes[max(below - reach, 0) : below + reach]

    @cached_property
    def _measured_losses(self) -> list[Losses]:
        return measured_losses(self._parts[0], self._watch)

    def _check_reachable(self, budget: Budget, least: Sequence[int], limits: Sequence[int]) -> None:
        if all(size <= limit for size, limit in zip(least, limits, strict=True)):
            return
        if budget.is_per_weight:
            weights = map(_weights_in, self._files_of(self._widest))
            bits = max(8 * size / count for size, count in zip(least, weights, strict=True))
            smallest = f"{math.ceil(bits * 100) / 100:g}bpw"
        else:
            smallest = _rounded_up(max(least))
        raise HubconvError(
            f"This model cannot be as small as {budget.name}. The smallest that it can be is {smallest}.",
            Phrase("Use --fit={} or more.", smallest),
        )

    def _described(
        self, output: Output, budget: Budget, choices: Sequence[_Choice], limits: Sequence[int]
    ) -> Output:
        notes = []
        if not self._may_leave_the_mixes:
            mixes = choices[0].mixes or self._mixes_by_size(0)[:1]
            between = " and ".join(dict.fromkeys((mixes[0].name, mixes[-1].name)))
            notes.append(
                f"No sensitivities were measured, so the types are those of standard mixes: {between}."
            )
        shares = [size / limit for size, limit in zip(self._sizes(output, budget), limits, strict=True)]
        if min(shares) < _LEAST_SHARE:
            notes.append(
                f"It takes {min(shares):.1%} of {budget.name}, since no choice of types comes closer."
            )
        files = [file for part in self._files_of(output) for file in part]
        if others := sum(file.size for file in output.files if file.part and file not in files):
            notes.append(
                f"{budget.name} is for the model's own file. Those beside it add {format_size(others)}."
            )
        way = "by what it costs the output" if self._may_leave_the_mixes else "from the standard mixes"
        description = f"{self._format.upper()} of at most {budget.name}, with each tensor's type chosen {way}"
        return replace(output, description=description, notes=[*output.notes, *notes])


def _allocated(
    tensors: Sequence[Adjustable], losses: Sequence[Losses], at_least: int, at_most: int
) -> Chosen:
    if not tensors:
        return {}
    menus = [Menu(np.array(each.sizes), own) for each, own in zip(tensors, losses, strict=True)]
    chosen = allocate(menus, at_least, at_most)
    return {each.tensor.name: each.encoders[index] for each, index in zip(tensors, chosen, strict=True)}


def _among(tensor: Adjustable, mixes: Sequence[Chosen]) -> Adjustable:
    return replace(tensor, encoders=list(dict.fromkeys(mix[tensor.tensor.name] for mix in mixes)))


def _weights_in(files: Sequence[PlannedFile]) -> int:
    return sum(item.tensor.count for file in files for item in file.items)


def _rounded_up(size: int) -> str:
    """Spells a size as `--fit` takes it, and never as less than it is."""
    larger = (each for each in (("GB", 10**9), ("MB", 10**6)) if size >= each[1])
    unit, factor = next(larger, ("KB", 10**3))
    return f"{-(-100 * size // factor) / 100:g}{unit}"
