"""Sees a job's publications through, and after a failure says what did reach the Hub."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from hubconv.hub.client import NotFound
from hubconv.hub.snapshot import open_snapshot
from hubconv.job.failures import add_remarks
from hubconv.job.results import OnProgress
from hubconv.publishing.publication import Publication
from hubconv.publishing.rights import visibility_of
from hubconv.uploading.uploader import Uploader
from hubconv_core.errors import Cancelled, HubconvError
from hubconv_core.phrases import Phrase


@contextmanager
def delivering(
    publications: Sequence[Publication], progress: OnProgress | None, *, is_resumable: bool = True
) -> Iterator[Uploader]:
    """Gives the uploader, and cleans up after a failure. Everything that writes to the Hub happens inside."""
    uploader = Uploader(publications[0].account.hub, progress)
    try:
        with closing(uploader):
            for publication in publications:
                publication.close_duplicates()
            yield uploader
    except BaseException as error:
        publications[0].account.hub.patience.end()
        was_stopped = isinstance(error, Cancelled | KeyboardInterrupt)
        for publication in publications:
            # Deleting a repo drops its uploads, which a rerun would rather not repeat.
            keeps_uploads = publication.branch in uploader.reached and (is_resumable or not was_stopped)
            add_remarks(error, _what_is_left(publication, keeps_uploads=keeps_uploads))
        raise


def prepare(publications: Sequence[Publication]) -> None:
    for publication in publications:
        if publication.pending:
            publication.prepare()


def publish_each(publications: Sequence[Publication], publish: Callable[[Publication], None]) -> None:
    """Publishes each in turn. One that fails does not cost the others their finished work."""
    failures = []
    for publication in publications:
        try:
            if publication.pending:
                publish(publication)
        except Cancelled:
            raise
        except HubconvError as error:
            failures.append(error)
    if len(failures) > 1:
        distinct = {str(failure): failure.message for failure in failures}
        raise HubconvError(Phrase.joining(" ", list(distinct.values()))) from failures[0]
    if failures:
        raise failures[0]


def _what_is_left(publication: Publication, *, keeps_uploads: bool) -> list[str]:
    if publication.pending and publication.may_have_landed:
        # A second Ctrl-C skips the look, and the commit is then reported as in doubt.
        with suppress(HubconvError, KeyboardInterrupt):
            publication.look()
    remarks = [
        f"{outcome.record.title} {'was published to' if outcome.is_new else 'is up to date at'} "
        f"{publication.url(index)} ({publication.visibility})."
        for index, outcome in publication.outcomes.items()
    ]
    if not publication.pending:
        return remarks
    if publication.may_have_landed:
        return [
            *remarks,
            f"A commit to {publication.url()} ({publication.visibility}) has not appeared, but the Hub may "
            "still apply it, so nothing there was removed. Running the job again finishes it either way.",
        ]
    if publication.asked_for_repo:
        remarks += _remove_if_empty(publication, keeps_uploads=keeps_uploads)
    return remarks


def _remove_if_empty(publication: Publication, *, keeps_uploads: bool) -> list[str]:
    account = publication.account
    repo = publication.repo
    url = publication.url()
    try:
        snapshot = open_snapshot(account.hub, repo, None, use_cache=False)
        if snapshot.hashes.keys() - {".gitattributes"}:
            return []  # Another job has filled it.
        left = f"The empty {visibility_of(snapshot)} repo {url} was left"
        if not publication.created_repo:
            return [f"{left}, since another job may have made it."]
        if keeps_uploads:
            return [f"{left}, so that running again need not repeat the uploads."]
        if account.has_discussions(repo):
            return [f"{left}, since it has a discussion or pull request."]
        account.delete(repo)
    except NotFound:
        return []
    except (HubconvError, KeyboardInterrupt):
        if not publication.created_repo:
            return []
        return [f"The repo {url}, which this job made, could not be removed. Delete it if it is empty."]
    return [f"The empty repo {repo}, which this job made, was removed."]
