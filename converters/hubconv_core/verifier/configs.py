"""Checks what tells a loader how to read the weights: configs, indexes, markers and GGUF keys.

Each function yields problems, as sentences.
"""

import posixpath
from collections.abc import Iterator, Mapping

import numpy as np

from hubconv_core.blob import Blob, sha256_of
from hubconv_core.errors import some_of
from hubconv_core.formats import json_file
from hubconv_core.formats.png import manifest_path
from hubconv_core.formats.safetensors import QUANTIZATION_METADATA
from hubconv_core.loaders.base import loader_named, writer_for
from hubconv_core.loaders.stored import QUANTIZATION_CONFIG, StoredPart, differing_keys, flattened
from hubconv_core.receipt.records import FileRecord, OutputRecord
from hubconv_core.schemes.scaled import Scaled
from hubconv_core.source.model import Model, Part
from hubconv_core.source.side_files import is_licence
from hubconv_core.source.weight_sets import MAX_INDEX_BYTES, MAX_TENSORS, set_name
from hubconv_core.tables.containers import Container
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.schemes import MLX_SCHEMES
from hubconv_core.tables.targets import TARGETS
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.markers import contents_of
from hubconv_core.units import counted

_TOKENIZER_KEYS_SINCE_FIRST_RELEASE = (
    "tokenizer.ggml.seperator_token_id",
    "tokenizer.ggml.add_sep_token",
    "tokenizer.ggml.suppress_tokens",
)


def config_problems(stored: StoredPart, part: Part) -> Iterator[str]:
    target = TARGETS[stored.output.target]
    is_lone_picture = target.container is Container.PNG and not stored.config
    if stored.output.shares_folder or is_lone_picture or not part.config:
        return
    if not stored.config:
        yield f"{stored.config_path} is missing from the output."
        return
    keys = differing_keys(flattened(stored.config), flattened(part.config))
    if part.primary and target.quantizes:
        own = _keys_of_scales(stored)
        keys = [key for key in keys if key.partition(".")[0] not in own]
    if keys:
        yield f"{stored.config_path} differs from the source's in {some_of(keys, 10)}."


def _keys_of_scales(stored: StoredPart) -> tuple[str, ...]:
    """Names the entries of the config that describe the scales, which `scale_problems` checks."""
    if TARGETS[stored.output.target].scheme in MLX_SCHEMES.values():
        return QUANTIZATION_CONFIG, "quantization"
    return (QUANTIZATION_CONFIG,) if loader_named(stored.output.loader).quant_method else ()


def scale_problems(stored: StoredPart, part: Part | None) -> Iterator[str]:
    """Checks that the loader will apply the scales. With `part`, it also checks to which layers."""
    loader = loader_named(stored.output.loader)
    tensors = stored.decoded.tensors
    scaled = {
        name: tensor.computed for name, tensor in tensors.items() if isinstance(tensor.computed, Scaled)
    }
    if not scaled:
        if stored.config.get(QUANTIZATION_CONFIG):
            yield f"{stored.config_path} has a {QUANTIZATION_CONFIG}, but no tensor has a scale."
    elif loader.quant_method and stored.quantization_config.get("quant_method") != loader.quant_method:
        yield (
            f"{stored.config_path} has no {QUANTIZATION_CONFIG} for {loader.quant_method}, so no scale is "
            "applied."
        )
    else:
        yield from loader.scale_problems(stored, scaled, part)
    yield from _shape_problems(stored, scaled)


def _shape_problems(stored: StoredPart, scaled: Mapping[str, Scaled]) -> Iterator[str]:
    """Checks each `weight_shape`, by which compressed-tensors unpacks integers."""
    expected: dict[Tensor, bytes] = {}
    for name, weight in scaled.items():
        if weight.codes.stored.dtype != "I32":
            continue
        stated = stored.checkpoint.tensors.get(f"{name}_shape")
        if stated is None or (stated.dtype, stated.shape) != ("I64", (2,)):
            yield f"{name}_shape is missing, or is not two 64-bit integers."
        else:
            expected[stated] = np.array(weight.codes.shape, "<i8").tobytes()
    found = contents_of(list(expected))
    if wrong := [tensor.name for tensor, content in expected.items() if found[tensor] != content]:
        yield f"These do not hold the shapes of their weights: {some_of(wrong, 10)}."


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
    """Checks the manifest beside a picture, which loaders read, against the one inside it."""
    from hubconv_core.writers.png import manifest_entry

    path = manifest_path(stored.files[0].path)
    blob = stored.own_file(path)
    expected = [manifest_entry(tensor) for tensor in stored.checkpoint.tensors.values()]
    if not blob or json_file.read_object(blob, most_values=10 * MAX_TENSORS).get("params") != expected:
        yield f"{path} is missing, or does not list the picture's tensors."


