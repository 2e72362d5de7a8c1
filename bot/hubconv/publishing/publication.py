"""Outputs on their way to one repo or one pull request, in one commit."""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import httpx2
from huggingface_hub import CommitOperationAdd, constants

from hubconv.card.render import CARD_NAME, render_documents
from hubconv.hub.failures import got_no_connection, status_of
from hubconv.hub.snapshot import open_snapshot
from hubconv.job.bundles import default_name
from hubconv.job.placeholders import with_name
from hubconv.job.request import Publishing
from hubconv.notices import Event, announce
from hubconv.output.occupancy import Changes, outdated_notes
from hubconv.output.opening import Earlier
from hubconv.output.sameness import has_the_same_bytes, lacks_evaluation, metadata_notes, will_be_the_same
from hubconv.publishing import pull_requests
from hubconv.publishing.commit import Commit, Placed, UploadsMissing
from hubconv.publishing.contents import Contents
from hubconv.publishing.destination import Destination, look_at
from hubconv.publishing.placement import Placement, place_in_repo, variant_folder
from hubconv.publishing.rights import Account, choose_visibility, visibility_of
from hubconv.uploading.payloads import Branch
from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase, as_flag
from hubconv_core.receipt.naming import lora_suffix
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import join

_HEAD_MOVED = (409, 412)
# Each lost race means that another job's commit landed, so this many jobs can push to one repo at once.
_MOST_LOST_RACES = 200
# How often to look for a pull request before opening it again: for 15 s after the Hub reported a failure,
# and for two minutes after a timeout, when it may still be at work.
_LOOKS_AFTER_FAILURE = 5
_LOOKS_AFTER_TIMEOUT = 18
_TIMEOUTS = (None, 408, 502, 504)


@dataclass(frozen=True)
class Outcome:
    """An output as the Hub holds it. Its paths are relative to the publication's folder."""

    record: OutputRecord
    pr_number: int | None
    is_new: bool


