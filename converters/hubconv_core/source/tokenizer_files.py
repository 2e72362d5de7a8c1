"""Finds a model's tokenizer, which a pipeline keeps in a folder of its own."""

import posixpath
import re
from collections.abc import Collection

from hubconv_core.blob import Blob
from hubconv_core.source.tree import join
from hubconv_core.source.weight_sets import WeightSet

MAX_TOKENIZER_BYTES = 64_000_000
_NUMBER = re.compile(r"_\d+$")


def tokenizer_files(weights: WeightSet, wanted: Collection[str]) -> dict[str, Blob]:
    """Gives the files of the nearest folder that has one of `wanted`, by their path below it."""
    files = weights.tree.files
    for folder in _tokenizer_folders(weights.folder):
        if any(join(folder, name) in files for name in wanted):
            prefix = f"{folder}/" if folder else ""
            return {path.removeprefix(prefix): files[path] for path in files if path.startswith(prefix)}
    return {}


def _tokenizer_folders(folder: str) -> list[str]:
    """Lists where to look. `text_encoder_2` goes with `tokenizer_2`, and never with `tokenizer`."""
    parent, own = posixpath.split(folder)
    number = found[0] if (found := _NUMBER.search(own)) else ""
    siblings = [own.replace("text_encoder", "tokenizer"), f"{own}_tokenizer"]
    siblings += [f"tokenizer{number}", f"processor{number}"]
    return [folder, *(join(parent, name) for name in siblings), parent]
