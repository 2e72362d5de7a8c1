"""Publishes outputs that are on disk: `hubconv.push`, and the second half of `convert` with an output."""

import os
import threading
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from hubconv.card.snippets import Location
from hubconv.failures import explaining_os_errors
from hubconv.publishing.publication import Publication, plan_publications
from hubconv.publishing.rights import Account
from hubconv.publishing.uploader import Uploader
from hubconv.request import Publishing
from hubconv.results import OnProgress, OutputResult, Result, reporter
from hubconv.sources import Access
from hubconv.verification import open_output
from hubconv_core.blob import LocalBlob
from hubconv_core.errors import HubconvError
from hubconv_core.receipt import OutputRecord
from hubconv_core.source.tree import Tree, join
from hubconv_core.verification import Verifier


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
        if not dry_run and any(publication.pending for publication in publications):
            check_intact(tree, records, access, progress)
            prepare(publications)
            publish_from_disk(publications, records, [root] * len(records), progress)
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


def check_intact(
    tree: Tree, records: Sequence[OutputRecord], access: Access, progress: OnProgress | None
) -> None:
    verifier = Verifier(tree, reporter("verifying", progress, access.cancel))
    verifier.check_files(records)
    if verifier.problems:
        raise HubconvError(f"The output differs from its receipt: {min(verifier.problems)} Convert it again.")


def prepare(publications: Sequence[Publication]) -> None:
    for publication in publications:
        if publication.pending:
            publication.prepare()


def publish_from_disk(
    publications: Sequence[Publication],
    records: Sequence[OutputRecord],
    roots: Sequence[Path],
    progress: OnProgress | None,
) -> None:
    for publication in [publication for publication in publications if publication.pending]:
        with closing(Uploader(publication.account.hub, progress)) as uploader:
            for index in publication.pending:
                paths = publication.paths(index)
                for file in [file for file in records[index].files if file.path in paths]:
                    uploader.expect(publication.branch, paths[file.path], file.bytes)
                    uploader.add(
                        publication.branch, paths[file.path], roots[index] / file.path, str(file.sha256)
                    )
            uploader.finish()
            publication.commit(dict(enumerate(records)), uploader.operations[publication.branch])


def with_outcome(result: OutputResult, index: int, publications: Sequence[Publication]) -> OutputResult:
    publication = next(publication for publication in publications if index in publication.planned)
    if (outcome := publication.outcomes.get(index)) is None:
        return result.model_copy(update={"url": publication.url})
    changes: dict[str, object] = {
        "url": outcome.url,
        "status": "published" if outcome.is_new else "up to date",
    }
    if result.path is None:
        record = outcome.record
        files = [
            file.model_copy(update={"path": join(publication.folder, file.path)}) for file in record.files
        ]
        changes |= {"files": files, "error": record.error, "source_bytes": record.source_bytes}
        changes["weight_bytes"] = record.weight_bytes
    result = result._published_as(outcome.record, Location(publication.repo, publication.folder))
    return result.model_copy(update={**changes, "notes": [*result.notes, *outcome.notes]})
