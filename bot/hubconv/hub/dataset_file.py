"""One small file of a dataset repo, which is where texts for measuring are usually published."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from hubconv.hub.address import Address, parse_address
from hubconv.hub.client import Hub

_DATASETS = re.compile(r"^(hf://|(?:https?://)?[^/]+/)datasets/", re.IGNORECASE)


@dataclass(frozen=True)
class DatasetFile:
    repo: str
    commit: str
    path: str
    size: int
    is_public: bool

    def fetch(self, hub: Hub) -> bytes:
        with tempfile.TemporaryDirectory() as folder, hub.explaining(self.repo, f"fetching {self.path}"):
            place = hub.retry(
                lambda: hub.api.hf_hub_download(
                    self.repo, self.path, repo_type="dataset", revision=self.commit, cache_dir=folder
                )
            )
            return Path(place).read_bytes()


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
