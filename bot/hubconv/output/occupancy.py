"""What new outputs mean for the files already in a folder or repo."""

import re
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from hubconv.card.command import words_for_targets
from hubconv.job.results import OutputResult
from hubconv.output.sameness import is_of_another_version
from hubconv_core.errors import some_of
from hubconv_core.receipt.fingerprint import digest_of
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
class Contest:
    """A file that an earlier output has beside its own weights, and a new one has with other contents."""

    path: str
    old: OutputRecord
    new: OutputRecord


@dataclass(frozen=True)
class Occupancy:
    # Earlier outputs that stay, as the next receipt must list them.
    remaining: list[OutputRecord]
    # Earlier outputs that give way, each with the new one that takes its place.
    displaced: list[tuple[OutputRecord, OutputRecord]]
    # The earlier outputs among these stay, without that file.
    contests: list[Contest]
    # Files that hubconv did not write, and that a new file would overwrite or be shadowed by.
    foreign: list[str]
    # One for each new output.
    changes: list[Changes]

    def with_notes(self, notes: Sequence[str]) -> "Occupancy":
        """Adds notes about the whole folder to its last new output."""
        *others, last = self.changes
        return replace(self, changes=[*others, replace(last, notes=[*last.notes, *notes])])

    @property
    def stale(self) -> list[str]:
        """Lists the files to delete, since no new one takes their place."""
        return sorted({path for changes in self.changes for path in changes.deleted})


def assess(
    existing: Collection[str],
    old: Receipt | None,
    records: Sequence[OutputRecord],
    foreign_documents: Collection[str] = (),
    has_content: Callable[[str, str], bool] = lambda _path, _sha256: False,
) -> Occupancy:
    """Works out what the new outputs replace. An earlier one gives way only to one that needs its file names.

    Single-file outputs may have further files in common, such as an `mmproj`.
    `foreign_documents` are a card or receipt that someone else wrote or edited, and that will be replaced.
    `has_content` tells whether an existing file has a hash.
    """
    earlier = old.outputs if old else []
    claims = {_place(file.path): record for record in records for file in record.files}
    remaining = []
    displaced = []
    contests = []
    for output in earlier:
        files = [file for file in output.files if not is_licence(file.path.rpartition("/")[2])]
        in_common = {file.path for other in earlier if other is not output for file in other.files}
        own = [file for file in files if file.path not in in_common] or files
        if not any(file.path in existing for file in own):
            continue
        rivals = {file: claims[_place(file.path)] for file in files if _place(file.path) in claims}
        lost = {file: rival for file, rival in rivals.items() if not _can_share(file, output, rival)}
        if rival := next((rival for file, rival in lost.items() if _is_essential(file, output, rival)), None):
            displaced.append((output, rival))
        else:
            remaining.append(_without(output, lost))
            contests += [Contest(file.path, output, rival) for file, rival in lost.items()]
    ours = {file.path for output in earlier for file in output.files}
    # People keep the importance matrix beside their weights, and its copy changes nothing there.
    given = {record.imatrix_file.path: record.options.imatrix for record in records if record.imatrix_file}
    unchanged = {
        path
        for path, imatrix in given.items()
        if imatrix and path in existing and has_content(path, imatrix.sha256)
    }
    foreign = sorted(path for path in set(existing) - ours - unchanged if _place(path) in claims)
    new_files = {file.path: file for record in records for file in record.files}
    staying = {file.path: file for output in remaining for file in output.files}
    changes = []
    for record in records:
        leaving = {file.path for output, rival in displaced if rival is record for file in output.files}
        leaving |= {path for path in foreign if claims[_place(path)] is record}
        deleted = [path for path in leaving - new_files.keys() - staying.keys() if path in existing]
        replaced = [
            file.path
            for file in record.files
            if file.path in existing
            and file.path not in unchanged
            and not _is_same(file, staying.get(file.path))
        ]
        notes = outdated_notes(remaining, record)
        changes.append(Changes(sorted({*replaced, *foreign_documents}), sorted(deleted), notes))
    remaining = [_beside(output, records, new_files) for output in remaining]
    return Occupancy(remaining, displaced, contests, sorted({*foreign, *foreign_documents}), changes)


def _can_share(file: FileRecord, old: OutputRecord, new: OutputRecord) -> bool:
    """Tells whether both outputs can list a file. A plan has no hashes, so there it is a forecast."""
    if not (old.shares_folder and new.shares_folder) or old.identity == new.identity:
        return False
    if file in old.main_files and any(each.path == file.path for each in new.main_files):
        return False
    twin = next((each for each in new.files if each.path == file.path), None)
    if twin is None or twin.bytes != file.bytes:
        return False
    if sha256 := new.known_hash(twin):
        return sha256 == file.sha256
    return old.source.name.lower() == new.source.name.lower() and not is_of_another_version(old, new)


def _is_essential(file: FileRecord, old: OutputRecord, new: OutputRecord) -> bool:
    """Tells whether the earlier output must go if it loses that file to the new one."""
    return file in old.main_files or not (old.shares_folder and new.shares_folder)


def _without(output: OutputRecord, lost: Collection[FileRecord]) -> OutputRecord:
    if not lost:
        return output
    files = [file for file in output.files if file not in lost]
    # It is no longer all that its plan writes, so it must not pass for up to date.
    key = digest_of([output.key, [file.path for file in files]])
    return output.model_copy(update={"files": files, "key": key, "inputs": None})


def outdated_notes(siblings: Sequence[OutputRecord], record: OutputRecord) -> list[str]:
    outdated = [sibling for sibling in siblings if is_of_another_version(sibling, record)]
    if not outdated:
        return []
    files = some_of((file.path for sibling in outdated for file in sibling.weight_files[:1]), 30)
    return [
        f"Files beside it were made from another version of {record.source.name}, and may be out of date: "
        f"{files}. Convert again with {shlex.join(words_for_targets(outdated))}."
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
