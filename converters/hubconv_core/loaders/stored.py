"""An output as `verify` finds it, for the checks that only its loader can make."""

import json
import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hubconv_core.blob import Blob
from hubconv_core.formats import json_file
from hubconv_core.receipt.records import FileRecord, OutputRecord
from hubconv_core.source.tree import Tree, join
from hubconv_core.tensor import Checkpoint
from hubconv_core.transforms.dequantize import Decoding, dequantize

QUANTIZATION_CONFIG = "quantization_config"


@dataclass(frozen=True)
class StoredPart:
    """The weights files that one part of the source became, as their headers describe them."""

    tree: Tree
    output: OutputRecord
    files: Sequence[FileRecord]
    checkpoint: Checkpoint
    # The tensors that were only copied from the source. Scales among them are tensors like any other.
    copied: Collection[str] = ()

    @property
    def config_path(self) -> str:
        return join(posixpath.dirname(self.files[0].path), "config.json")

    @cached_property
    def config(self) -> dict[str, Any]:
        blob = self.own_file(self.config_path)
        return json_file.read_object(blob) if blob else {}

    @cached_property
    def decoding(self) -> Decoding:
        own = [name for name in self.checkpoint.tensors if name not in self.copied]
        return dequantize(self.checkpoint, self.config, own)

    @property
    def decoded(self) -> Checkpoint:
        """Gives its tensors with their scales applied, as a loader computes with them."""
        return self.decoding.checkpoint

    @property
    def quantization_config(self) -> Mapping[str, Any]:
        settings = self.config.get(QUANTIZATION_CONFIG)
        return settings if isinstance(settings, dict) else {}

    def own_file(self, path: str) -> Blob | None:
        """Gives that file, unless it is missing or belongs to another output in the same folder."""
        return self.tree.files.get(path) if any(file.path == path for file in self.output.files) else None


def differing_keys(found: Mapping[str, object], expected: Mapping[str, object]) -> list[str]:
    return [key for key in {**expected, **found} if found.get(key) != expected.get(key)]


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Gives each value as JSON under its dotted path, except the dtype, which a conversion changes."""
    flat: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        elif key not in ("dtype", "torch_dtype"):
            flat[prefix + key] = json.dumps(value, sort_keys=True)
    return flat