def metadata_problems(stored: StoredPart, part: Part) -> Iterator[str]:
    """Checks the entries of a safetensors header that ComfyUI builds a model from."""
    for key in ("config", QUANTIZATION_METADATA):
        if stored.checkpoint.metadata.get(key) != part.checkpoint.metadata.get(key):
            yield f"The {key} metadata of {stored.files[0].path} differs from the source's."


def gguf_problems(stored: StoredPart, source: Model, part: Part) -> Iterator[str]:
    from gguf import Keys

    from hubconv_core.formats import gguf
    from hubconv_core.writers.gguf import SPLIT_KEYS, GgufWriter
    from hubconv_core.writers.gguf_facts.authorship import is_authorship_key
    from hubconv_core.writers.gguf_facts.imatrix import IMATRIX_PREFIX

    output = stored.output
    writer = writer_for(source, TARGETS[output.target], output.loader, Recipe(arch=output.options.arch))
    assert isinstance(writer, GgufWriter)
    found = stored.checkpoint.fields
    expected = writer.header_fields(part)
    if not output.is_of_first_release:
        expected |= writer.sampling_fields(part)
    # The source's card may have changed since, and its importance matrix is not this file's.
    keys = [
        key
        for key in differing_keys(found, expected)
        if not key.startswith(IMATRIX_PREFIX) and (key in expected or not is_authorship_key(key))
    ]
    # The name is that of the source's folder, which a copy need not share.
    ignored = [Keys.General.NAME, *SPLIT_KEYS]
    if output.is_of_first_release:
        ignored += [key for key in _TOKENIZER_KEYS_SINCE_FIRST_RELEASE if key not in found]
    if not writer.reads_architecture:
        ignored.append(Keys.General.ARCHITECTURE)
    if different := [key for key in keys if key not in ignored]:
        yield f"{stored.files[0].path} differs from the source in its keys {some_of(different, 10)}."
    stated = found.get(Keys.Split.LLM_KV_SPLIT_COUNT)
    shards = gguf.first_integer(stated) if stated else 1
    if shards != len(stored.files):
        present = counted(len(stored.files), "is", "are")
        yield f"{stored.files[0].path} says that it has {counted(shards, 'shard')}, and {present} here."


def copied_files(output: OutputRecord, source: Model) -> dict[FileRecord, Blob | None]:
    """Pairs each file that was only carried over, such as the tokenizer, with the source's, if any."""
    copies = {}
    for file in output.files:
        path = file.path.removeprefix(f"{output.folder}/")
        name = posixpath.basename(path)
        is_made = name == "config.json" or name.endswith((".png", "_png.json")) or set_name(path)
        if file.part is None and not is_made and not is_licence(path) and file != output.imatrix_file:
            copies[file] = source.side_files.get(path)
    return copies


def copy_problems(output: OutputRecord, source: Model) -> Iterator[str]:
    copies = copied_files(output, source)
    for file, original in copies.items():
        if original and file.sha256 != original.digest and file.sha256 != sha256_of(original):
            yield f"{file.path} differs from the source's."
    if loader_named(output.loader).needs_tokenizer_files and not output.shares_folder:
        tokenizer = [path for path in source.side_files if path.startswith("tokenizer")]
        carried = {file.path.removeprefix(f"{output.folder}/").casefold() for file in copies}
        if missing := [path for path in tokenizer if path.casefold() not in carried]:
            yield f"Files of the source's tokenizer are missing from the output: {some_of(missing)}."
