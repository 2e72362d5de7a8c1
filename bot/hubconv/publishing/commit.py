"""The files of one commit: uploads under their final paths, the card and receipt, and deletions."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete
from huggingface_hub.errors import HfHubHTTPError

from hubconv.card.owner_text import EarlierCard
from hubconv.card.render import PICTURE_NAME, pull_request_description, render_documents
from hubconv.hub.client import Hub
from hubconv.hub.failures import is_passing
from hubconv.output.occupancy import Occupancy
from hubconv.publishing.contents import Contents
from hubconv.publishing.placement import INDEX_SUFFIX, Placement
from hubconv.publishing.pull_requests import title_for
from hubconv.uploading.payloads import Branch
from hubconv.uploading.xet import as_http_error
from hubconv_core.errors import OutsideFailure
from hubconv_core.loaders.snippets import Location
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import join


class UploadsMissing(OutsideFailure):
    """The Hub refused a commit, since it lacks a file that was uploaded for it."""

    def __init__(self, repo: str, said: str) -> None:
        super().__init__(f"The Hub has lost a file that was uploaded to {repo}.", "Run again.")
        self._words = said.split()

    def names(self, path: str) -> bool:
        return path in self._words


@dataclass(frozen=True)
class Placed:
    """An output as the repo will hold it. Paths are relative to the receipt."""

    record: OutputRecord
    files: Mapping[str, CommitOperationAdd]

    @classmethod
    def of(
        cls, record: OutputRecord, placement: Placement, uploads: Mapping[str, CommitOperationAdd]
    ) -> "Placed":
        """Moves an output's uploads to their place in the repo.

        `uploads` go by their paths in the output. An index must follow its shards' new names.
        """
        paths = placement.paths(record)
        files = {paths[own]: upload for own, upload in uploads.items() if own in paths}
        listed = []
        for file in record.files:
            if file.path in paths and file.path.endswith(INDEX_SUFFIX) and placement.variant(record):
                with uploads[file.path].as_file() as original:
                    data = placement.renamed_index(record, original.read())
                files[paths[file.path]] = CommitOperationAdd(paths[file.path], data)
                file = file.model_copy(update={"bytes": len(data), "sha256": sha256(data).hexdigest()})
            listed.append(file)
        return cls(placement.apply(record.model_copy(update={"files": listed})), files)


@dataclass(frozen=True)
class Commit:
    branch: Branch
    base: Contents
    outputs: Sequence[Placed]
    occupancy: Occupancy
    earlier_card: EarlierCard
    overwrite: bool

    def send(self, hub: Hub, parent: str) -> int | None:
        """Returns the number of the pull request that it opened, if it did."""
        records = [output.record for output in self.outputs]
        location = Location(self.branch.repo, self.base.folder)
        opens_pr = self.branch.revision is None
        is_update = len(self.occupancy.displaced) >= len(records)
        try:
            result = hub.api.create_commit(
                self.branch.repo,
                self._operations(records, location),
                commit_message=title_for(records, self.base.folder, "Update" if is_update else "Add"),
                commit_description=pull_request_description(records, location) if opens_pr else "",
                revision=self.branch.revision,
                create_pr=opens_pr,
                parent_commit=parent,
            )
        except HfHubHTTPError as error:
            if not is_passing(error) and "LFS pointer" in (error.server_message or ""):
                raise UploadsMissing(self.branch.repo, str(error.server_message)) from None
            raise
        except ConnectionError as error:
            raise as_http_error(error) from None
        except (json.JSONDecodeError, RuntimeError) as error:
            # The client parses an error page as JSON, and wraps failures of the picture's upload.
            if isinstance(error.__cause__, httpx2.HTTPError):
                raise error.__cause__ from None
            raise httpx2.ReadError(type(error).__name__) from None
        return result.pr_num

    def _operations(
        self, records: Sequence[OutputRecord], location: Location
    ) -> list[CommitOperationAdd | CommitOperationDelete]:
        base = self.base
        listed = _in_order(base.outputs, [*self.occupancy.remaining, *records])
        documents = render_documents(listed, location, self.earlier_card, overwrite=self.overwrite)
        stale = self.occupancy.stale
        if base.receipt and PICTURE_NAME in base.sizes and PICTURE_NAME not in documents:
            stale.append(PICTURE_NAME)
        # Outputs that share a repo may share files, such as its licence.
        uploads = {path: upload for output in self.outputs for path, upload in output.files.items()}
        return [
            *(_at(upload, join(base.folder, path)) for path, upload in uploads.items()),
            *(CommitOperationAdd(join(base.folder, name), data) for name, data in documents.items()),
            *(CommitOperationDelete(join(base.folder, path), is_folder=False) for path in stale),
        ]


def _at(upload: CommitOperationAdd, path: str) -> CommitOperationAdd:
    operation = copy.copy(upload)
    operation.path_in_repo = path
    return operation


def _in_order(old: Sequence[OutputRecord], new: Sequence[OutputRecord]) -> list[OutputRecord]:
    """Sorts the outputs so that an updated one keeps its place on the card."""
    places = {record.identity: place for place, record in enumerate(old)}
    return sorted(new, key=lambda record: places.get(record.identity, len(old)))
