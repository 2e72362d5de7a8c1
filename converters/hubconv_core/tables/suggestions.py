"""What to tell someone who named no target that exists: the nearest one, and never all of them."""

import re
from collections.abc import Sequence

from hubconv_core.errors import UsageError
from hubconv_core.phrases import Phrase, Setting
from hubconv_core.tables.loader_names import LOADER_SPELLINGS
from hubconv_core.tables.loaders import LOADERS, USUAL_LOADERS, LoaderEntry, entries_of
from hubconv_core.tables.spelling import closest, quoted, squeezed, words_of
from hubconv_core.tables.target_spellings import GUESSES, TYPES
from hubconv_core.tables.targets import TARGETS, Target, bits_in
from hubconv_core.tables.unwritten import Unwritten, find_unwritten

_SEE_INSPECT = "`hubconv inspect` lists all that a model can become."
# As in `W4A16-G128`.
_WITH_GROUP_SIZE = re.compile(r"(?P<target>.+?)(?:g|gs|group|groupsize)(?P<size>\d{2,3})")
# As in `Q4_K_XL`, `IQ4_K` and Unsloth's `UD-Q4_K_XL`.
_BARE_GGUF_TYPE = re.compile(r"^(?:ud)?(i?q\d|mxfp4)")


def nearest_for(entry: LoaderEntry, bits: int | None) -> str:
    """Gives the loader's usual target with that many bits, or else the next wider, or else its pick."""
    wide_enough = [width for width in entry.by_bits if bits is not None and width >= bits]
    return entry.by_bits[min(wide_enough)][0] if wide_enough else entry.picks[0]


def usual_targets(loader: str | None = None) -> Phrase:
    entries = entries_of(loader) or USUAL_LOADERS
    choices = [_for(entry, entry.picks[:1]) for entry in entries]
    return Phrase("The usual choice is {}. {}", _either(choices), _SEE_INSPECT)


def ambiguous_width(name: str, bits: int, loader: str | None) -> UsageError:
    entries = entries_of(loader) or USUAL_LOADERS
    choices = [_for(entry, entry.by_bits[bits]) for entry in entries if bits in entry.by_bits]
    if not choices:
        return UsageError(f"{entries[0].title} has no format with {bits} bits.", _nearest(entries[0], bits))
    return UsageError(f"{quoted(name)} gives a width, and no format.", Phrase("Use {}.", _either(choices)))


def unknown_target(name: str, loader: str | None) -> UsageError:
    return UsageError(f"There is no target called {quoted(name)}.", _remedy(name, loader))


def _remedy(name: str, loader: str | None) -> Phrase:
    key = squeezed(name)
    if key in LOADER_SPELLINGS:
        meant = LOADER_SPELLINGS[key]
        return Phrase("It names a loader, as in --for={}. {}", meant, usual_targets(meant))
    if unwritten := find_unwritten(key):
        entry = _owner_of_prefix(key) or next(iter(entries_of(loader)), None)
        return _in_place_of(unwritten, key, entry)
    return _for_compound(name) or _for_typo(key) or usual_targets(loader)


def _in_place_of(unwritten: Unwritten, key: str, entry: LoaderEntry | None) -> Phrase:
    lack = f"hubconv does not write {unwritten.title}."
    nearest = TARGETS[unwritten.nearest]
    if unwritten.has_widths and bits_in(key) == 8:
        return Phrase("{} The nearest is --to={}.", lack, nearest_for(entry, 8) if entry else "int8")
    if entry and nearest.bits and not _is_usual_for(entry, nearest):
        return Phrase("{} {}", lack, _nearest(entry, nearest.bits))
    remedy = Phrase("{} The nearest is --to={}: {}.", lack, nearest.name, unwritten.reason)
    return Phrase.joining(" ", [remedy, unwritten.advice]) if unwritten.advice else remedy


def _is_usual_for(entry: LoaderEntry, target: Target) -> bool:
    return target.format in {TARGETS[name].format for names in entry.by_bits.values() for name in names}


def _for_compound(name: str) -> Phrase | None:
    """Takes apart a name that says two things, such as `w4a16-g64`, `mlx:bf16` or `fp8 bf16`."""
    grouped = _WITH_GROUP_SIZE.fullmatch(squeezed(name))
    if grouped and (target := GUESSES.get(grouped["target"])) and target.group_sizes:
        size = min(target.group_sizes, key=lambda valid: abs(valid - int(grouped["size"])))
        return Phrase("Use --to={} with --group-size={}.", target.name, size)
    first, *rest = words_of(name) or [""]
    if first in LOADER_SPELLINGS and (target := GUESSES.get("".join(rest))):
        entry, *_ = entries_of(LOADER_SPELLINGS[first])
        if not (entry.own_format and target.quantizes):
            return Phrase("Use --to={} with --for={}.", target.name, LOADER_SPELLINGS[first])
    listed = [GUESSES.get(squeezed(word)) for word in re.split(r"[\s;+]+", name.strip())]
    if len(listed) > 1 and all(listed):
        names = dict.fromkeys(target.name for target in listed if target)
        return Phrase("Put commas between targets, as in --to={}.", ",".join(names))
    return None


def _for_typo(key: str) -> Phrase | None:
    key = _BARE_GGUF_TYPE.sub(r"gguf\1", key)
    if owner := _owner_of_prefix(key):
        return _for_type(key.removeprefix(str(owner.own_format)), owner)
    match = closest(key, GUESSES)
    return _did_you_mean(GUESSES[match].name) if match else None


def _owner_of_prefix(key: str) -> LoaderEntry | None:
    for entry in LOADERS.values():
        if entry.own_format and key.startswith(entry.own_format):
            return entry
    return None


def _for_type(key: str, entry: LoaderEntry) -> Phrase:
    """Finds the nearest of a format's types. It has the width that was asked for, if any has."""
    bits = bits_in(key)
    types = {each: target for each, target in TYPES[str(entry.own_format)].items() if target.bits == bits}
    if match := closest(key, types):
        return _did_you_mean(types[match].name)
    return _nearest(entry, bits)


def _nearest(entry: LoaderEntry, bits: int | None) -> Phrase:
    return Phrase("The nearest for {} is --to={}.", entry.title, nearest_for(entry, bits))


def _did_you_mean(target: str) -> Phrase:
    return Phrase("Did you mean --to={}?", target)


def _for(entry: LoaderEntry, targets: Sequence[str]) -> Phrase:
    settings = [Setting("to", target) for target in targets]
    return Phrase("{} for {}", Phrase.joining(" or ", settings), entry.title)


def _either(choices: Sequence[Phrase]) -> Phrase:
    if len(choices) == 1:
        return choices[0]
    return Phrase("{}, or {}", Phrase.joining(", ", choices[:-1]), choices[-1])
