"""Finds ComfyUI's markers, which a file holds as tensors or in its header.

The rules are those of `convert_old_quants` in comfy/utils.py and of its callers in comfy/sd.py, v0.29.0.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace

from hubconv_core.blob import Extent, MemoryBlob, read_directly
from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.engine.workers import map_on_threads
from hubconv_core.errors import InvalidFile
from hubconv_core.formats import json_file
from hubconv_core.formats.safetensors import QUANTIZATION_METADATA
from hubconv_core.models.prefixes import COMFYUI_PREFIXES, TRAINERS_PREFIXES
from hubconv_core.tensor import Checkpoint, Reader, Tensor
from hubconv_core.units import format_size

MARKER = "comfy_quant"
_SCALES = ("weight_scale", "scale_weight", "weight_s_rel")
_SCALES_THAT_NEED_A_MARKER = (".weight_scale", ".weight_scale_inv", ".weight_s_rel")
# Real markers take under 200 bytes each.
_MAX_READ_BYTES = 8_000_000


def with_marker_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """Moves the markers in the header into tensors, which stay with their layers under any new prefix."""
    if QUANTIZATION_METADATA not in checkpoint.metadata:
        return checkpoint
    metadata = dict(checkpoint.metadata)
    text = metadata.pop(QUANTIZATION_METADATA).encode()
    if not any(map(_is_quantized_or_a_scale, checkpoint.tensors.values())):
        return replace(checkpoint, metadata=metadata)
    listed = json_file.read_object(MemoryBlob(QUANTIZATION_METADATA, memoryview(text))).get("layers")
    tensors = dict(checkpoint.tensors)
    for name, weight in checkpoint.tensors.items():
        layer, _, kind = name.rpartition(".")
        if kind != "weight" or not isinstance(listed, dict):
            continue
        has_scales = any(f"{layer}.{suffix}" in tensors for suffix in _SCALES)
        if weight.dtype in FULL_PRECISION and not has_scales:
            # A tool that widens a file often leaves its header as it was.
            continue
        marker = f"{layer}.{MARKER}"
        if key := _key_for(layer, listed, has_marker_tensor=marker in tensors):
            content = memoryview(json.dumps(listed[key]).encode())
            tensors[marker] = Tensor.of_file(MemoryBlob(QUANTIZATION_METADATA, content), marker)
    return replace(checkpoint, tensors=tensors, metadata=metadata)


def _is_quantized_or_a_scale(tensor: Tensor) -> bool:
    return tensor.dtype not in FULL_PRECISION or tensor.name.endswith(_SCALES)


def _key_for(layer: str, listed: Mapping[str, object], *, has_marker_tensor: bool) -> str | None:
    """Finds the header's entry for a layer. One that ComfyUI finds wins over a marker tensor."""
    prefix = next((each for each in COMFYUI_PREFIXES if layer.startswith(each)), "")
    bare = layer.removeprefix(prefix)
    # ComfyUI applies the header once to the names as they are, and again after taking the prefix off.
    keys = [bare, layer]
    if not has_marker_tensor:
        # The tensors may have been given another prefix, or none, after the header was written.
        prefixes = ("", *COMFYUI_PREFIXES, *TRAINERS_PREFIXES)
        inner = [layer.removeprefix(each) for each in TRAINERS_PREFIXES if layer.startswith(each)]
        keys += [each + name for name in (bare, *inner) for each in prefixes]
    return next((key for key in keys if key in listed), None)


def unmarked_layers(checkpoint: Checkpoint) -> list[str]:
    """Names the layers that have scales which ComfyUI would not apply, for want of a marker."""
    tensors = with_marker_tensors(checkpoint).tensors
    scales = (name.rpartition(".") for name in tensors if name.endswith(_SCALES_THAT_NEED_A_MARKER))
    return [layer for layer, _, _ in scales if f"{layer}.{MARKER}" not in tensors]


def contents_of(tensors: Collection[Tensor]) -> dict[Tensor, bytes]:
    """Reads small tensors while planning. Neighbours in a file are read together, in one request."""
    if (size := sum(tensor.size for tensor in tensors)) > _MAX_READ_BYTES:
        raise InvalidFile(
            f"The markers take {format_size(size)}, over the limit of {format_size(_MAX_READ_BYTES)}.",
            "Check that it is the right file.",
        )
    contents = {}
    runs: list[list[Tensor]] = []
    for tensor in sorted(tensors, key=lambda each: each.position):
        last = runs[-1][-1].extent if runs else None
        if tensor.computed:
            contents[tensor] = Reader().whole(tensor).tobytes()
        elif last and last.blob is tensor.extent.blob and last.end == tensor.extent.offset:
            runs[-1].append(tensor)
        else:
            runs.append([tensor])
    for found in map_on_threads(_read_together, runs, 16):
        contents.update(found)
    return contents


def _read_together(run: list[Tensor]) -> dict[Tensor, bytes]:
    first = run[0].extent
    raw = read_directly(Extent(first.blob, first.offset, run[-1].extent.end - first.offset))
    return {tensor: raw[tensor.extent.offset - first.offset :][: tensor.size].tobytes() for tensor in run}
