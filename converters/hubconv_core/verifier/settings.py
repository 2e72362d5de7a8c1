"""Checks what tells a loader how to read the weights: configs, indexes, markers and GGUF keys.

Each function yields problems, as sentences.
"""

import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hubconv_core.blob import Blob, sha256_of
from hubconv_core.errors import some_of
from hubconv_core.formats import gguf, json_file
from hubconv_core.formats.png import manifest_path
from hubconv_core.plan import Item, Recipe
from hubconv_core.receipt.records import FileRecord, OutputRecord
from hubconv_core.source.model import Model, Part
from hubconv_core.source.side_files import is_licence
from hubconv_core.source.tree import Tree, join
from hubconv_core.source.weight_sets import MAX_INDEX_BYTES, MAX_TENSORS, set_name
from hubconv_core.targets import find_target
from hubconv_core.targets.compressed_tensors import quantized_config
from hubconv_core.targets.job import Job
from hubconv_core.tensor import Checkpoint, Reader, Tensor
from hubconv_core.transforms.dequantize import QUANTIZATION_METADATA
from hubconv_core.transforms.scaled import Scaled

_QUANTIZATION = "quantization_config"
# The loaders that apply scales only if the config says so, and the method that it must name.
_METHODS = {"transformers": "compressed-tensors", "modelopt": "modelopt"}
_MARKER_FORMATS = {
    "F8_E4M3": ("float8_e4m3fn", "mxfp8"),
    "F8_E5M2": ("float8_e5m2",),
    "I8": ("int8_tensorwise",),
    "F4": ("nvfp4",),
}
# What Model-Optimizer's `quant_algo` must hold, for codes of each type.
_MODELOPT_WORDS = {"F8_E4M3": ("FP8",), "I8": ("W8A8", "INT8"), "F4": ("FP4",)}


@dataclass(frozen=True)
class StoredPart:
    """The weights files that one part of the source became, as their headers describe them."""

    tree: Tree
    output: OutputRecord
    files: Sequence[FileRecord]
    checkpoint: Checkpoint

    @property
    def config_path(self) -> str:
        return join(posixpath.dirname(self.files[0].path), "config.json")

    @cached_property
    def config(self) -> dict[str, Any]:
        blob = self.own_file(self.config_path)
        return json_file.read_object(blob) if blob else {}

    def own_file(self, path: str) -> Blob | None:
        """None also for a file of another output in the same folder."""
        return self.tree.files.get(path) if any(file.path == path for file in self.output.files) else None


def config_problems(stored: StoredPart, part: Part) -> Iterator[str]:
    is_lone_picture = stored.output.target == "png" and not stored.config
    if stored.output.shares_folder or is_lone_picture or not part.config:
        return
    if not stored.config:
        yield f"{stored.config_path} is missing from the output."
        return
    keys = _differing(_flattened(stored.config), _flattened(part.config))
    if stored.output.loader in _METHODS and part.primary and find_target(stored.output.target).quantizes:
        keys = [key for key in keys if key.partition(".")[0] != _QUANTIZATION]
    if keys:
        yield f"{stored.config_path} differs from the source's in {some_of(keys, 10)}."


def _differing(found: Mapping[str, object], expected: Mapping[str, object]) -> list[str]:
    return [key for key in {**expected, **found} if found.get(key) != expected.get(key)]


