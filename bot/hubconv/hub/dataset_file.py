"""One small file of a dataset repo, which is where texts for measuring are usually published."""

import re
from dataclasses import dataclass

from hubconv.hub.address import Address, parse_address
from hubconv.hub.client import Hub
from hubconv.hub.remote_blob import RemoteBlob

_DATASETS = re.compile(r"^(hf://|(?:https?://)?[^/]+/)datasets/", re.IGNORECASE)


@dataclass(frozen=True)
class DatasetFile:
    repo: str
    commit: str
    path: str
    size: int
    is_public: bool

    def fetch(self, hub: Hub) -> bytes:
        blob = RemoteBlob(
            self.path, self.size, hub, self.repo, self.commit, is_large=False, repo_type="dataset"
        )
        return blob.read(0, self.size)


def dataset_address(url: str) -> Address | None:
    """Reads a URL that leads into a dataset, and gives None for any other."""
    return parse_address(_DATASETS.sub(r"\1", url)) if _DATASETS.match(url) else None


def find_dataset_file(hub: Hub, address: Address) -> DatasetFile | None:
    with hub.explaining(address.repo, f"looking up {address.repo}"):
        info = hub.retry(lambda: hub.api.dataset_info(address.repo, revision=address.revision))
        entries = hub.retry(
            lambda: hub.api.get_paths_info(info.id, [address.path], repo_type="dataset", revision=info.sha)
        )
    size = getattr(entries[0], "size", None) if entries else None
    if size is None:
        return None
    return DatasetFile(info.id, str(info.sha), address.path, size, not (info.private or info.gated))
