"""What new outputs mean for the files already in a folder or repo."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hubconv_core.receipt import OutputRecord, Receipt
from hubconv_core.source.side_files import is_licence
from hubconv_core.source.weight_sets import set_name


@dataclass(frozen=True)
class Occupancy:
    # Earlier outputs that stay, and those that give way.
    remaining: list[OutputRecord]
    replaced: list[OutputRecord]
    # Files that hubconv did not write, and that a new file would overwrite or be shadowed by.
    foreign: list[str]
    # Files to delete, since no new one takes their place.
    stale: list[str]


def assess(existing: Collection[str], old: Receipt | None, records: Sequence[OutputRecord]) -> Occupancy:
    new_paths = {file.path for record in records for file in record.files}
    claimed = {_place(path) for path in new_paths}
    identities = {record.identity for record in records}
    remaining, replaced = [], []
    for output in old.outputs if old else ():
        own_paths = [file.path for file in output.files if not is_licence(file.path.rpartition("/")[2])]
        if output.identity in identities or any(_place(path) in claimed for path in own_paths):
            replaced.append(output)
        elif any(path in existing for path in own_paths):
            remaining.append(output)
    staying = {file.path for output in remaining for file in output.files}
    leaving = {file.path for output in replaced for file in output.files}
    ours = {file.path for output in (old.outputs if old else ()) for file in output.files}
    foreign = sorted(path for path in existing if path not in ours and _place(path) in claimed)
    stale = sorted(path for path in (leaving | set(foreign)) - new_paths - staying if path in existing)
    return Occupancy(remaining, replaced, foreign, stale)


def _place(path: str) -> str:
    """Shards and a whole file of the same name compete for one place: a loader takes either."""
    name = set_name(path)
    return f"{name}.safetensors" if name else path
