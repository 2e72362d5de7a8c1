"""Publishes outputs that are on disk: `hubconv.push`, and the second half of `convert` with an output."""

from collections.abc import Sequence
from pathlib import Path

from hubconv.card.owner_text import EarlierCard
from hubconv.job.results import OutputResult
from hubconv.output.local_folder import card_in
from hubconv.output.occupancy import with_changes
from hubconv.publishing.delivery import publish_each
from hubconv.publishing.publication import Publication
from hubconv.uploading.payloads import FileOnDisk
from hubconv.uploading.uploader import Uploader
from hubconv_core.loaders.snippets import Location
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import join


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
                    uploader.expect((publication.branch, paths[file.path]), file.bytes)

    def publish(publication: Publication) -> None:
        branch = publication.branch
        paths = {index: publication.paths(index) for index in publication.pending}
        # By their paths in the repo, since outputs that share one share its licence file.
        payloads = {
            paths[index][file.path]: FileOnDisk(roots[index] / file.path, str(file.sha256))
            for index, record in publication.pending.items()
            for file in record.files
            if file.path in paths[index]
        }
        for path, payload in payloads.items():
            uploader.add((branch, path), payload)
        uploader.finish()
        uploads = {
            index: {own: uploader.operations[branch, path] for own, path in paths[index].items()}
            for index in paths
        }
        cards = [EarlierCard.of(card_in(root), None) for root in {roots[index]: None for index in uploads}]
        publication.owner_text = b"\n\n".join(card.owner_text for card in cards if card.owner_text)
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
            "evaluation": record.evaluation,
            "source_bytes": record.source_bytes,
            "weight_bytes": record.weight_bytes,
        }
    result = result._published_as(outcome.record, Location(publication.repo, publication.folder))
    return result.model_copy(update=facts)
