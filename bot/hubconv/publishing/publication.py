"""Outputs on their way to one repo or one pull request, in one commit."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import count

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, constants

from hubconv.card.render import CARD_NAME, PICTURE_NAME, pull_request_description, render_documents
from hubconv.card.snippets import Location
from hubconv.hub.client import ATTEMPTS, NotFound, is_passing, status_of
from hubconv.hub.snapshot import open_snapshot
from hubconv.planning import default_name
from hubconv.publishing.contents import Contents
from hubconv.publishing.placement import INDEX_SUFFIX, Placement, place_in_repo, variant_folder
from hubconv.publishing.pull_requests import open_pull_requests, update_description
from hubconv.publishing.rights import Account, choose_visibility, visibility_of
from hubconv.publishing.uploader import Branch
from hubconv.request import Publishing
from hubconv_core.errors import HubconvError
from hubconv_core.receipt import OutputRecord
from hubconv_core.source.tree import join

# Looks for a pull request whose reply was lost, over about 15 s, before opening it again.
_LOOKS_AFTER_TIMEOUT = 5
_HEAD_MOVED = (409, 412)


@dataclass(frozen=True)
class Outcome:
    """An output as the Hub holds it. Its paths are relative to the publication's folder."""

    record: OutputRecord
    url: str
    is_new: bool
    notes: Sequence[str] = ()


