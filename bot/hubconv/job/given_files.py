"""Opens a single file that an option names, such as an importance matrix."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from hubconv.hub.address import Address, is_url, parse_address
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


@dataclass(frozen=True)
class _HubFile:
    path: str
    size: int
    # Where anyone can fetch it again. It is None in a private or gated repo.
    public_address: str | None
    fetch: Callable[[], memoryview]


def open_given_file(
    option: Setting, text: str, access: Access, *, most_bytes: int | None = None
) -> tuple[Blob, GivenFile]:
    blob: Blob
    if not access.hub_only and not is_url(text) and (path := Path(text).expanduser()).is_file():
        blob = LocalBlob(as_text(path.name), path)
        _check_size(option, blob.name, blob.size, most_bytes)
        address = None
    elif file := _find_on_hub(text, access):
        _check_size(option, file.path, file.size, most_bytes)
        _check_fits_in_memory(option, file, access)
        blob = MemoryBlob(posixpath.basename(file.path), file.fetch())
        address = file.public_address
    else:
        raise HubconvError(
            Phrase("{} names no file: {}.", option, text[:200]),
            "Give a path, or a Hub file such as hf://org/model/file.",
        )
    blob.digest = sha256_of(blob)
    return blob, GivenFile(name=blob.name, sha256=blob.digest, address=address)


def _check_size(option: Setting, name: str, size: int, most_bytes: int | None) -> None:
    if most_bytes and size > most_bytes:
        raise HubconvError(
            f"{name} is over {format_size(most_bytes)}.", Phrase("Give {} a smaller file.", option)
        )


def _check_fits_in_memory(option: Setting, file: _HubFile, access: Access) -> None:
    limit = MAX_FETCHED_BYTES_ON_A_SERVER if access.hub_only else MAX_FETCHED_BYTES
    if file.size > limit:
        raise HubconvError(
            f"{file.path} is over {format_size(limit)}.",
            Phrase("Download it, and give its path to {}.", option),
        )


def _find_on_hub(text: str, access: Access) -> _HubFile | None:
    if not is_url(text):
        return None
    # A local job never pays for importing the Hub's client.
    from hubconv.hub.dataset_file import dataset_address

    if address := dataset_address(text):
        return _in_dataset(address, access) if address.path else None
    address = parse_address(text)
    return _in_model(address, access) if address and address.path else None


def _in_dataset(address: Address, access: Access) -> _HubFile | None:
    from hubconv.hub.dataset_file import find_dataset_file

    file = find_dataset_file(access.hub, address)
    if file is None:
        return None
    pinned = f"hf://datasets/{file.repo}@{file.commit}/{quote(file.path)}"
    return _HubFile(
        path=file.path,
        size=file.size,
        public_address=pinned if file.is_public else None,
        fetch=lambda: memoryview(file.fetch(access.hub)),
    )


def _in_model(address: Address, access: Access) -> _HubFile | None:
    snapshot = access.open_input(address)
    blob = snapshot.tree.files.get(address.path)
    if blob is None:
        return None
    pinned = f"hf://{snapshot.repo}@{snapshot.commit}/{quote(address.path)}"
    return _HubFile(
        path=blob.name,
        size=blob.size,
        public_address=None if snapshot.private or snapshot.gated else pinned,
        fetch=lambda: read_directly(Extent(blob, 0, blob.size)).data,
    )
