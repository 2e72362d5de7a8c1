"""safetensors headers. The library cannot stream, so both directions are here."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hubconv_core.blob import Blob, Extent
from hubconv_core.dtypes import BITS
from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file, lfs
from hubconv_core.phrases import Phrase
from hubconv_core.tensor import Checkpoint, Spec, Tensor
from hubconv_core.units import counted, format_size

MLX_FORMAT = "mlx"
# The key of the metadata under which ComfyUI's files may list their quantized layers.
QUANTIZATION_METADATA = "_quantization_metadata"
# Room for about 200,000 tensors in one file. The Hub's own parser stops at 25 MB.
MAX_HEADER_BYTES = 32_000_000
MAX_HEADER_VALUES = 2_000_000
MAX_DIMENSIONS = 16
_MAX_DEFERRED_BYTES = 1024


def read(blob: Blob) -> Checkpoint:
    """Parses and checks the header, and reads nothing else."""
    header_size = _header_size(blob)
    data_start = 8 + header_size
    try:
        text = blob.read(8, header_size)
        json_file.check_value_count(text, MAX_HEADER_VALUES)
        header = json.loads(text.decode(), object_pairs_hook=_without_duplicates)
        if not isinstance(header, dict):
            raise ValueError("it is not a JSON object")
        metadata = _metadata(header.pop("__metadata__", None))
        tensors = [_tensor(name, entry, blob, data_start) for name, entry in header.items()]
        tensors.sort(key=lambda tensor: (tensor.extent.offset, tensor.extent.size))
        end = _end_of_data(tensors, data_start)
    except (ValueError, RecursionError) as error:
        raise HubconvError(
            f"{blob.name} has a damaged header: {str(error)[:300]}.", "Download or export it again."
        ) from error
    if end > blob.size:
        raise _truncated(blob, end)
    if end < blob.size:
        raise HubconvError(
            f"{blob.name} has {counted(blob.size - end, 'byte')} after its last tensor.",
            "Download or export it again.",
        )
    return Checkpoint({tensor.name: tensor for tensor in tensors}, metadata)


def _header_size(blob: Blob) -> int:
    if blob.size < 8:
        raise _truncated(blob, 8)
    prefix = blob.read(0, 8)
    size = int.from_bytes(prefix, "little")
    if size > MAX_HEADER_BYTES:
        lfs.refuse_pointer(blob.name, blob.read(0, min(blob.size, 64)))
        raise HubconvError(
            f"{blob.name} is not a safetensors file, or its header is over the limit of "
            f"{format_size(MAX_HEADER_BYTES)}.",
            "Check the file, and download it again.",
        )
    if 8 + size > blob.size:
        raise _truncated(blob, 8 + size)
    return size


def _truncated(blob: Blob, needed: int) -> HubconvError:
    return HubconvError(
        f"{blob.name} is truncated: it has {blob.size:,} bytes and needs at least {needed:,}.",
        "Download it again.",
    )


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        raise ValueError(f"duplicate key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r}")
    return mapping


def _metadata(value: object) -> dict[str, str]:
    if value is None:
        return {}
    if not isinstance(value, dict) or not all(isinstance(text, str) for text in value.values()):
        raise ValueError("its metadata is not a map of strings")
    "".join([*value, *value.values()]).encode()  # Real loaders reject lone surrogates.
    return value


def _is_counts(value: object, most: int) -> bool:
    return (
        isinstance(value, list)
        and len(value) <= most
        and all(type(number) is int and 0 <= number < 1 << 62 for number in value)
    )


def _tensor(name: str, entry: object, blob: Blob, data_start: int) -> Tensor:
    name.encode()
    if not isinstance(entry, dict):
        raise ValueError(f"tensor {name} has no description")
    dtype = entry.get("dtype")
    shape = entry.get("shape", 0)
    offsets = entry.get("data_offsets", 0)
    if not isinstance(dtype, str) or dtype not in BITS:
        raise ValueError(f"tensor {name} has an unknown dtype")
    if not _is_counts(shape, MAX_DIMENSIONS):
        raise ValueError(f"tensor {name} has an invalid shape")
    if not _is_counts(offsets, 2) or len(offsets) != 2:
        raise ValueError(f"tensor {name} has invalid offsets")
    start, stop = offsets
    if math.prod(shape) * BITS[dtype] != (stop - start) * 8:
        raise ValueError(f"the offsets of tensor {name} do not fit its shape")
    return Tensor(name, dtype, tuple(shape), Extent(blob, data_start + start, stop - start))


def _end_of_data(tensors: Sequence[Tensor], end: int) -> int:
    for tensor in tensors:
        if tensor.extent.offset != end:
            raise ValueError(f"tensor {tensor.name} overlaps its neighbour or leaves a hole")
        end = tensor.extent.end
    return end


def arrange(specs: Iterable[Spec]) -> list[Spec]:
    """Keeps the streaming order, but puts small tensors of odd size last, so that the rest stay aligned."""
    aligned = []
    odd = []
    for spec in specs:
        if spec.size % 8 and spec.size <= _MAX_DEFERRED_BYTES:
            odd.append(spec)
        else:
            aligned.append(spec)
    return aligned + sorted(odd, key=lambda spec: -BITS[spec.dtype])


def header(specs: Sequence[Spec], metadata: Mapping[str, str]) -> bytes:
    # accelerate and huggingface_hub reject most other formats. MLX's is the only sign of its changed values.
    format = MLX_FORMAT if metadata.get("format") == MLX_FORMAT else "pt"
    entries: dict[str, object] = {"__metadata__": dict(sorted({**metadata, "format": format}.items()))}
    offset = 0
    for spec in specs:
        if spec.name in entries:
            raise HubconvError(
                f"Two tensors would be written as {spec.name}.",
                Phrase("Leave the source's own out with --exclude."),
            )
        end = offset + spec.size
        entries[spec.name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    if len(text) > MAX_HEADER_BYTES or json_file.count_values(text) > MAX_HEADER_VALUES:
        raise HubconvError(
            f"One file cannot list {len(specs):,} tensors.",
            Phrase("Write shards, with a smaller --max-shard-size."),
        )
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
