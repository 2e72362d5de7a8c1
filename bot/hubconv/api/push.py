"""`hubconv.push`: publishes an output that `convert` wrote to disk."""

import os
import threading
from pathlib import Path

from hubconv.job.access import Access
from hubconv.job.failures import explaining_os_errors
from hubconv.job.request import Publishing
from hubconv.job.results import OnProgress, OutputResult, Result
from hubconv.output.opening import check_intact, open_output
from hubconv.publishing.delivery import delivering, prepare
from hubconv.publishing.from_disk import publish_from_disk, with_outcome
from hubconv.publishing.publication import plan_publications
from hubconv.publishing.rights import Account
from hubconv_core.blob import LocalBlob
from hubconv_core.errors import HubconvError
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import Tree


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
    patience: str | int | None = None,
    token: str | bool | None = None,
    progress: OnProgress | None = None,
    cancel: threading.Event | None = None,
) -> Result:
    """Publishes a folder or file that `convert` wrote, after checking it against its receipt."""
    options = Publishing.of_arguments({**locals(), "push": not pr})
    access = Access(token, cancel, patience=options.patience)
    path = Path(folder).expanduser().absolute()
    with explaining_os_errors():
        if not path.exists():
            raise HubconvError(f"{folder} does not exist.", "Give a folder that hubconv wrote.")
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
    raise HubconvError("None of the files in the receipt is there.", "Convert the source again.")
