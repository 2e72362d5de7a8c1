"""Byte counts as people write them."""

import re

from hubconv_core.errors import UsageError

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?) *(?:([kmgt])(i?))?b?")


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
