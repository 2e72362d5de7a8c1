"""Publishes outputs that are on disk: `hubconv.push`, and the second half of `convert` with an output."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import CommitOperationAdd

from hubconv.card.snippets import Location
from hubconv.failures import explaining_os_errors
from hubconv.planning import with_changes
from hubconv.publishing.delivery import delivering, prepare, publish_each
from hubconv.publishing.publication import Publication, plan_publications
from hubconv.publishing.rights import Account
from hubconv.publishing.uploader import Uploader
from hubconv.request import Publishing
from hubconv.results import OnProgress, OutputResult, Result
from hubconv.sources import Access
from hubconv.verification import check_intact, open_output
from hubconv_core.blob import LocalBlob
from hubconv_core.errors import HubconvError
from hubconv_core.receipt import OutputRecord
from hubconv_core.source.tree import Tree, join


def push(
    folder: str | os.PathLike[str],
    *,
    pr: bool = False,
    repo: str | None = None,
    private: bool = False,
    public: bool = False,
    gated: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    token: str | bool | None = None,
    progress: OnProgress | None = None,
    cancel: threading.Event | None = None,
) -> Result:
    """Publish a folder or file that `convert` wrote, after checking it against its receipt."""
    given = {name: value for name, value in locals().items() if name in Publishing.model_fields}
    options, access = Publishing.of(**given, push=not pr), Access(token, cancel)
    path = Path(folder).expanduser().absolute()
    with explaining_os_errors():
        if not path.exists():
            raise HubconvError(f"{folder} does not exist. Give a folder that hubconv wrote.")
        tree, records = open_output(str(path), access)
        publications = plan_publications(Account(access.hub), options, records)
        root = _root_of(tree, records[0])
        if not dry_run:
            if any(publication.pending for publication in publications):
                check_intact(tree, records, access, progress)
            with delivering(publications, progress) as uploader:
                prepare(publications)
                publish_from_disk(publications, records, [root] * len(records), uploader)
    outputs = [
        with_outcome(OutputResult.of(record, path=root, status="planned"), index, publications)
        for index, record in enumerate(records)
    ]
    return Result(source=records[0].source, outputs=outputs)


def _root_of(tree: Tree, record: OutputRecord) -> Path:
    for file in record.files:
        if isinstance(blob := tree.files.get(file.path), LocalBlob):
            return blob.path.parents[file.path.count("/")]
    raise HubconvError("None of the files in the receipt is there. Convert the source again.")


def publish_from_disk(
    publications: Sequence[Publication],
    records: Sequence[OutputRecord],
    roots: Sequence[Path],
    uploader: Uploader,
) -> None:
    for publication in publications:
        publication.take_finished(dict(enumerate(records)))
        for index, record in publication.pending.items():
            paths = publication.paths(index)
            for file in record.files:
                if file.path in paths:
                    uploader.expect(publication.branch, paths[file.path], file.bytes)

    def publish(publication: Publication) -> None:
        uploads: dict[int, dict[str, CommitOperationAdd]] = {}
        for index, record in publication.pending.items():
            hashes = {file.path: str(file.sha256) for file in record.files}
            uploads[index] = {
                own: uploader.add(publication.branch, path, roots[index] / own, hashes[own])
                for own, path in publication.paths(index).items()
            }
        uploader.finish()
        publication.commit(uploads)

    publish_each(publications, publish)


def with_outcome(result: OutputResult, index: int, publications: Sequence[Publication]) -> OutputResult:
    publication = next(publication for publication in publications if index in publication.planned)
    place = f"{publication.folder}/" if publication.folder else ""
    if result.path:
        place = f"{publication.repo}:{place}"
    result = with_changes(result, publication.changes[index], place)
    facts: dict[str, object] = {"url": publication.url(index), "visibility": publication.visibility}
    if (outcome := publication.outcomes.get(index)) is None:
        # A dry run, in which the copy on disk may be done already.
        return result.model_copy(update=facts | {"status": "planned"})
    facts["status"] = "published" if outcome.is_new else "up to date"
    if result.path is None:
        record = outcome.record
        facts["files"] = [
            file.model_copy(update={"path": join(publication.folder, file.path)}) for file in record.files
        ]
        facts |= {
            "error": record.error,
            "source_bytes": record.source_bytes,
            "weight_bytes": record.weight_bytes,
        }
    result = result._published_as(outcome.record, Location(publication.repo, publication.folder))
    return result.model_copy(update=facts)
