"""Opens a single file that an option names, such as an importance matrix."""

import posixpath
from pathlib import Path
from urllib.parse import quote

from hubconv.hub.address import is_url, parse_address
from hubconv.job.access import Access
from hubconv_core.blob import Blob, Extent, LocalBlob, MemoryBlob, read_directly, sha256_of
from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase, Setting
from hubconv_core.receipt.records import GivenFile
from hubconv_core.source.tree import as_text
from hubconv_core.units import format_size

# One from the Hub is held in memory, since it is hashed first and then read in no set order.
MAX_FETCHED_BYTES = 2_000_000_000
MAX_FETCHED_BYTES_ON_A_SERVER = 200_000_000


def open_given_file(
    option: Setting, text: str, access: Access, *, most_bytes: int | None = None
) -> tuple[Blob, GivenFile]:
    blob: Blob
    if not access.hub_only and not is_url(text) and (path := Path(text).expanduser()).is_file():
        blob = LocalBlob(as_text(path.name), path)
        _check_size(option, blob.name, blob.size, most_bytes)
        address = None
    else:
        blob, address = _fetch(option, text, access, most_bytes)
    blob.digest = sha256_of(blob)
    return blob, GivenFile(name=blob.name, sha256=blob.digest, address=address)


def _check_size(option: Setting, name: str, size: int, most_bytes: int | None) -> None:
    if most_bytes and size > most_bytes:
        raise HubconvError(
            f"{name} is over {format_size(most_bytes)}.", Phrase("Give {} a smaller file.", option)
        )


def _fetch(option: Setting, text: str, access: Access, most_bytes: int | None) -> tuple[Blob, str | None]:
    from hubconv.hub.dataset_file import dataset_address, find_dataset_file

    def check(name: str, size: int) -> None:
        _check_size(option, name, size, most_bytes)
        if size > (limit := MAX_FETCHED_BYTES_ON_A_SERVER if access.hub_only else MAX_FETCHED_BYTES):
            raise HubconvError(
                f"{name} is over {format_size(limit)}.",
                Phrase("Download it, and give its path to {}.", option),
            )

    missing = HubconvError(
        Phrase("{} names no file: {}.", option, text[:200]),
        "Give a path, or a Hub file such as hf://org/model/file.",
    )
    if not is_url(text):
        raise missing
    if address := dataset_address(text):
        if not address.path or (file := find_dataset_file(access.hub, address)) is None:
            raise missing
        check(file.path, file.size)
        content = MemoryBlob(posixpath.basename(file.path), memoryview(file.fetch(access.hub)))
        return (
            content,
            f"hf://datasets/{file.repo}@{file.commit}/{quote(file.path)}" if file.is_public else None,
        )
    if not (address := parse_address(text)) or not address.path:
        raise missing
    snapshot = access.open_input(address)
    if (blob := snapshot.tree.files.get(address.path)) is None:
        raise missing
    check(blob.name, blob.size)
    content = MemoryBlob(posixpath.basename(blob.name), read_directly(Extent(blob, 0, blob.size)).data)
    is_public = not (snapshot.private or snapshot.gated)
    return content, f"hf://{snapshot.repo}@{snapshot.commit}/{quote(address.path)}" if is_public else None
