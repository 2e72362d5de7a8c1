"""Which loaders a card may name for an output."""

from hubconv_core.loaders.base import loader_named
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.tables.loaders import LOADERS


def other_readers(record: OutputRecord) -> list[str]:
    """Lists the loaders that read the output beside its own. An older receipt names none.

    A receipt may be a stranger's, so a name that is no loader of this target is left out.
    """
    names = (name for name in dict.fromkeys(record.hints.also_read_by) if name != record.loader)
    return [name for name in names if name in LOADERS and record.target in loader_named(name).writers]