@dataclass(eq=False)
class Publication:
    account: Account
    options: Publishing
    repo: str
    # By their position among all the outputs of the job.
    planned: dict[int, OutputRecord]
    # Where the receipt and the card go: the top of a repo, or a pull request's own folder.
    folder: str = ""
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    _placements: dict[int, Placement] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Reads the destination, and refuses all that can be refused without writing."""
        self._hub = self.account.hub
        self._contents = self._look(self.planned)
        self._place()
        if self.pending:
            self._visibility = choose_visibility(
                self.repo, self._contents.snapshot, self.options, list(self.pending.values())
            )
            self._contents.make_room(self.repo, self._placed(self.pending), overwrite=self.options.overwrite)

    @property
    def pending(self) -> dict[int, OutputRecord]:
        return {index: record for index, record in self.planned.items() if index not in self.outcomes}

    @property
    def url(self) -> str:
        return self._url(self._contents.pr_number)

    @property
    def branch(self) -> Branch:
        number = self._contents.pr_number
        return Branch(self.repo, f"refs/pr/{number}" if number else None if self.options.pr else "main")

    def _place(self) -> None:
        others = list(self._contents.outputs)
        for index, record in self.pending.items():
            placement = Placement(beside_original=True) if self.options.pr else place_in_repo(record, others)
            if index not in self._placements or placement.beside_original:
                self._placements[index] = placement
            others.append(self._placements[index].apply(record))

    def paths(self, index: int) -> dict[str, str]:
        """The repo's path for each of that output's files that is to be published."""
        paths = self._placements[index].paths(self.planned[index])
        return {own: join(self.folder, path) for own, path in paths.items()}

    def prepare(self) -> None:
        """Makes sure that the commit will be allowed. A repo must exist before it takes uploads."""
        if self.options.pr:
            self.account.check_may_propose(self.repo, self._contents.pr_number)
            return
        self.account.check_card(self.repo, render_documents(self._placed(self.pending))[CARD_NAME].decode())
        if self._contents.snapshot:
            self.account.check_may_write(self.repo)
        else:
            self.account.create(self.repo, self._visibility)
        # Read again, since another job may have made the repo in the meantime.
        snapshot = open_snapshot(self._hub, self.repo, None, use_cache=False)
        choose_visibility(self.repo, snapshot, self.options, list(self.pending.values()))
        if self.options.visibility and visibility_of(snapshot) != self._visibility:
            self.account.set_visibility(self.repo, self._visibility)

    def commit(self, records: Mapping[int, OutputRecord], files: Mapping[str, CommitOperationAdd]) -> None:
        """`files` are the uploads, by their path in the repo."""
        may_have_landed = False
        uploads = {(i, own): files[path] for i in self.pending for own, path in self.paths(i).items()}
        with self._hub.explaining(self.repo, f"committing to {self.repo}"):
            for attempt in count(1):
                self._contents = self._look({i: records[i] for i in self.pending}, is_new=may_have_landed)
                if not self.pending:
                    return
                # Another job may have taken the top of the repo since the uploads began.
                self._place()
                try:
                    self._commit_once(*self._as_placed(records, uploads))
                    return
                except httpx2.HTTPError as error:
                    moved = status_of(error) in _HEAD_MOVED
                    if not (moved or is_passing(error)):
                        raise
                    may_have_landed |= not moved and status_of(error) != 429
                    self._wait_for_landing(error, attempt, records)
                    if self.pending and attempt >= ATTEMPTS:
                        raise

    def _as_placed(
        self, records: Mapping[int, OutputRecord], uploads: Mapping[tuple[int, str], CommitOperationAdd]
    ) -> tuple[dict[int, OutputRecord], dict[str, CommitOperationAdd]]:
        """The uploads under their final paths. An index must follow its shards' new names."""
        pending, files = {}, {}
        for index in self.pending:
            record, placement, paths = records[index], self._placements[index], self.paths(index)
            listed = list(record.files)
            for number, file in enumerate(listed):
                if (path := paths.get(file.path)) is None:
                    continue
                files[path] = _at(uploads[index, file.path], path)
                if file.path.endswith(INDEX_SUFFIX) and placement.variant(record):
                    with files[path].as_file() as original:
                        data = placement.renamed_index(record, original.read())
                    files[path] = CommitOperationAdd(path, data)
                    listed[number] = file.model_copy(
                        update={"bytes": len(data), "sha256": sha256(data).hexdigest()}
                    )
            pending[index] = record.model_copy(update={"files": listed})
        return pending, files

    def _wait_for_landing(self, error: Exception, attempt: int, records: Mapping[int, OutputRecord]) -> None:
        """On a branch, `parent_commit` stops a second landing. Nothing stops a second pull request."""
        if status_of(error) in (429, *_HEAD_MOVED):
            self._hub.wait_after(error, attempt)
            return
        for look in range(_LOOKS_AFTER_TIMEOUT if self.branch.revision is None else 1):
            self._hub.wait_after(error, max(attempt, look + 1))
            self._contents = self._look({index: records[index] for index in self.pending}, is_new=True)
            if not self.pending:
                return

    def _commit_once(
        self, records: Mapping[int, OutputRecord], files: Mapping[str, CommitOperationAdd]
    ) -> None:
        contents, placed, branch = self._contents, self._placed(records), self.branch
        if contents.snapshot is None:
            raise HubconvError(f"{self.repo} was deleted during the upload. Run again.")
        choose_visibility(self.repo, contents.snapshot, self.options, placed)
        occupancy = contents.make_room(self.repo, placed, overwrite=self.options.overwrite)
        keep_card = not self.options.overwrite and contents.card_was_edited()
        outputs = _in_order(contents.outputs, [*occupancy.remaining, *placed])
        location = Location(self.repo, self.folder)
        documents = render_documents(outputs, location, contents.receipt if keep_card else None)
        stale = occupancy.stale + [PICTURE_NAME] * (
            bool(contents.receipt) and PICTURE_NAME in contents.sizes.keys() - documents.keys()
        )
        description = pull_request_description(placed, location) if self.options.pr else ""
        try:
            result = self._hub.api.create_commit(
                self.repo,
                [
                    *files.values(),
                    *(CommitOperationAdd(join(self.folder, name), data) for name, data in documents.items()),
                    *(CommitOperationDelete(join(self.folder, path), is_folder=False) for path in stale),
                ],
                commit_message=self._title(placed),
                commit_description=description,
                revision=branch.revision,
                create_pr=branch.revision is None,
                parent_commit=contents.snapshot.commit,
            )
        except (json.JSONDecodeError, RuntimeError, ConnectionError) as error:
            # The client parses an error page as JSON, and wraps failures of the picture's upload.
            raise httpx2.ReadError(type(error).__name__) from None
        notes = [f"{CARD_NAME} was edited, so it was left as it is. --overwrite replaces it."] * keep_card
        if contents.pr_number:
            notes += update_description(self._hub, self.repo, contents.pr_number, description)
        url = self._url(result.pr_num or contents.pr_number)
        for index, record in zip(records, placed, strict=True):
            self.outcomes[index] = Outcome(record, url, True, notes)

    def _look(self, records: Mapping[int, OutputRecord], *, is_new: bool = False) -> Contents:
        """Notes which outputs are there already, and returns what the next commit would build on."""
        try:
            main = Contents(open_snapshot(self._hub, self.repo, None, use_cache=False), self.folder)
        except NotFound:
            if self.options.pr:
                raise
            return Contents(None, self.folder)
        # Merging our own pull request gives the source a new commit, and must not call for another.
        self._note_found(main, records, is_new, by_inputs=self.options.pr)
        if not self.options.pr or not self.pending:
            return main
        base, title = main, self._title(list(self.planned.values()))
        for contents, author in open_pull_requests(self.account, self.repo, self.folder, title):
            is_own = author == self.account.name
            if is_own and base is main and contents.outputs != main.outputs:
                base = contents
            if is_own or not self.options.overwrite:
                notes = [] if is_own else [f"{author} opened that pull request. --overwrite opens your own."]
                self._note_found(contents, records, is_new and is_own, notes=notes)
        return base

    def _note_found(
        self,
        contents: Contents,
        records: Mapping[int, OutputRecord],
        is_new: bool,
        *,
        by_inputs: bool = False,
        notes: Sequence[str] = (),
    ) -> None:
        for index in self.pending:
            if found := contents.find(records[index], by_inputs=by_inputs):
                self.outcomes[index] = Outcome(found, self._url(contents.pr_number), is_new, notes)

    def _placed(self, records: Mapping[int, OutputRecord]) -> list[OutputRecord]:
        return [self._placements[index].apply(record) for index, record in records.items()]

    def _title(self, records: Sequence[OutputRecord]) -> str:
        place = f" in {self.folder}/" if self.folder else ""
        return f"Add {', '.join(dict.fromkeys(record.target for record in records))} weights{place} (hubconv)"

    def _url(self, pr_number: int | None) -> str:
        return f"{constants.ENDPOINT}/{self.repo}" + (f"/discussions/{pr_number}" if pr_number else "")


