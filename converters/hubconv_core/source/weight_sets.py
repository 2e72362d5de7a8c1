"""Groups files into sets of weights: one file, or shards with their index."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hubconv_core.blob import Blob
from hubconv_core.engine.workers import map_on_threads
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import json_file
from hubconv_core.formats.headers import read_header
from hubconv_core.formats.png import manifest_path
from hubconv_core.formats.safetensors import MLX_FORMAT
from hubconv_core.source.gguf_names import is_imatrix_name
from hubconv_core.source.tree import Tree, is_safe_path, join
from hubconv_core.tables.containers import Container
from hubconv_core.tensor import Checkpoint, Tensor

MAX_INDEX_BYTES = 64_000_000
MAX_TENSORS = 500_000
MAX_SHARDS = 10_000
ADAPTER_CONFIG = "adapter_config.json"
STANDARD_STEMS = ("model", "diffusion_pytorch_model")

_SHARD = re.compile(r"-(\d{1,6})-of-(\d{1,6})(?=\.|$)")
_INDEX = re.compile(r"(.+)\.safetensors\.index(\.\w+)?\.json", re.IGNORECASE)
_WEIGHTS = re.compile(r"(.+)\.safetensors", re.IGNORECASE)
_PICKLE_EXTENSION = re.compile(r"\.(bin|pt|pth|ckpt)(?=(\.index(\.\w+)?\.json)?$)", re.IGNORECASE)
_TIED_COPIES = ("lm_head.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


@dataclass(frozen=True, eq=False)
class WeightSet:
    tree: Tree
    folder: str
    # The file name without shard numbers or extension: `model`, `model.fp16`, `flux1-dev`.
    name: str
    files: tuple[str, ...]
    index: str | None
    container: Container

    @property
    def stem(self) -> str:
        base = self.name.partition(".")[0]
        return base if base in STANDARD_STEMS else self.name

    @property
    def variant(self) -> str:
        return self.name[len(self.stem) + 1 :]

    @property
    def label(self) -> str:
        """Gives the path that `--file` takes for this set."""
        return self.index or self.files[0]

    @property
    def is_adapter(self) -> bool:
        """Tells whether it is an adapter as PEFT saves one."""
        return self.name == "adapter_model" and join(self.folder, ADAPTER_CONFIG) in self.tree.files

    @property
    def size(self) -> int:
        return sum(self.tree.files[path].size for path in self.files)

    @cached_property
    def paths(self) -> frozenset[str]:
        paths = {*self._shards, self.label}
        if self.container is Container.PNG and manifest_path(self.label) in self.tree.files:
            paths.add(manifest_path(self.label))
        return frozenset(paths)

    @cached_property
    def config(self) -> dict[str, Any]:
        """Reads the config.json beside standard weights. It does not describe other files in the folder."""
        blob = self.tree.files.get(join(self.folder, "config.json"))
        if not blob or self.stem not in STANDARD_STEMS or self.container is Container.GGUF:
            return {}
        return json_file.read_object(blob)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if len(self._shards) > MAX_SHARDS:
            raise self._too_many_shards()
        self._check_has(self._shards)
        tensors: dict[str, Tensor] = {}
        metadata: dict[str, str] = {}
        fields: dict[str, bytes] = {}
        threads = 16 if self.tree.files[self.label].remote else 1
        for shard in map_on_threads(self._read, (self.tree.files[path] for path in self._shards), threads):
            metadata = {**shard.metadata, **metadata}
            fields = {**shard.fields, **fields}
            self._add_shard(tensors, shard)
        # mlx-vlm copied the index of the model that it converted, with that model's shards and names.
        if metadata.get("format") != MLX_FORMAT:
            self._check_index(tensors)
        if self.container is Container.PICKLE and _ties_embeddings(self.config):
            tensors = _without_tied_copies(tensors)
        return Checkpoint(tensors, metadata, fields)

    def _check_has(self, shards: Iterable[str]) -> None:
        if missing := [path for path in shards if path not in self.tree.files]:
            raise HubconvError(
                f"{self.label} needs {some_of(missing)}, which the source lacks.", "Download every shard."
            )

    def _check_index(self, tensors: dict[str, Tensor]) -> None:
        self._check_has(sorted(set(self._weight_map.values())))
        if absent := [name for name in self._weight_map if name not in tensors]:
            raise HubconvError(
                f"{self.label} lists {some_of(absent)}, which no shard holds.", "Download the model again."
            )

    def _too_many_shards(self) -> HubconvError:
        return HubconvError(f"{self.label} has over {MAX_SHARDS:,} shards.", "Save the model in larger ones.")

    def _read(self, blob: Blob) -> Checkpoint:
        return read_header(blob, self.container, self.tree.files)

    def _add_shard(self, tensors: dict[str, Tensor], shard: Checkpoint) -> None:
        for name, tensor in shard.tensors.items():
            if name in tensors and name not in self._weight_map:
                raise HubconvError(
                    f"Tensor {name} is in both {tensors[name].extent.blob.name} and "
                    f"{tensor.extent.blob.name}.",
                    "Remove the shards that belong to another model.",
                )
            if name not in tensors or self._weight_map[name] == tensor.extent.blob.name:
                tensors[name] = tensor
        if len(tensors) > MAX_TENSORS:
            raise HubconvError(f"{self.label} has over {MAX_TENSORS:,} tensors.", "Convert it in parts.")

    @cached_property
    def _weight_map(self) -> dict[str, str]:
        if not self.index:
            return {}
        index = json_file.read_object(self.tree.files[self.index], MAX_INDEX_BYTES, MAX_TENSORS + 100)
        mapping = index.get("weight_map")
        if not mapping or not isinstance(mapping, dict) or {type(v) for v in mapping.values()} != {str}:
            raise HubconvError(f"{self.index} has no valid weight_map.", "Download it again.")
        if len(files := set(mapping.values())) > MAX_SHARDS:
            raise self._too_many_shards()
        paths = {file: join(self.folder, file.removeprefix("./")) for file in files}
        if unsafe := sorted(file for file, path in paths.items() if not is_safe_path(path)):
            raise HubconvError(
                f"{self.index} points outside its folder ({some_of(unsafe)}).", "Do not trust this source."
            )
        return {name: paths[file] for name, file in mapping.items()}

    @cached_property
    def _shards(self) -> list[str]:
        listed = set(self._weight_map.values())
        is_for_other_shards = bool(self.files) and listed.isdisjoint(self.tree.files)
        if self.index and not is_for_other_shards:
            return sorted(listed)
        folder, first = posixpath.split(self.files[0])
        if self.container is Container.PNG or not (numbers := _SHARD.search(first)):
            return list(self.files)
        # Shards are numbered from 1, or in some repos from 0.
        start = min(int(numbers[1]), 1)
        count = min(max(int(numbers[2]), 1), MAX_SHARDS + 1)
        digits = len(numbers[1])
        before = first[: numbers.start(1)]
        after = first[numbers.end(1) :]
        return [join(folder, f"{before}{number:0{digits}}{after}") for number in range(start, start + count)]


def _ties_embeddings(config: dict[str, Any]) -> bool:
    return "model_type" in config and bool(config.get("tie_word_embeddings", True))


def _without_tied_copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drops the second names of a pickle's embedding, which transformers ties again as it loads."""
    originals = {tensor.extent for name, tensor in tensors.items() if name not in _TIED_COPIES}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name not in _TIED_COPIES or tensor.extent not in originals
    }


