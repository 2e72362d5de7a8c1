"""One look at a repo and its open pull requests."""

from dataclasses import dataclass, field, replace

from hubconv.hub.client import NotFound
from hubconv.hub.snapshot import open_snapshot
from hubconv.publishing.contents import Contents
from hubconv.publishing.pull_requests import PullRequest, open_pull_requests
from hubconv.publishing.rights import Account


@dataclass(frozen=True)
class Destination:
    main: Contents
    # Oldest first. Empty unless the job opens a pull request.
    pull_requests: list[PullRequest] = field(default_factory=list)
    # The caller's name, if there are any.
    user: str | None = None

    @property
    def own_pull_request(self) -> PullRequest | None:
        """Gives the pull request to add to. It is the oldest, so that jobs which run at once agree."""
        for pr in self.pull_requests:
            # Once a folder is merged, every later pull request has its receipt too.
            if pr.author == self.user and pr.contents.outputs != self.main.outputs:
                return pr
        return None

    @property
    def base(self) -> Contents:
        """Gives the contents that the next commit builds on."""
        return self.own_pull_request.contents if self.own_pull_request else self.main

    def before(self, number: int) -> "Destination":
        """Gives the destination as it was before that pull request was opened."""
        return replace(self, pull_requests=[pr for pr in self.pull_requests if pr.number < number])


def look_at(account: Account, repo: str, folder: str, *, with_pull_requests: bool) -> Destination:
    try:
        main = Contents(open_snapshot(account.hub, repo, None, use_cache=False), folder)
    except NotFound:
        if with_pull_requests:
            raise
        return Destination(Contents(None, folder))
    found = open_pull_requests(account, repo, folder) if with_pull_requests else []
    return Destination(main, found, account.name if found else None)
