"""Markdown in which a stranger's text stays text."""

import re
from collections.abc import Iterable, Sequence

_SPECIAL = re.compile(r"[<>&\[\]`*|\\!#~$@]|(?<!\w)_|_(?!\w)|:(?=//)|(?<=www)\.")


def printable(value: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in value)


def text(value: str) -> str:
    return _SPECIAL.sub(lambda found: f"&#{ord(found[0])};", printable(value))


def code(value: str) -> str:
    return f"`{value}`" if re.fullmatch(r"[\w./:@+*-]+", value) else text(value)


def block(language: str, source: str) -> str:
    longest = max(map(len, re.findall(r"`+", source)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{source}\n{fence}"


def folded(summary: str, sections: Iterable[str]) -> str:
    return "\n\n".join([f"<details><summary>{text(summary)}</summary>", *sections, "</details>"])


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))
