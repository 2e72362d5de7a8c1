"""Turns a conversion's result into what the page shows: one delivery for each repo or folder."""

import base64
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hubconv import HubconvError, OutputResult, Result
from hubconv.card.groups import recommended
from hubconv.card.render import CARD_NAME, PICTURE_NAME
from hubconv.hub.snapshot import open_snapshot
from hubconv.job.access import Access
from hubconv_core.blob import Blob
from hubconv_core.loaders.base import loader_named
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import join, local_tree
from hubconv_space.jobs.outcome import Card, Delivery
from hubconv_space.jobs.packing import Packer, stands_alone
from hubconv_space.planning import address_of

# A repo's owner may have written anything into its card.
_LARGEST_DOCUMENT_BYTES = 500_000


def by_place(result: Result) -> list[list[OutputResult]]:
    """Groups the outputs by the repo, pull request or folder that they go to."""
    places = defaultdict(list)
    for output in result.outputs:
        places[output.url, output.path, output._location.folder].append(output)
    return list(places.values())


def published(outputs: Sequence[OutputResult], access: Access) -> Delivery:
    """Describes a repo. Its card comes from the Hub, since it may list earlier outputs too."""
    address = address_of(str(outputs[0].url))
    try:
        snapshot = open_snapshot(access.hub, address.repo, address.revision, use_cache=False)
        card = _card_among(snapshot.tree.files, outputs[0]._location.folder)
    except HubconvError:
        card = None
    return _delivery(outputs, card, lambda path: path)


def packed(outputs: Sequence[OutputResult], packer: Packer) -> Delivery:
    folder = Path(str(outputs[0].path))
    card = _card_among(local_tree(folder).files, "")
    delivery = _delivery(outputs, card, packer.name_of if stands_alone(outputs) else lambda path: path)
    delivery.parcels, delivery.extras = packer.parcels_of(outputs, folder)
    return delivery


def without_path(output: OutputResult) -> OutputResult:
    """Drops the server's own path, which a visitor has no use for."""
    return output.model_copy(update={"path": None})


def _delivery(outputs: Sequence[OutputResult], card: Card | None, name_of: Callable[[str], str]) -> Delivery:
    records = [output._record for output in outputs]
    best = recommended(records)
    return Delivery(
        outputs=[without_path(output) for output in outputs],
        recommended=records.index(best),
        steps=loader_named(best.loader).steps_by_app(_renamed(best, name_of), outputs[0]._location),
        card=card,
    )


def _renamed(record: OutputRecord, name_of: Callable[[str], str]) -> OutputRecord:
    files = [file.model_copy(update={"path": name_of(file.path)}) for file in record.files]
    return record.model_copy(update={"files": files})


def _card_among(files: Mapping[str, Blob], folder: str) -> Card | None:
    def read(name: str) -> bytes | None:
        blob = files.get(join(folder, name))
        if blob is None or blob.size > _LARGEST_DOCUMENT_BYTES:
            return None
        return bytes(blob.read(0, blob.size))

    text = read(CARD_NAME)
    if text is None:
        return None
    picture = read(PICTURE_NAME)
    return Card(
        text=text.decode(errors="replace"), picture=base64.b64encode(picture).decode() if picture else None
    )
