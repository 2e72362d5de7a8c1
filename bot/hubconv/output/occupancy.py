"""What new outputs mean for the files already in a folder or repo."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from hubconv.job.results import OutputResult
from hubconv.output.sameness import is_of_another_version
from hubconv_core.errors import some_of
from hubconv_core.receipt.records import FileRecord, OutputRecord, Receipt
from hubconv_core.source.side_files import is_licence
from hubconv_core.source.weight_sets import set_name

_GGUF_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")


@dataclass(frozen=True)
class Changes:
    """What one new output does to the files that were there."""

    replaced: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Occupancy:
    # Earlier outputs that stay, as the next receipt must list them.
    remaining: list[OutputRecord]
    # Earlier outputs that give way, each with the new one that takes its place.
    displaced: list[tuple[OutputRecord, OutputRecord]]
    # Files that hubconv did not write, and that a new file would overwrite or be shadowed by.
    foreign: list[str]
    # One for each new output.
    changes: list[Changes]

    @property
    def stale(self) -> list[str]:
        """Lists the files to delete, since no new one takes their place."""
        return sorted({path for changes in self.changes for path in changes.deleted})


def assess(
    existing: Collection[str],
    old: Receipt | None,
    records: Sequence[OutputRecord],
    foreign_documents: Collection[str] = (),
) -> Occupancy:
    """Works out what the new outputs replace. An earlier one gives way only to one that needs its file names.

    `foreign_documents` are a card or receipt that someone else wrote or edited, and that will be replaced.
    """
    earlier = old.outputs if old else []
    claims = {_place(file.path): record for record in records for file in record.files}
    remaining = []
    displaced = []
    for output in earlier:
        paths = [file.path for file in output.files if not is_licence(file.path.rpartition("/")[2])]
        if not any(path in existing for path in paths):
            continue
        if rival := next((claims[_place(path)] for path in paths if _place(path) in claims), None):
            displaced.append((output, rival))
        else:
            remaining.append(output)
    ours = {file.path for output in earlier for file in output.files}
    foreign = sorted(path for path in existing if path not in ours and _place(path) in claims)
    new_files = {file.path: file for record in records for file in record.files}
    staying = {file.path: file for output in remaining for file in output.files}
    changes = []
    for record in records:
        leaving = {file.path for output, rival in displaced if rival is record for file in output.files}
        leaving |= {path for path in foreign if claims[_place(path)] is record}
        deleted = [path for path in leaving - new_files.keys() - staying.keys() if path in existing]
        replaced = [
            f.path for f in record.files if f.path in existing and not _is_same(f, staying.get(f.path))
        ]
        notes = outdated_notes(remaining, record)
        changes.append(Changes(sorted({*replaced, *foreign_documents}), sorted(deleted), notes))
    remaining = [_beside(output, records, new_files) for output in remaining]
    return Occupancy(remaining, displaced, sorted({*foreign, *foreign_documents}), changes)


def outdated_notes(siblings: Sequence[OutputRecord], record: OutputRecord) -> list[str]:
    outdated = [sibling for sibling in siblings if is_of_another_version(sibling, record)]
    if not outdated:
        return []
    files = some_of((file.path for sibling in outdated for file in sibling.weight_files[:1]), 30)
    targets = ",".join(dict.fromkeys(sibling.target for sibling in outdated))
    return [
        f"Files beside it were made from another version of {record.source.name}, and may be out of date: "
        f"{files}. Convert again with --to {targets}."
    ]


def _beside(
    output: OutputRecord, records: Sequence[OutputRecord], new_files: dict[str, FileRecord]
) -> OutputRecord:
    """Updates the record of an output that stays. It shares its licence file with the new ones."""
    files = [new_files.get(file.path, file) for file in output.files]
    outdated = output.outdated
    if any(record.model == output.model for record in records):
        outdated = any(is_of_another_version(output, record) for record in records)
    return output.model_copy(update={"files": files, "outdated": outdated})


def _is_same(new: FileRecord, old: FileRecord | None) -> bool:
    """Tells whether a file keeps its content. A plan has no hashes, so it is judged by size."""
    return old is not None and new.bytes == old.bytes and new.sha256 in (None, old.sha256)


def _place(path: str) -> str:
    """Gives what a file competes for.

    Shards and a whole file of one name compete, since a loader takes either.
    """
    name = set_name(path)
    return f"{name}.safetensors" if name else _GGUF_SHARD.sub("", path)


def with_changes(result: OutputResult, changes: Changes, place: str = "") -> OutputResult:
    """Adds what the output did to one destination. `place` goes before each path."""
    replaced = [*result.replaced, *(place + path for path in changes.replaced)]
    deleted = [*result.deleted, *(place + path for path in changes.deleted)]
    return result.model_copy(
        update={
            "updated": bool(replaced or deleted),
            "replaced": replaced,
            "deleted": deleted,
            "notes": list(dict.fromkeys([*result.notes, *changes.notes])),
        }
    )
