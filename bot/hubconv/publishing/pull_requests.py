"""Finding earlier pull requests, updating their text, and closing duplicates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import httpx2
from huggingface_hub import Discussion

from hubconv.card.render import pull_request_description
from hubconv.hub.client import Hub
from hubconv.hub.snapshot import open_snapshot
from hubconv.output.sameness import has_the_same_bytes
from hubconv.publishing.contents import Contents
from hubconv.publishing.rights import Account
from hubconv_core.loaders.snippets import Location
from hubconv_core.receipt.records import OutputRecord

MAX_OPEN_PULL_REQUESTS = 1000
# The Hub refuses a longer one.
_MAX_TITLE_LENGTH = 200


@dataclass(frozen=True)
class PullRequest:
    number: int
    author: str
    # False if someone has renamed it, or if it was opened for something else.
    has_our_title: bool
    contents: Contents

    def adds_nothing_to(self, other: "PullRequest", main: Contents) -> bool:
        """Tells whether closing it would lose no output, and no file that someone added by hand."""
        known = other.contents.paths_in_repo | main.paths_in_repo
        return self.contents.paths_in_repo <= known and all(
            any(has_the_same_bytes(kept, output) for kept in other.contents.whole_outputs)
            for output in self.contents.outputs
        )


def title_for(records: Sequence[OutputRecord], folder: str, verb: str = "Add") -> str:
    """Gives the title of a commit or a pull request."""
    targets = list(dict.fromkeys(record.title for record in records))
    title = f"{verb} {', '.join(targets)}{_ending(folder)}"
    if len(title) > _MAX_TITLE_LENGTH:
        return f"{verb} {len(targets)} kinds of{_ending(folder)}"
    return title


def _ending(folder: str) -> str:
    return f" weights in {folder}/ (hubconv)" if folder else " weights (hubconv)"


def open_pull_requests(account: Account, repo: str, folder: str) -> list[PullRequest]:
    """Lists those with a receipt in `folder`, oldest first: the caller's under any title, others' under ours.

    A failed listing is an error. Taking it for "none" is how duplicates pile up.
    """
    hub = account.hub

    def listing() -> list[Discussion]:
        found = hub.api.get_repo_discussions(repo, discussion_type="pull_request", discussion_status="open")
        return list(islice(found, MAX_OPEN_PULL_REQUESTS))

    with account.refusing_pull_requests(repo):
        listed = hub.retry(listing)
    found = []
    for pr in sorted(listed, key=lambda pr: pr.num):
        has_our_title = bool(re.fullmatch(f"(Add|Update) .*{re.escape(_ending(folder))}", pr.title))
        if has_our_title or pr.author == account.name:
            snapshot = open_snapshot(hub, repo, f"refs/pr/{pr.num}", use_cache=False)
            if (contents := Contents(snapshot, folder, pr.num)).receipt:
                found.append(PullRequest(pr.num, pr.author, has_our_title, contents))
    return found


def describe(hub: Hub, repo: str, pr: PullRequest, proposed: Sequence[OutputRecord]) -> list[str]:
    """Makes its text cover all that it now adds. The files have landed, so a failure is only a note."""
    folder = pr.contents.folder
    description = pull_request_description(proposed, Location(repo, folder))
    try:
        details = hub.retry(lambda: hub.api.get_discussion_details(repo, pr.number))
        first = next(event for event in details.events if event.type == "comment")
        hub.retry(lambda: hub.api.edit_discussion_comment(repo, pr.number, first.id, description))
        title = title_for(proposed, folder)
        if pr.has_our_title and details.title != title:
            hub.retry(lambda: hub.api.rename_discussion(repo, pr.number, title))
    except (httpx2.HTTPError, StopIteration):
        return ["The pull request has the new files, but its title or description could not be updated."]
    return []


def close_duplicate(hub: Hub, repo: str, duplicate: PullRequest, kept: PullRequest) -> str:
    """Returns a note for the user."""
    comment = f"Closed by hubconv, since #{kept.number} has the same files."
    try:
        hub.retry(lambda: hub.api.change_discussion_status(repo, duplicate.number, "closed", comment=comment))
    except httpx2.HTTPError:
        return f"Pull request {duplicate.number} repeats this one, and could not be closed. Close it by hand."
    return f"Pull request {duplicate.number} repeated this one, and was closed."
