"""Which loaders a card may name for an output."""

from collections.abc import Collection

from hubconv_core.loaders.base import loader_named
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.tables.loader_names import LOADER_SPELLINGS
from hubconv_core.tables.loaders import LOADERS, entries_of
from hubconv_core.tables.spelling import squeezed


def other_readers(record: OutputRecord) -> list[str]:
    """Lists the loaders that read the output beside its own. An older receipt names none.

    A receipt may be a stranger's, so a name that is no loader of this target is left out.
    """
    names = (name for name in dict.fromkeys(record.hints.also_read_by) if name != record.loader)
    return [name for name in names if name in LOADERS and record.target in loader_named(name).writers]


def inherited_tags(record: OutputRecord) -> list[str]:
    """Gives the source's tags, without those that name a loader which is not known to read this output."""
    tags = record.source.card.get("tags", [])
    readers = (record.loader, *other_readers(record))
    return [tag for tag in ([tags] if isinstance(tags, str) else tags) if _is_true_of(tag, readers)]


def _is_true_of(tag: str, readers: Collection[str]) -> bool:
    named = entries_of(LOADER_SPELLINGS.get(squeezed(tag)))
    return not named or any(entry.name in readers for entry in named)
