"""A repo or folder as a flat map of paths to blobs."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hubconv_core.blob import Blob, LocalBlob
from hubconv_core.errors import HubconvError

MAX_FILES = 100_000
_UNSAFE_PART = re.compile(r"[\\:\x00-\x1f\ud800-\udfff]|^[. ]*$")
_HUB_CACHE_BLOB = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


@dataclass(frozen=True)
class Tree:
    files: Mapping[str, Blob]
    # Paths that exist but must not be used, each with the reason.
    withheld: Mapping[str, str] = field(default_factory=dict)


def is_safe_path(path: str) -> bool:
    """Tells whether the path stays inside whatever folder it is joined to, on every platform."""
    return not any(_UNSAFE_PART.search(part) for part in path.split("/"))


def is_hidden(path: str) -> bool:
    return any(part.startswith(".") for part in path.split("/"))


def as_text(name: str) -> str:
    """Makes a local name fit for a card or header: each byte that is not UTF-8 becomes U+FFFD."""
    return re.sub(r"[\ud800-\udfff]", "\ufffd", name)


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and name else folder or name


def local_tree(root: Path, *, recursive: bool = True) -> Tree:
    root = root.resolve()
    files: dict[str, Blob] = {}
    withheld: dict[str, str] = {}
    pending = [root]
    while pending:
        with os.scandir(pending.pop()) as entries:
            found = [Path(entry) for entry in entries if not entry.name.startswith(".")]
        for path in found:
            name = path.relative_to(root).as_posix()
            if not is_safe_path(name):
                withheld[name] = "its name is not safe on every platform"
            elif path.is_symlink() and not _may_follow(path, root):
                withheld[name] = "it is a link to a folder, to nothing, or to a file outside the source"
            elif path.is_file():
                files[name] = LocalBlob(name, path)
            elif recursive and path.is_dir():
                pending.append(path)
        if len(files) + len(pending) > MAX_FILES:
            raise HubconvError(f"{root} holds over {MAX_FILES:,} files.", "Give the model's own folder.")
    return Tree(dict(sorted(files.items())), withheld)


def _may_follow(link: Path, root: Path) -> bool:
    """Tells whether a link is safe to read.

    A cloned repo could link to a private key, which we would then copy and publish.
    """
    if not link.is_file():
        return False
    target = link.resolve()
    in_hub_cache = "blobs" in target.parts and bool(_HUB_CACHE_BLOB.fullmatch(target.name))
    return target.is_relative_to(root) or in_hub_cache or link.suffix == ".safetensors"