def set_name(path: str) -> str | None:
    """Gives the name that the safetensors shards and index of one set share, or None for any other file."""
    if index := _INDEX.fullmatch(path):
        return index[1] + (index[2] or "")
    weights = _WEIGHTS.fullmatch(path)
    if not weights:
        return None
    folder, name = posixpath.split(weights[1])
    # Qwen 3.5 writes model.safetensors-00001-of-00002.safetensors.
    return join(folder, _SHARD.sub("", name).removesuffix(".safetensors"))


def set_of(path: str) -> tuple[str, Container] | None:
    """Gives the name and kind of the set that a file belongs to, or None if it holds no weights."""
    if name := set_name(path):
        return name, Container.SAFETENSORS
    if path.lower().endswith(".gguf"):
        return str(set_name(f"{path[:-5] or '_'}.safetensors")), Container.GGUF
    if path.lower().endswith(".png"):
        return path[:-4], Container.PNG
    if name := set_name(_PICKLE_EXTENSION.sub(".safetensors", path)):
        return re.sub(r"(^|/)pytorch_model(?=\.|$)", r"\1model", name), Container.PICKLE
    return None


def find_weight_sets(tree: Tree) -> list[WeightSet]:
    groups: dict[tuple[str, Container], list[str]] = defaultdict(list)
    for path in tree.files:
        if key := set_of(path):
            groups[key].append(path)
    sets = []
    for (name, container), paths in groups.items():
        folder, name = posixpath.split(name)
        index = next((path for path in paths if path.lower().endswith(".json")), None)
        files = [path for path in paths if path != index]
        shards = tuple(path for path in files if _is_shard(path, container))
        # The whole file comes first, as transformers prefers it to an index beside it.
        whole = [path for path in files if not _is_shard(path, container)]
        sets += [WeightSet(tree, folder, name, (path,), None, container) for path in whole]
        if shards or (index and not whole):
            sets.append(WeightSet(tree, folder, name, shards, index, container))
    return [each for each in sets if not is_imatrix_name(each.label)] or sets


def _is_shard(path: str, container: Container) -> bool:
    return container is not Container.PNG and bool(_SHARD.search(posixpath.basename(path)))
