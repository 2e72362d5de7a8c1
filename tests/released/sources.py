"""Source models that are the same bytes on every machine and with every library version.

A skeleton holds a model's small files, and the names, types and shapes of its tensors. Values come from a
hash of each name.
"""

import gzip
import hashlib
import json
import math
import struct
from functools import cache
from pathlib import Path

import numpy as np

FROZEN = Path(__file__).with_name("frozen")
SKELETONS = FROZEN / "skeletons.json.gz"
# The commit of each source on the test Hub.
COMMIT = "c0ffee" + "0" * 34


@cache
def skeletons():
    return json.loads(gzip.decompress(SKELETONS.read_bytes()))


def values_for(name, count):
    """Bell-shaped multiples of 2^-10, of which every float type holds each one exactly."""
    noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * count), np.uint8).reshape(count, 4)
    steps = (noise >> 2).sum(axis=1, dtype=np.int32) - 126
    if name.endswith(("running_var", "in_sum2")):
        steps = steps * steps + 1
    if name.endswith("A_log"):
        # GGUF stores its exponential, whose last bit depends on the CPU for any other value.
        steps[:] = 0
    return (steps / 1024).astype("<f4")


def _stored(name, dtype, count):
    values = values_for(name, count)
    if dtype == "BF16":
        return (values.view("<u4") >> 16).astype("<u2").tobytes()
    return values.astype({"F32": "<f4", "F16": "<f2", "I64": "<i8"}[dtype]).tobytes()


def _safetensors(tensors):
    header = {}
    data = bytearray()
    for name, (dtype, shape) in tensors.items():
        start = len(data)
        data += _stored(name, dtype, math.prod(shape))
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def build(name):
    """Writes that model to a folder of the same name, unless it is there already."""
    folder = Path(name)
    if not folder.exists():
        for path, content in skeletons()[name].items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(
                content.encode() if isinstance(content, str) else _safetensors(content)
            )
    return folder


def add_to_hub(hub, name):
    repo = hub.add(f"lab/{name}", build(name))
    repo.commits[-1].sha = COMMIT
    return repo


def write_imatrix(path, columns):
    """In llama-imatrix's older format. `columns` gives each tensor's width."""
    data = struct.pack("<I", len(columns))
    for name, width in columns.items():
        data += struct.pack("<I", len(name)) + name.encode() + struct.pack("<II", 1, width)
        data += values_for(f"{name}.in_sum2", width).tobytes()
    Path(path).write_bytes(data)
