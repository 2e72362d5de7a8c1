"""The fields of a source's card that carry over to a conversion."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hubconv_core.source.tree import Tree

MAX_FRONT_MATTER_BYTES = 200_000
_FIELDS = ("license", "license_name", "license_link", "pipeline_tag", "language", "tags")
_LINEAGE = ("base_model", "datasets")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)(?:^---[ \t]*\r?$|\Z)", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Inherited:
    fields: dict[str, str | list[str]] = field(default_factory=dict)
    # The only sign, in a downloaded copy, that its repo is gated.
    asks_for_terms: bool = False
    notes: list[str] = field(default_factory=list)
    # Its `library_name`, which says how people load the model.
    library: str = ""
    # What the source itself was made from. A GGUF's keys name that, and a card names the source.
    lineage: dict[str, str | list[str]] = field(default_factory=dict)


def inherited_fields(tree: Tree) -> Inherited:
    blob = tree.files.get("README.md")
    if blob is None:
        return Inherited()
    import yaml

    text = blob.read(0, min(blob.size, MAX_FRONT_MATTER_BYTES)).decode("utf-8-sig", errors="replace")
    found = _FRONT_MATTER.match(text)
    try:
        # BaseLoader keeps every value a string; ModelCard would read `language: no` as False.
        data = yaml.load(found[1], yaml.BaseLoader) if found else None
    except (yaml.YAMLError, RecursionError):
        note = "The source's card has invalid metadata, so its licence fields were not carried over."
        return Inherited(notes=[note])
    if not isinstance(data, dict):
        return Inherited()
    return Inherited(
        _plain_fields(data, _FIELDS),
        asks_for_terms=any(key.startswith("extra_gated") for key in data),
        library=library[:100].lower() if isinstance(library := data.get("library_name"), str) else "",
        lineage=_plain_fields(data, _LINEAGE),
    )


def _plain_fields(data: Mapping[str, object], keys: Iterable[str]) -> dict[str, str | list[str]]:
    """Keeps the values that are a short text or a list of them."""
    fields: dict[str, str | list[str]] = {}
    for key in keys:
        value = data.get(key)
        if isinstance(value, list) and (words := list(filter(_is_word, value[:300]))):
            fields[key] = words
        elif _is_word(value):
            fields[key] = str(value)
    return fields


def _is_word(value: object) -> bool:
    return (
        isinstance(value, str)
        and len(value) <= 500
        and value.isprintable()
        and value not in ("", "null", "~")
    )
