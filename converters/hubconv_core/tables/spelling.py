"""How a name that someone typed is compared with the tables' names, and quoted back."""

import difflib
import re
from collections.abc import Iterable

# Word processors turn a hyphen into one of the dashes from U+2010 to U+2015.
_SEPARATORS = re.compile(r"[\s_.:\u2010-\u2015-]+")
# No name in a table is half as long.
_LONGEST_NAME = 60
_LEAST_LIKENESS = 0.65


def words_of(name: str) -> list[str]:
    return [word for word in _SEPARATORS.split(name.lower()) if word]


def squeezed(name: str) -> str:
    """Drops letter case and separators, so that `Q4_K_M`, `q4-k-m` and `q4km` are equal."""
    return _SEPARATORS.sub("", name.lower())


def quoted(name: str) -> str:
    """Quotes a name for a message, cut short and with any control characters escaped."""
    name = name.strip()
    return repr(name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}...")


def closest(key: str, known: Iterable[str]) -> str | None:
    """Finds the squeezed name that `key` is most likely a typo for, if any is near."""
    if len(key) > _LONGEST_NAME:
        return None
    keys = list(known)
    # difflib scores two swapped letters badly in a short name, as in `pf8`.
    candidates = [each for each in keys if sorted(each) == sorted(key)]
    matches = difflib.get_close_matches(key, candidates, 1, 0)
    matches = matches or difflib.get_close_matches(key, keys, 1, _LEAST_LIKENESS)
    return matches[0] if matches else None
