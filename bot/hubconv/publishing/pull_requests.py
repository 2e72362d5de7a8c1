"""Finding and updating earlier pull requests."""

from collections.abc import Iterator
from itertools import islice

import httpx2
from huggingface_hub import Discussion

from hubconv.hub.client import Hub
from hubconv.hub.snapshot import open_snapshot
from hubconv.publishing.contents import Contents
from hubconv.publishing.rights import Account

MAX_OPEN_PULL_REQUESTS = 1000


def open_pull_requests(
    account: Account, repo: str, folder: str, title: str
) -> Iterator[tuple[Contents, str]]:
    """Those with a receipt in `folder`, with their author: the caller's under any title, others' under ours.

    A failed listing is an error. Taking it for "none" is how duplicates pile up.
    """
    hub = account.hub

    def listing() -> list[Discussion]:
        found = hub.api.get_repo_discussions(repo, discussion_type="pull_request", discussion_status="open")
        return list(islice(found, MAX_OPEN_PULL_REQUESTS))

    with account.refusing_pull_requests(repo):
        listed = hub.retry(listing)
    for pr in listed:
        if pr.title == title or pr.author == account.name:
            snapshot = open_snapshot(hub, repo, f"refs/pr/{pr.num}", use_cache=False)
            if (contents := Contents(snapshot, folder, pr.num)).receipt:
                yield contents, pr.author


def update_description(hub: Hub, repo: str, number: int, description: str) -> list[str]:
    """The files have landed by now, so a failure here is only a note."""
    try:
        events = hub.retry(lambda: hub.api.get_discussion_details(repo, number)).events
        first = next(event for event in events if event.type == "comment")
        hub.retry(lambda: hub.api.edit_discussion_comment(repo, number, first.id, description))
    except (httpx2.HTTPError, StopIteration):
        return ["The pull request has the new files, but its description could not be updated."]
    return []