def _flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Each value as JSON, under its dotted path. The dtype is left out, since a conversion changes it."""
    flat: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif key not in ("dtype", "torch_dtype"):
            flat[prefix + key] = json.dumps(value, sort_keys=True)
    return flat


def scale_problems(stored: StoredPart, decoded: Mapping[str, Tensor], part: Part | None) -> Iterator[str]:
    """Whether the loader will apply the scales. With `part`, also whether to exactly the right layers."""
    loader = stored.output.loader
    scaled = {
        name: tensor.computed for name, tensor in decoded.items() if isinstance(tensor.computed, Scaled)
    }
    settings = stored.config.get(_QUANTIZATION)
    if not scaled:
        if settings:
            yield f"{stored.config_path} has a {_QUANTIZATION}, but no tensor has a scale."
    elif loader == "comfyui":
        if unmarked := [name for name, layer in scaled.items() if not _is_marked(layer)]:
            yield f"ComfyUI would not apply the scales of {some_of(unmarked)}: a marker is missing or wrong."
    elif loader not in _METHODS:
        yield f"{some_of(scaled)} have scales, which {loader} does not apply."
    elif not isinstance(settings, dict) or settings.get("quant_method") != _METHODS[loader]:
        yield f"{stored.config_path} has no {_QUANTIZATION} for {_METHODS[loader]}, so no scale is applied."
    elif loader == "modelopt":
        yield from _modelopt_problems(stored, scaled, settings)
    elif part:
        yield from _compressed_tensors_problems(stored, decoded, part, settings)


def _is_marked(layer: Scaled) -> bool:
    return layer.marker_settings(Reader()).get("format") in _MARKER_FORMATS[layer.codes.dtype]


def _modelopt_problems(
    stored: StoredPart, scaled: Mapping[str, Scaled], settings: Mapping[str, Any]
) -> Iterator[str]:
    algorithm = str(settings.get("quant_algo"))
    for dtype in {layer.codes.dtype for layer in scaled.values()}:
        if not any(word in algorithm for word in _MODELOPT_WORDS.get(dtype, ())):
            yield f"{stored.config_path} gives the quant_algo {algorithm[:100]} for weights in {dtype}."
    ignored = settings.get("ignore")
    names = {f"{module}.weight" for module in ignored} if isinstance(ignored, list) else set()
    if both := sorted(names & scaled.keys()):
        yield f"{stored.config_path} tells the loader to ignore the scales of {some_of(both)}."


def _compressed_tensors_problems(
    stored: StoredPart, decoded: Mapping[str, Tensor], part: Part, settings: Mapping[str, Any]
) -> Iterator[str]:
    """The config is derived again from the stored tensors. Its own regular expressions are never run."""
    output = stored.output
    items = [
        Item(tensor, kept=None if isinstance(tensor.computed, Scaled) else "stored without a scale")
        for tensor in decoded.values()
    ]
    has_input_scales = output.options.calibration is not None
    expected = quantized_config(part, items, output.target, has_input_scales=has_input_scales)[_QUANTIZATION]
    if keys := _differing(_flattened(_in_any_order(settings)), _flattened(_in_any_order(expected))):
        yield f"The {_QUANTIZATION} in {stored.config_path} does not fit the tensors, in {some_of(keys, 10)}."


def _in_any_order(settings: Mapping[str, Any]) -> dict[str, Any]:
    ignored = settings.get("ignore")
    return {**settings, "ignore": sorted(ignored, key=str) if isinstance(ignored, list) else ignored}


def index_problems(stored: StoredPart) -> Iterator[str]:
    name = set_name(stored.files[0].path)
    if len(stored.files) < 2 or name is None:
        return
    indexes = [file.path for file in stored.output.files if file.part is None and set_name(file.path) == name]
    if not indexes or not (blob := stored.own_file(indexes[0])):
        yield f"The shards of {name} have no index."
        return
    listed = json_file.read_object(blob, MAX_INDEX_BYTES, MAX_TENSORS + 100).get("weight_map")
    tensors = stored.checkpoint.tensors
    if listed != {name: posixpath.basename(tensor.extent.blob.name) for name, tensor in tensors.items()}:
        yield f"{indexes[0]} does not list each tensor under the shard that holds it."


def manifest_problems(stored: StoredPart) -> Iterator[str]:
    """The picture's own manifest gave its tensors. Loaders read the one beside it."""
    from hubconv_core.targets.png import manifest_entry

    path = manifest_path(stored.files[0].path)
    blob = stored.own_file(path)
    expected = [manifest_entry(tensor) for tensor in stored.checkpoint.tensors.values()]
    if not blob or json_file.read_object(blob, most_values=10 * MAX_TENSORS).get("params") != expected:
        yield f"{path} is missing, or does not list the picture's tensors."


def metadata_problems(stored: StoredPart, part: Part) -> Iterator[str]:
    """For the entries of a safetensors header that ComfyUI builds a model from."""
    for key in ("config", QUANTIZATION_METADATA):
        if stored.checkpoint.metadata.get(key) != part.checkpoint.metadata.get(key):
            yield f"The {key} metadata of {stored.files[0].path} differs from the source's."


def gguf_problems(stored: StoredPart, source: Model, part: Part) -> Iterator[str]:
    from hubconv_core.targets.gguf import header_fields

    output = stored.output
    job = Job(source, find_target(output.target), output.loader, Recipe(arch=output.options.arch))
    found = stored.checkpoint.fields
    keys = _differing(found, header_fields(job, part))
    # The name is that of the source's folder, which a copy need not share.
    if different := [key for key in keys if not key.startswith(("general.name", "split."))]:
        yield f"{stored.files[0].path} differs from the source in its keys {some_of(different, 10)}."
    shards = gguf.first_integer(found["split.count"]) if "split.count" in found else 1
    if shards != len(stored.files):
        yield f"{stored.files[0].path} says that it has {shards} shards, and there are {len(stored.files)}."


def copied_files(output: OutputRecord, source: Model) -> dict[FileRecord, Blob | None]:
    """The tokenizer and other files that were only carried over, each with the source's, if it has one."""
    copies = {}
    for file in output.files:
        path = file.path.removeprefix(f"{output.folder}/")
        name = posixpath.basename(path)
        is_made = name == "config.json" or name.endswith((".png", "_png.json")) or set_name(path)
        if file.part is None and not is_made and not is_licence(path):
            copies[file] = source.side_files.get(path)
    return copies


def copy_problems(output: OutputRecord, source: Model) -> Iterator[str]:
    copies = copied_files(output, source)
    for file, original in copies.items():
        if original and file.sha256 != original.digest and file.sha256 != sha256_of(original):
            yield f"{file.path} differs from the source's."
    if output.loader == "transformers" and not output.shares_folder:
        tokenizer = [path for path in source.side_files if path.startswith("tokenizer")]
        carried = {file.path.removeprefix(f"{output.folder}/").casefold() for file in copies}
        if missing := [path for path in tokenizer if path.casefold() not in carried]:
            yield f"Files of the source's tokenizer are missing from the output: {some_of(missing)}."
