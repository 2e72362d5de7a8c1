"""Byte counts, durations and numbers of things, as people write them."""

import re

from hubconv_core.errors import UsageError

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?) *(?:([kmgt])(i?))?b?")
_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) *([a-z]*)")
_SECONDS_IN = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
}


def parse_size(text: str) -> int:
    """Reads a size as a number of bytes. `5GB` is decimal, as on the Hub; `5GiB` is binary."""
    found = _SIZE.fullmatch(text.strip().lower())
    if found:
        power = "kmgt".index(found[2]) + 1 if found[2] else 0
        size = int(float(found[1]) * (1024 if found[3] else 1000) ** power)
        if size > 0:
            return size
    raise UsageError(f"{text!r} is not a size.", "Write one such as 5GB or 500MiB.")


def format_size(size: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.{2 if factor >= 1e9 else 1}f} {unit}"
    return f"{size:.0f} B"


def parse_duration(text: str) -> int:
    """Reads a duration such as `90s`, `15m` or `2 hours`, in whole seconds. A bare number is seconds."""
    found = _DURATION.fullmatch(text.strip().lower())
    if not found or found[2] not in _SECONDS_IN:
        raise UsageError(f"{text[:100]!r} is not a duration.", "Write one such as 90s, 15m or 2h.")
    return round(float(found[1]) * _SECONDS_IN[found[2]])


def format_duration(seconds: float) -> str:
    if seconds >= 90 * 60:
        return f"{round(seconds / 3600, 1):g} h"
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.0f} s"


def counted(count: int, one: str, several: str | None = None) -> str:
    """Gives "1 layer" or "1,024 layers". `several` is for words that an added s does not make plural."""
    if count == 1:
        return f"1 {one}"
    return f"{count:,} {several or one + 's'}"
