"""A family's table between the original names of a denoiser's tensors, which ComfyUI reads, and others."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from hubconv_core.globs import Globs
from hubconv_core.models.family import Family
from hubconv_core.models.unet_names import unet_renames

# No entry of a table is deeper, or has more block numbers.
_MAX_DEPTH = 16
_MAX_NUMBERS = 3
# It stands in for `{}` while a regular expression respells an entry.
_ANY_NUMBER = "987654321"


@dataclass(frozen=True)
class Reading:
    """A name as an entry of a table, the block numbers for the entry's `{}`, and what follows the entry."""

    entry: str
    numbers: tuple[str, ...]
    rest: str

    def spelled(self, entry: str) -> str:
        """Gives the name that another entry has in the same block."""
        for number in self.numbers:
            entry = entry.replace("{}", number, 1)
        return entry + self.rest


class Renamer:
    """An entry names a module, or a tensor, with `{}` for each block number. The longest entry wins."""

    def __init__(self, renames: Mapping[str, str | Sequence[str]], *, other_names_stay: bool) -> None:
        self.entries: dict[str, Sequence[str]] = {
            name: [others] if isinstance(others, str) else others for name, others in renames.items()
        }
        self._originals = {other: name for name, others in self.entries.items() for other in others}
        self._other_names_stay = other_names_stay

    def original(self, other: str) -> str | None:
        if reading := _read(other, self._originals):
            return reading.spelled(self._originals[reading.entry])
        return other if self._other_names_stay else None

    def pieces(self, original: str) -> list[str]:
        """Gives the other names whose rows, one after another, make this tensor."""
        if reading := self.read(original):
            return [reading.spelled(other) for other in self.entries[reading.entry]]
        return [original] if self._other_names_stay else []

    def read(self, original: str) -> Reading | None:
        """Finds the entry that covers an original name."""
        return _read(original, self.entries)


class NameTable(Renamer):
    """The table between the original names and diffusers'. It takes every spelling that ComfyUI takes.

    A UNet's table depends on its number of blocks, which it learns from the bare `names` of its tensors.
    """

    def __init__(self, family: Family, names: Collection[str] = ()) -> None:
        # A layer that `splits` cuts has its pieces' original names by the time that this table is used.
        pieces = [piece for each in family.splits.values() for piece in each]
        unchanged = {name: name for name in (*family.same_names, *pieces)}
        renames = {**unchanged, **family.renames}
        if family.has_unet_names:
            renames |= unet_renames(names)
        super().__init__(renames, other_names_stay=family.other_names_stay)
        # A name that is listed both ways is taken in either form.
        self._originals = unchanged | self._originals
        self._family = family
        self._entries_by_spelling = {
            spelling: entry for entry in self.entries for spelling in _spellings_of(entry, family)
        }
        self._swapped_modulations = Globs(family.swapped_halves)
        self._always_swapped = Globs(family.always_swapped)

    def read(self, original: str) -> Reading | None:
        reading = _read(self._family.as_comfyui_spells(original), self._entries_by_spelling)
        if reading is None:
            return None
        return Reading(self._entries_by_spelling[reading.entry], reading.numbers, reading.rest)

    def is_swapped(self, original: str, weight_shape: Sequence[int]) -> bool:
        """Tells whether diffusers stores the two halves of this layer's rows in the other order."""
        if self._always_swapped.match(original):
            return True
        # A modulation with more than a shift and a scale keeps its order.
        has_two_halves = len(weight_shape) == 2 and weight_shape[0] == 2 * weight_shape[1]
        return has_two_halves and self._swapped_modulations.match(original)


def _spellings_of(entry: str, family: Family) -> set[str]:
    """Gives the entry itself, and what ComfyUI makes of it as the name of a tensor or of a module."""
    if not family.spellings:
        return {entry}
    name = entry.replace("{}", _ANY_NUMBER)
    as_tensor = family.as_comfyui_spells(name)
    as_module = family.as_comfyui_spells(f"{name}.weight").removesuffix(".weight")
    return {entry, as_tensor.replace(_ANY_NUMBER, "{}"), as_module.replace(_ANY_NUMBER, "{}")}


def _read(name: str, entries: Mapping[str, object]) -> Reading | None:
    return next((Reading(*found) for found in _readings(name) if found[0] in entries), None)


def _readings(name: str) -> Iterator[tuple[str, tuple[str, ...], str]]:
    """Yields each way to read a name as an entry, its block numbers and the rest, the longest entry first."""
    words = name.split(".", _MAX_DEPTH)
    for depth in range(len(words), 0, -1):
        entry = words[:depth]
        rest = name[len(".".join(entry)) :]
        numbers: tuple[str, ...] = ()
        yield ".".join(entry), numbers, rest
        places = [place for place, word in enumerate(entry) if word.isdecimal()]
        for place in places[:_MAX_NUMBERS]:
            numbers = (*numbers, entry[place])
            entry[place] = "{}"
            yield ".".join(entry), numbers, rest
