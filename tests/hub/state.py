"""Repos, commits, pull requests and tokens."""

import hashlib
import itertools
from dataclasses import dataclass, field

LFS_SUFFIXES = (".safetensors", ".bin", ".pth", ".gguf", ".png", ".model")
_serial = itertools.count()


class Refusal(Exception):
    def __init__(self, status, message, code=None, **body):
        self.status = status
        self.message = message
        self.code = code
        self.body = body


@dataclass(frozen=True)
class Account:
    name: str
    can_write: bool = True
    orgs: tuple = ()


@dataclass
class Commit:
    files: dict
    title: str = ""
    author: str = ""
    sha: str = field(default_factory=lambda: hashlib.sha1(str(next(_serial)).encode()).hexdigest())


@dataclass
class PullRequest:
    title: str
    description: str
    author: str
    commits: list
    status: str = "open"


@dataclass
class Repo:
    id: str
    private: bool = False
    gated: bool | str = False
    prs_disabled: bool = False
    # What a trusted publisher gets for its OIDC identity; None if the repo trusts none.
    publisher_token: str | None = None
    granted: set = field(default_factory=set)
    commits: list = field(default_factory=lambda: [Commit({".gitattributes": b"*.safetensors filter=lfs\n"})])
    prs: list = field(default_factory=list)

    @property
    def files(self):
        return self.commits[-1].files

    def owned_by(self, account):
        return bool(account) and self.id.partition("/")[0] in (account.name, *account.orgs)

    def update(self, files, title="Update"):
        """A value of None deletes the file."""
        merged = {path: data for path, data in {**self.files, **files}.items() if data is not None}
        self.commits.append(Commit(merged, title))
        return self.commits[-1].sha

    def merge(self, number):
        pr = self.prs[number - 1]
        self.update(pr.commits[-1].files, pr.title)
        pr.status = "merged"

    def branch(self, revision):
        if revision == "main":
            return self.commits
        number = revision.removeprefix("refs/pr/")
        if number != revision and number.isdigit() and 0 < int(number) <= len(self.prs):
            return self.prs[int(number) - 1].commits
        raise Refusal(404, "Invalid rev id", "RevisionNotFound")

    def at(self, revision):
        for commit in itertools.chain(self.commits, *(pr.commits for pr in self.prs)):
            if commit.sha == revision:
                return commit
        return self.branch(revision)[-1]


def is_lfs(path, size):
    return size > 0 and (path.endswith(LFS_SUFFIXES) or size > 10_000_000)


def git_oid(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
