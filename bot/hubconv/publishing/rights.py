"""What a token may do, and who may see the result. All of it is settled before any work."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from huggingface_hub import CommitOperationAdd, constants
from huggingface_hub.errors import HfHubHTTPError

from hubconv.hub.client import Hub
from hubconv.hub.failures import status_of
from hubconv.hub.snapshot import Snapshot
from hubconv.job.request import Publishing
from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase, Setting
from hubconv_core.receipt.records import OutputRecord


class Account:
    def __init__(self, hub: Hub, name: str | None = None) -> None:
        if not hub.token:
            raise HubconvError("Publishing needs a token with write access.", Phrase("Sign in (--token)."))
        self.hub = hub
        self._name = name

    @property
    def name(self) -> str:
        """Gives the user's name.

        The Hub limits that route tightly, so it is asked once and only if needed.
        """
        if self._name is None:
            with self.hub.explaining("your account", "checking the token"):
                self._name = str(self.hub.retry(lambda: self.hub.api.whoami())["name"])
        return self._name

    def check_may_write(self, repo: str) -> None:
        remedy = Phrase("Use a token with write access to it, or open a pull request with --pr.")
        with self._refusing(repo, f"write to {repo}", remedy):
            self.hub.retry(lambda: self.hub.api.auth_check(repo, write=True))

    def check_may_propose(self, repo: str, pr_number: int | None) -> None:
        """Checks the right to open a pull request.

        The Hub has no route for this, but it checks the same rights when asked how to upload a file.
        """
        probe = CommitOperationAdd("hubconv-probe.txt", b"probe")
        revision = f"refs/pr/{pr_number}" if pr_number else None
        with self.refusing_pull_requests(repo):
            self.hub.retry(
                lambda: self.hub.api.preupload_lfs_files(
                    repo, [probe], revision=revision, create_pr=not revision
                )
            )

    def check_card(self, repo: str, card: str) -> None:
        """Has the Hub validate the card now, since it would refuse the commit after the upload."""

        def validate() -> None:
            url = f"{constants.ENDPOINT}/api/validate-yaml"
            request = {"content": card, "repoType": "model"}
            response = self.hub.prepare_session().post(url, json=request, headers=self.hub.headers)
            if response.status_code == 400:
                raise HubconvError(
                    "The Hub rejects the card's metadata, which comes from the source's card: "
                    f"{self.hub.redact(response.text)[:300]}.",
                    "Correct it in the source.",
                )
            response.raise_for_status()

        with self.hub.explaining(repo, "checking the card"):
            self.hub.retry(validate)

    def create(self, repo: str, visibility: str) -> bool:
        """Creates the repo, and returns False if it was there by then."""
        remedy = Phrase("Use a token with write access, and a --repo under your own name or organization.")
        with self._refusing(repo, f"create {repo}", remedy):
            try:
                self.hub.retry(lambda: self.hub.api.create_repo(repo, private=visibility != "public"))
            except HfHubHTTPError as error:
                if status_of(error) != 409:
                    raise
                return False
        return True

    def has_discussions(self, repo: str) -> bool:
        with self.hub.explaining(repo, f"looking at {repo}"):
            return self.hub.retry(lambda: any(self.hub.api.get_repo_discussions(repo)))

    def delete(self, repo: str) -> None:
        with self._refusing(repo, f"delete {repo}", "Delete it in the repo's settings."):
            self.hub.retry(lambda: self.hub.api.delete_repo(repo, missing_ok=True))

    def set_visibility(self, repo: str, visibility: str) -> None:
        gated = "manual" if visibility == "gated" else False
        with self._refusing(repo, f"make {repo} {visibility}", "Change that in the repo's settings."):
            self.hub.retry(
                lambda: self.hub.api.update_repo_settings(repo, private=visibility == "private", gated=gated)  # type: ignore[arg-type]
            )

    def refusing_pull_requests(self, repo: str) -> AbstractContextManager[None]:
        remedy = Phrase(
            "Check that the token has write access; if pull requests are disabled there, use --push."
        )
        return self._refusing(repo, f"open a pull request on {repo}", remedy)

    @contextmanager
    def _refusing(self, repo: str, action: str, remedy: str | Phrase) -> Iterator[None]:
        with self.hub.explaining(repo, f"trying to {action}"):
            try:
                yield
            except HfHubHTTPError as error:
                if status_of(error) != 403:
                    raise
                reason = self.hub.redact(error.server_message or "forbidden")[:200].rstrip(".")
                raise HubconvError(f"This token cannot {action} ({reason}).", remedy) from None


def visibility_of(snapshot: Snapshot) -> str:
    if snapshot.private:
        return "private"
    return "gated" if snapshot.gated else "public"


def choose_visibility(
    repo: str, snapshot: Snapshot | None, options: Publishing, records: Sequence[OutputRecord]
) -> str:
    """Gives the visibility that the repo must have. Only a new or empty repo is ever changed to fit."""
    restricted = [
        source.name
        for record in records
        for source in record.sources
        if source.restricted and (source.repo or "").lower() != repo.lower()
    ]
    wanted = options.visibility or ("private" if restricted else None)
    if snapshot is None:
        return wanted or "public"
    current = visibility_of(snapshot)
    if wanted in (None, current) or (options.visibility and options.push and not snapshot.tree.files):
        return wanted or current
    if options.visibility:
        raise HubconvError(
            f"{repo} is {current}, not {wanted}, and hubconv leaves that to you once a repo has files.",
            Phrase("Change it at {}/{}/settings, or choose another --repo.", constants.ENDPOINT, repo),
        )
    raise HubconvError(
        f"{restricted[0]} is private or gated, but {repo} is {current}.",
        Phrase("Choose a private --repo, or pass {} if its licence lets you share it.", Setting(current)),
    )