def _at(upload: CommitOperationAdd, path: str) -> CommitOperationAdd:
    operation = copy.copy(upload)
    operation.path_in_repo = path
    # The client skips a file that the repo had when it was uploaded, which may no longer be so.
    operation._remote_oid = None
    return operation


def _in_order(old: Sequence[OutputRecord], new: Sequence[OutputRecord]) -> list[OutputRecord]:
    """An updated output keeps its place on the card."""
    places = {record.identity: place for place, record in enumerate(old)}
    return sorted(new, key=lambda record: places.get(record.identity, len(old)))


def plan_publications(
    account: Account, options: Publishing, records: Sequence[OutputRecord]
) -> list[Publication]:
    groups: dict[tuple[str, str], dict[int, OutputRecord]] = {}
    for index, record in enumerate(records):
        source = record.source
        repo = options.repo or (source.repo if options.pr else default_name(source.name, record.target))
        if repo is None:
            raise HubconvError("The source is local, so --pr has no repo to go to. Name one with --repo.")
        repo = repo if "/" in repo else f"{account.name}/{repo}"
        if options.push and repo.lower() in [(each.repo or "").lower() for each in record.sources]:
            raise HubconvError(
                f"{repo} is the source itself. Use --pr to add to it, or choose another --repo."
            )
        groups.setdefault((repo, variant_folder(record) if options.pr else ""), {})[index] = record
    return [Publication(account, options, repo, group, folder) for (repo, folder), group in groups.items()]
