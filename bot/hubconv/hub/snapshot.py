"""One commit of a Hub repo as a tree of blobs, from the Hub cache where it has them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import httpx2
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.hf_api import ModelInfo, RepoFile, RepoFolder

from hubconv.hub.client import Hub, HubUnreachable
from hubconv.hub.patience import has_the_hub_answered
from hubconv.hub.remote_blob import RemoteBlob
from hubconv_core.blob import Blob, LocalBlob, sha256_of
from hubconv_core.errors import HubconvError, UsageError
from hubconv_core.source.tree import MAX_FILES, Tree, is_hidden, is_safe_path, local_tree

_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    repo: str
    commit: str
    private: bool
    gated: bool
    tree: Tree
    # From the listing: the SHA-256 of each large file, and the Git hash of each small one.
    hashes: Mapping[str, str] = field(default_factory=dict)
    # The Hub could not be asked, so the tree holds only what the cache does.
    offline: bool = False

    def has_content(self, path: str, sha256: str | None) -> bool:
        """Tells whether the file has that hash. Only a small file must be read for it."""
        listed = self.hashes[path]
        blob = self.tree.files[path]
        return sha256 == (listed if len(listed) == 64 else sha256_of(blob))


def open_snapshot(hub: Hub, repo: str, revision: str | None, *, use_cache: bool = True) -> Snapshot:
    try:
        cached_commit = _cached_commit(repo, revision or "main") if use_cache else None
        with hub.explaining(repo, f"looking up {repo}"):
            info = hub.retry(lambda: _look_up(hub, repo, revision, has_copy=bool(cached_commit)))
    except HFValidationError:
        raise UsageError(f"{repo} is not a valid repo ID.", "Give one such as org/model.") from None
    except HubUnreachable:
        if not cached_commit:
            raise
        tree = local_tree(_cache_folder(repo) / "snapshots" / cached_commit)
        # Nothing says that it is public, so it counts as private.
        return Snapshot(repo=repo, commit=cached_commit, private=True, gated=False, tree=tree, offline=True)
    repo = info.id
    commit = info.sha or ""
    if not _COMMIT.fullmatch(commit):
        raise HubconvError(f"The Hub gave no commit for {repo}.", "Check that the repo is not empty.")
    files: dict[str, Blob] = {}
    withheld: dict[str, str] = {}
    entries = [entry for entry in _list_files(hub, repo, commit) if isinstance(entry, RepoFile)]
    folder = _cache_folder(repo) / "snapshots" / commit
    for entry in sorted(entries, key=lambda entry: entry.path):
        cached = folder / entry.path
        if not is_safe_path(entry.path):
            withheld[entry.path] = "its name is not safe on every platform"
        elif is_hidden(entry.path):
            continue
        elif use_cache and cached.is_file() and cached.stat().st_size == entry.size:
            files[entry.path] = LocalBlob(entry.path, cached)
        else:
            files[entry.path] = RemoteBlob(
                entry.path, entry.size, hub, repo, commit, is_large=bool(entry.lfs)
            )
    hashes = {entry.path: entry.lfs.sha256 if entry.lfs else entry.blob_id for entry in entries}
    for path, blob in files.items():
        blob.digest = hashes[path]
    return Snapshot(
        repo=repo,
        commit=commit,
        private=bool(info.private),
        gated=bool(info.gated),
        tree=Tree(files, withheld),
        hashes=hashes,
    )


def _look_up(hub: Hub, repo: str, revision: str | None, *, has_copy: bool) -> ModelInfo:
    try:
        return hub.api.model_info(repo, revision=revision)
    except httpx2.TransportError:
        # With a copy at hand, a network that never worked is not worth waiting for.
        if has_copy and not has_the_hub_answered():
            raise HubUnreachable("The Hub could not be reached.") from None
        raise


def _list_files(hub: Hub, repo: str, commit: str) -> list[RepoFile | RepoFolder]:
    def listing() -> list[RepoFile | RepoFolder]:
        return list(islice(hub.api.list_repo_tree(repo, recursive=True, revision=commit), MAX_FILES + 1))

    with hub.explaining(repo, f"listing {repo}"):
        entries = hub.retry(listing)
    if len(entries) > MAX_FILES:
        raise HubconvError(
            f"{repo} holds over {MAX_FILES:,} files.", "Download the part that you need first."
        )
    return entries


def _cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo, repo_type="model")


def _cached_commit(repo: str, revision: str) -> str | None:
    folder = _cache_folder(repo)
    if is_safe_path(revision) and (folder / "refs" / revision).is_file():
        revision = (folder / "refs" / revision).read_text(encoding="ascii").strip()
    return revision if _COMMIT.fullmatch(revision) and (folder / "snapshots" / revision).is_dir() else None
