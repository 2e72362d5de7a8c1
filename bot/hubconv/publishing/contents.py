"""What a repo or pull request holds now, and what a commit may change in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from hubconv.card.owner_text import EarlierCard
from hubconv.card.render import CARD_NAME, DOCUMENT_NAMES
from hubconv.hub.snapshot import Snapshot
from hubconv.output.occupancy import Occupancy, assess
from hubconv.output.sameness import is_renewed_by, other_result
from hubconv_core.errors import HubconvError, InvalidFile, some_of
from hubconv_core.phrases import Phrase
from hubconv_core.receipt.records import RECEIPT_NAME, OutputRecord, Receipt, read_receipt
from hubconv_core.source.tree import join


@dataclass(frozen=True)
class Contents:
    """Paths are relative to `folder`, which is where the receipt is."""

    # None if the repo does not exist yet.
    snapshot: Snapshot | None
    folder: str
    pr_number: int | None = None

    @cached_property
    def sizes(self) -> dict[str, int]:
        prefix = f"{self.folder}/" if self.folder else ""
        files = self.snapshot.tree.files if self.snapshot else {}
        return {
            path.removeprefix(prefix): blob.size for path, blob in files.items() if path.startswith(prefix)
        }

    @property
    def paths_in_repo(self) -> set[str]:
        return set(self.snapshot.hashes) if self.snapshot else set()

    @cached_property
    def receipt(self) -> Receipt | None:
        """Reads the receipt.

        A file of that name that is no receipt gives None, and then counts as foreign.
        """
        if not self.snapshot or RECEIPT_NAME not in self.sizes:
            return None
        try:
            return read_receipt(self.snapshot.tree.files[join(self.folder, RECEIPT_NAME)])
        except InvalidFile:
            return None

    @property
    def outputs(self) -> list[OutputRecord]:
        return self.receipt.outputs if self.receipt else []

    @cached_property
    def whole_outputs(self) -> list[OutputRecord]:
        """Lists the outputs that have all their files, and whose weights still have hubconv's hashes."""
        return [
            output
            for output in self.outputs
            if all(file.path in self.sizes for file in output.files)
            and all(self._is_unchanged(file.path, file.sha256) for file in output.weight_files)
        ]

    def make_room(self, repo: str, records: Sequence[OutputRecord], *, overwrite: bool) -> Occupancy:
        """Works out what the new outputs replace.

        Without `overwrite`, only an earlier version of the same output may give way.
        """
        documents = []
        if not self.receipt:
            documents = [name for name in DOCUMENT_NAMES if name in self.sizes]
        elif overwrite and self.card.gives_way(overwrite=True):
            documents = [CARD_NAME]
        occupancy = assess(self.sizes, self.receipt, records, documents, self._is_unchanged)
        if overwrite:
            return occupancy
        for old, new in occupancy.displaced:
            if other := other_result(old, new):
                files = some_of(join(self.folder, file.path) for file in old.weight_files)
                raise HubconvError(
                    Phrase("{} already holds {}, as {}.", repo, other, files),
                    Phrase("Choose another --repo, or pass --overwrite to replace them."),
                )
        for contest in occupancy.contests:
            if not is_renewed_by(contest.old, contest.new):
                raise HubconvError(
                    f"{repo} already holds another {join(self.folder, contest.path)}, for its "
                    f"{contest.old.title}.",
                    Phrase("Choose another --repo, or pass --overwrite to replace it."),
                )
        touched = {file.path for record in records for file in record.files} | set(occupancy.stale)
        edited = {
            file.path
            for other in self.outputs
            for file in other.files
            if file.path in touched
            and file.path in self.sizes
            and not self._is_unchanged(file.path, file.sha256)
        }
        # Whatever the owner keeps in a pull request's folder, someone may be loading it.
        unclaimed = self.sizes if self.folder and not self.receipt else ()
        if foreign := sorted({*occupancy.foreign, *edited, *unclaimed}):
            raise HubconvError(
                f"{repo} has files in the way that hubconv did not write: "
                f"{some_of(join(self.folder, path) for path in foreign)}.",
                Phrase("Choose another --repo, or pass --overwrite to replace them."),
            )
        return occupancy

    @cached_property
    def card(self) -> EarlierCard:
        files = self.snapshot.tree.files if self.snapshot else {}
        return EarlierCard.of(files.get(join(self.folder, CARD_NAME)), self.receipt)

    def _is_unchanged(self, path: str, sha256: str | None) -> bool:
        return self.snapshot is not None and self.snapshot.has_content(join(self.folder, path), sha256)
