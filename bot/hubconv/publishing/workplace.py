"""The folder where a push converts its files, and where the same command finds them again."""

import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hubconv.output.staging import OutputBusy, Staging, user_number
from hubconv.publishing.publication import Publication
from hubconv_core.receipt.fingerprint import digest_of

# Unlike /tmp, it is on a disk, and is not emptied when the machine starts.
_LASTING_TEMPORARY = Path("/var/tmp")


def work_root() -> Path:
    usual = Path(tempfile.gettempdir())
    is_chosen = "TMPDIR" in os.environ or usual != Path("/tmp")
    return usual if is_chosen or not os.access(_LASTING_TEMPORARY, os.W_OK) else _LASTING_TEMPORARY


def staging_for(publications: Sequence[Publication]) -> Staging:
    """Gives a folder that goes by where the outputs go, so that a changed job clears the older work."""
    outputs = [
        (each.repo, each.folder, record.title, record.loader, record.source.name, record.source.component)
        for each in publications
        for record in each.planned.values()
    ]
    return _staging(digest_of([user_number(), sorted(map(repr, outputs))])[:12])


@contextmanager
def locked_or_another(usual: Staging) -> Iterator[Staging]:
    """Enters the folder, or one that no rerun will find if the same job is running already."""
    with ExitStack() as stack:
        try:
            staging = stack.enter_context(usual)
        except OutputBusy:
            staging = stack.enter_context(_staging(secrets.token_hex(6)))
        yield staging


def _staging(name: str) -> Staging:
    return Staging(work_root() / f"push-{name}", is_file=True, is_private=True)