class Publication:
    """One commit to be made. Making it reads the destination, and refuses what it can without writing."""

    def __init__(
        self, account: Account, options: Publishing, repo: str, folder: str, planned: dict[int, OutputRecord]
    ) -> None:
        self.account = account
        self.options = options
        self.repo = repo
        # Where the receipt and the card go: the top of a repo, or a pull request's own folder.
        self.folder = folder
        # These three go by an output's position among all those of the job.
        self.planned = planned
        self.outcomes: dict[int, Outcome] = {}
        self.changes = dict.fromkeys(planned, Changes())
        # Whether a commit was sent and no answer said that it failed.
        self.may_have_landed = False
        # Whether this job asked for the repo to be made, and whether that request is known to have made it.
        self.asked_for_repo = False
        self.created_repo = False
        # The owner's own text, from the card of a folder that is being pushed.
        self.owner_text = b""
        self._hub = account.hub
        self._records = dict(planned)
        self._placements: dict[int, Placement] = {}
        self._parents: set[str] = set()
        self.look()
        self.visibility = choose_visibility(
            repo, self._destination.main.snapshot, options, list(self.pending.values())
        )
        if self.pending:
            occupancy = self._destination.base.make_room(repo, self._placed(), overwrite=options.overwrite)
            self.changes |= zip(self.pending, occupancy.changes, strict=True)

    @property
    def pending(self) -> dict[int, OutputRecord]:
        return {index: record for index, record in self._records.items() if index not in self.outcomes}

    @property
    def earlier_outputs(self) -> list[OutputRecord]:
        return [each.record for each in self.earlier]

    @property
    def earlier(self) -> list[Earlier]:
        places = [self._destination.main, *(pr.contents for pr in self._destination.pull_requests)]
        return [
            Earlier(output, join(f"hf://{self.repo}@{contents.snapshot.commit}", self.folder))
            for contents in places
            if contents.snapshot
            for output in contents.whole_outputs
        ]

    @property
    def branch(self) -> Branch:
        if number := self._destination.base.pr_number:
            return Branch(self.repo, f"refs/pr/{number}")
        return Branch(self.repo, None if self.options.pr else "main")

    def url(self, index: int | None = None) -> str:
        """Gives the URL where that output is, or else where it will go."""
        outcome = None if index is None else self.outcomes.get(index)
        number = outcome.pr_number if outcome else self._destination.base.pr_number
        return f"{constants.ENDPOINT}/{self.repo}" + (f"/discussions/{number}" if number else "")

    def paths(self, index: int) -> dict[str, str]:
        """Gives the repo's path for each of that output's files that is to be published."""
        paths = self._placements[index].paths(self.planned[index])
        return {own: join(self.folder, path) for own, path in paths.items()}

    def prepare(self) -> None:
        """Makes sure that the commit will be allowed. A repo must exist before it takes uploads."""
        if self.options.pr:
            self.account.check_may_propose(self.repo, self._destination.base.pr_number)
            return
        self.account.check_card(self.repo, render_documents(self._placed())[CARD_NAME].decode())
        if self._destination.main.snapshot:
            self.account.check_may_write(self.repo)
        else:
            self.asked_for_repo = True
            self.created_repo = self.account.create(self.repo, self.visibility)
        # Read again, since another job may have made the repo in the meantime.
        snapshot = open_snapshot(self._hub, self.repo, None, use_cache=False)
        self.visibility = choose_visibility(self.repo, snapshot, self.options, list(self.pending.values()))
        if visibility_of(snapshot) != self.visibility:
            self.account.set_visibility(self.repo, self.visibility)

    def take_finished(self, records: Mapping[int, OutputRecord]) -> None:
        """Takes the outputs' hashes, by which those of a local model may turn out to be there already."""
        self._records |= {index: records[index] for index in self.pending}
        self._note_done()

    def take_those_there(self, records: Mapping[int, OutputRecord]) -> None:
        """Counts the outputs with these hashes as done if they are there. The others stay as planned."""
        planned = self._records
        self._records = planned | {index: records[index] for index in self.pending if index in records}
        self._note_done()
        self._records = planned

    def commit(self, uploads: Mapping[int, Mapping[str, CommitOperationAdd]]) -> None:
        """Commits the pending outputs.

        `uploads` has each pending output's files, by their paths in the output.
        """
        announce(Event.COMMIT_BEGINS, f"Committing to {self.repo}.", logging.INFO)
        with self._hub.explaining(self.repo, f"committing to {self.repo}"):
            self.look()
            opens_pr = self.branch.revision is None
            committed = list(self.pending)
            self._commit_until_landed(uploads)
            if self.options.pr and committed:
                self._settle_pull_request(committed, uploads, is_fresh=opens_pr)

    def look(self, before: int | None = None) -> None:
        """Reads the destination again, leaving out pull requests from the number `before` on."""
        destination = look_at(self.account, self.repo, self.folder, with_pull_requests=self.options.pr)
        self._destination: Destination = destination.before(before) if before else destination
        # Another job may have taken the top of the repo since the uploads began.
        others = list(self._destination.base.outputs)
        for index, record in self.pending.items():
            placement = Placement(beside_original=True) if self.options.pr else place_in_repo(record, others)
            if index not in self._placements or placement.beside_original:
                self._placements[index] = placement
            others.append(self._placements[index].apply(record))
        self._note_done()

    def _note_done(self) -> None:
        destination = self._destination
        places = [(destination.main, destination.user)]
        places += [(pr.contents, pr.author) for pr in destination.pull_requests]
        for contents, author in places:
            is_own = author == destination.user
            for index in self.pending:
                if self._may_count(contents, index, is_own=is_own) and (old := self._find(contents, index)):
                    is_new = self.may_have_landed and is_own
                    self.outcomes[index] = Outcome(old, contents.pr_number, is_new=is_new)
                    if not is_new:
                        self.changes[index] = Changes(notes=self._notes_on(old, contents, index))
                    if not is_own:
                        self._add_note(
                            index, f"{author} opened that pull request. --overwrite opens your own."
                        )

    def _may_count(self, contents: Contents, index: int, *, is_own: bool) -> bool:
        """Tells whether an output found there counts as done. With `overwrite`, nothing from before does."""
        if not self.options.overwrite:
            return True
        if not is_own or not self._records[index].is_finished or not contents.snapshot:
            return False
        if self.options.pr and contents.pr_number is None:
            return True  # It is merged, and a pull request that changes nothing helps nobody.
        return self.may_have_landed and contents.snapshot.commit not in self._parents

    def _find(self, contents: Contents, index: int) -> OutputRecord | None:
        planned = self.planned[index]
        record = self._records[index]
        # Where a plan could have matched and did not, the receipt is renewed even for the same bytes.
        # Otherwise every later run would convert again.
        plan_must_match = not record.is_finished or (planned.key is not None and not planned.is_finished)
        for old in contents.whole_outputs:
            if lacks_evaluation(old, planned) or (plan_must_match and not will_be_the_same(old, planned)):
                continue
            if not record.is_finished or has_the_same_bytes(old, self._placements[index].apply(record)):
                return old
        return None

    def _notes_on(self, old: OutputRecord, contents: Contents, index: int) -> list[str]:
        siblings = [other for other in contents.outputs if other is not old]
        return [*metadata_notes(old, self.planned[index]), *outdated_notes(siblings, old)]

    def _add_note(self, index: int, note: str) -> None:
        self.changes[index] = replace(self.changes[index], notes=[*self.changes[index].notes, note])

    def _placed(self) -> list[OutputRecord]:
        return [self._placements[index].apply(record) for index, record in self.pending.items()]

    def _commit_until_landed(
        self, uploads: Mapping[int, Mapping[str, CommitOperationAdd]], before: int | None = None
    ) -> None:
        outage = self._hub.outage()
        lost_races = 0
        while self.pending:
            try:
                self._commit_once(uploads)
            except httpx2.HTTPError as error:
                if status_of(error) in _HEAD_MOVED:
                    lost_races += 1
                    self._wait_for_turn(lost_races)
                    self.look(before)
                    continue
                outage.wait_after(error)
                self._wait_for_landing(error, before)
        outage.end()

    def _wait_for_turn(self, lost_races: int) -> None:
        if lost_races >= _MOST_LOST_RACES:
            raise HubconvError(
                f"Other commits to {self.repo} came first {lost_races} times.",
                "Run again when it is quieter; what was uploaded is not sent twice.",
            ) from None
        # At random, or jobs that collided once would collide every time.
        self._hub.patience.back_off(random.uniform(-2, min(lost_races, 4)))

    def _wait_for_landing(self, error: Exception, before: int | None) -> None:
        """Looks for a commit that failed, in case it landed anyway.

        On a branch, `parent_commit` stops a second landing. Nothing stops a second pull request.
        """
        looks = 1
        if self.branch.revision is None and self.may_have_landed:
            looks = _LOOKS_AFTER_TIMEOUT if status_of(error) in _TIMEOUTS else _LOOKS_AFTER_FAILURE
        for look in range(1, looks + 1):
            if look > 1:
                self._hub.patience.back_off(min(look, _LOOKS_AFTER_FAILURE))
            self.look(before)
            if not self.pending:
                return

    def _commit_once(self, uploads: Mapping[int, Mapping[str, CommitOperationAdd]]) -> None:
        base = self._destination.base
        overwrite = self.options.overwrite
        if base.snapshot is None:
            raise HubconvError(f"{self.repo} was deleted during the upload.", "Run again.")
        outputs = {
            i: Placed.of(record, self._placements[i], uploads[i]) for i, record in self.pending.items()
        }
        records = [output.record for output in outputs.values()]
        self.visibility = choose_visibility(self.repo, base.snapshot, self.options, records)
        occupancy = base.make_room(self.repo, records, overwrite=overwrite)
        card = base.card.with_text_from_disk(self.owner_text)
        commit = Commit(self.branch, base, list(outputs.values()), occupancy, card, overwrite=overwrite)
        self.changes |= zip(
            outputs, occupancy.with_notes(card.notes(overwrite=overwrite)).changes, strict=True
        )
        self._parents.add(base.snapshot.commit)
        was_in_doubt = self.may_have_landed
        self.may_have_landed = True
        try:
            opened = commit.send(self._hub, base.snapshot.commit)
        except UploadsMissing:
            self.may_have_landed = was_in_doubt
            raise
        except httpx2.HTTPError as error:
            was_refused = status_of(error) not in _TIMEOUTS and int(status_of(error) or 0) < 500
            if was_refused or got_no_connection(error):
                self.may_have_landed = was_in_doubt
            raise
        self.may_have_landed = was_in_doubt
        for index, output in outputs.items():
            self.outcomes[index] = Outcome(output.record, opened or base.pr_number, is_new=True)

    def _settle_pull_request(
        self,
        committed: Sequence[int],
        uploads: Mapping[int, Mapping[str, CommitOperationAdd]],
        *,
        is_fresh: bool,
    ) -> None:
        """Closes duplicates and updates the description.

        The files have landed, so a failure is only a note.
        """
        opened = self.outcomes[committed[0]].pr_number if is_fresh else None
        try:
            with self._hub.explaining(self.repo, "looking for a duplicate of the pull request"):
                if opened:
                    self._join_earlier(opened, committed, uploads)
                self.look()
                self.close_duplicates(opened)
        except HubconvError as error:
            note = f"Another pull request may overlap with this one. {error.worded(as_flag)}"
            self._add_note(committed[0], note)
            return
        pr = self._destination.own_pull_request
        if pr and pr.number != opened and self.outcomes[committed[0]].is_new:
            merged = {output.key for output in self._destination.main.outputs}
            proposed = [output for output in pr.contents.outputs if output.key not in merged]
            for note in pull_requests.describe(self._hub, self.repo, pr, proposed or pr.contents.outputs):
                self._add_note(committed[0], note)

    def _join_earlier(
        self, opened: int, committed: Sequence[int], uploads: Mapping[int, Mapping[str, CommitOperationAdd]]
    ) -> None:
        """Moves the outputs to any pull request that another job opened just before this one."""
        landed = {index: self.outcomes.pop(index) for index in committed}
        try:
            self.look(before=opened)
            if self._destination.own_pull_request:
                self._commit_until_landed(uploads, before=opened)
        finally:
            self.outcomes = landed | self.outcomes

    def close_duplicates(self, opened: int | None = None) -> None:
        """Closes each pull request of the caller's whose files an older one has too.

        Someone else's counts only against the one that this job just `opened`: the rest were meant.
        """
        destination = self._destination
        for position, pr in enumerate(destination.pull_requests):
            if pr.author != destination.user or not pr.has_our_title:
                continue
            for older in destination.pull_requests[:position]:
                counts = older.author == pr.author or (pr.number == opened and not self.options.overwrite)
                if counts and pr.adds_nothing_to(older, destination.main):
                    note = pull_requests.close_duplicate(self._hub, self.repo, pr, older)
                    self._add_note(next(iter(self.planned)), note)
                    break


def plan_publications(
    account: Account, options: Publishing, records: Sequence[OutputRecord]
) -> list[Publication]:
    groups: dict[tuple[str, str], dict[int, OutputRecord]] = {}
    for index, record in enumerate(records):
        repo = _repo_for(record, options)
        repo = repo if "/" in repo else f"{account.name}/{repo}"
        if options.push and repo.lower() in [(each.repo or "").lower() for each in record.sources]:
            raise HubconvError(
                f"{repo} is the source itself.", Phrase("Use --pr to add to it, or choose another --repo.")
            )
        groups.setdefault((repo, variant_folder(record) if options.pr else ""), {})[index] = record
    return [Publication(account, options, repo, folder, group) for (repo, folder), group in groups.items()]


def _repo_for(record: OutputRecord, options: Publishing) -> str:
    suffix = lora_suffix(record.source, (lora.source for lora in record.loras))
    if options.repo:
        return with_name(options.repo, record.source.name, suffix)
    if not options.pr:
        return default_name(record.source.name, record.label, suffix)
    if record.source.repo is None:
        raise HubconvError(
            Phrase("The source is local, so --pr has no repo to go to."), Phrase("Name one with --repo.")
        )
    return record.source.repo
