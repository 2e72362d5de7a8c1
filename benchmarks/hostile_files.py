"""How long the worst files that we can think of take to refuse, and in how much memory."""

import json
import struct
import zlib
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import HUBCONV, measure
from hubconv.batch import jobs_file
from hubconv_core.formats import gguf, json_file, safetensors
from hubconv_core.source.weight_sets import MAX_TENSORS

_TENSOR = b'{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
_INDEX = "model.safetensors.index.json"


def _safetensors(header: bytes) -> dict[str, bytes]:
    return {"model.safetensors": struct.pack("<Q", len(header)) + header}


def _filled(start: bytes, piece: bytes, end: bytes, values: int) -> bytes:
    """Just under the limit on values, where refusing costs the most."""
    return start + piece * ((values - 20) // json_file.count_values(piece)) + end


def _tensors(count: int) -> bytes:
    return b"{" + b"".join(b'"%x":%b,' % (number, _TENSOR) for number in range(count))


def _gguf(tensors: int, fields: int, rest: bytes) -> dict[str, bytes]:
    return {"model.gguf": b"GGUF" + struct.pack("<IQQ", 3, tensors, fields) + rest}


def _png(width: int, height: int, *chunks: tuple[bytes, bytes]) -> dict[str, bytes]:
    header = b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    framed = (
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in (header, *chunks)
    )
    return {"model.png": b"\x89PNG\r\n\x1a\n" + b"".join(framed)}


def _beside_weights(name: str, content: bytes) -> dict[str, bytes]:
    return _safetensors(b'{"a":%b}' % _TENSOR) | {name: content}


_HEADER = safetensors.MAX_HEADER_VALUES
_CONFIG = json_file.MAX_CONFIG_VALUES
_STRINGS = struct.pack("<Q1sIIQ", 1, b"k", 9, 8, gguf.MAX_ARRAY_STRINGS)
FILES: dict[str, Callable[[], dict[str, bytes]]] = {
    "safetensors: a header of 2^60 bytes": lambda: {"model.safetensors": struct.pack("<Q", 1 << 60)},
    "safetensors: 32 MB of empty lists": lambda: _safetensors(b"[]," * (safetensors.MAX_HEADER_BYTES // 3)),
    "safetensors: nested to the limit": lambda: _safetensors(b"[" * _HEADER),
    "safetensors: full of empty lists": lambda: _safetensors(_filled(b'{"a":[', b"[],", b"[]]}", _HEADER)),
    "safetensors: an endless shape": lambda: _safetensors(
        _filled(b'{"a":{"shape":[', b"257,", b"1]}}", _HEADER)
    ),
    "safetensors: one key throughout": lambda: _safetensors(_filled(b"{", b'"a":"",', b'"a":""}', _HEADER)),
    "safetensors: the last of 200,000 offsets lies": lambda: _safetensors(
        _tensors(200_000) + b'"z":{"dtype":"U8","shape":[9],"data_offsets":[0,9]}}'
    ),
    "index: full of empty objects": lambda: {
        _INDEX: _filled(b'{"weight_map":[', b"{},", b"{}]}", MAX_TENSORS)
    },
    "index: 490,000 shards in `../`": lambda: {
        _INDEX: json.dumps({"weight_map": {f"{n}": f"../{n}" for n in range(490_000)}}).encode()
    },
    "config: full of empty lists": lambda: _beside_weights(
        "config.json", _filled(b'{"a":[', b"[],", b"[]]", _CONFIG)
    ),
    "receipt: full of empty outputs": lambda: _beside_weights(
        "hubconv.json", _filled(b'{"outputs":[', b"{},", b"{}]}", _CONFIG)
    ),
    "GGUF: 2^60 tensors": lambda: _gguf(1 << 60, 0, b""),
    "GGUF: empty strings to the limit": lambda: _gguf(1, 1, _STRINGS + bytes(8 * gguf.MAX_ARRAY_STRINGS)),
    "GGUF: one name throughout": lambda: _gguf(
        gguf.MAX_ENTRIES,
        0,
        struct.pack("<Q1sIQIQ", 1, b"t", 1, 0, 0, 0) * gguf.MAX_ENTRIES,
    ),
    "PNG: 2^31 pixels on a side": lambda: _png(2**31 - 1, 2**31 - 1),
    "PNG: a million empty chunks": lambda: _png(1, 1, *[(b"tEXt", b"")] * 1_000_000),
    "jobs: aliases of aliases": lambda: {
        "jobs.yaml": (
            "a0: &a0 [x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(40))
            + "jobs: *a40"
        ).encode()
    },
    "jobs: nested to the limit": lambda: {"jobs.yaml": b"[" * 250_000},
    "jobs: one long list": lambda: {
        "jobs.yaml": _filled(b"jobs: [", b"a,", b"]", jobs_file.MAX_LINES_AND_ENTRIES)
    },
}


def arguments_for(folder: Path, name: str) -> list[str | Path]:
    """Writes the case's files there."""
    folder.mkdir(exist_ok=True)
    for old in folder.iterdir():
        old.unlink()
    for file, content in FILES[name]().items():
        (folder / file).write_bytes(content)
    special: dict[str, list[str | Path]] = {
        "jobs": ["batch", folder / "jobs.yaml"],
        "receipt": ["verify", folder],
    }
    return special.get(name.partition(":")[0], ["convert", folder, "--to", "fp16", "--dry-run"])


def hostile_files(folder: Path, _rounds: int) -> None:
    print("| Refusing | Seconds, with start-up | Peak memory |\n|---|---|---|")
    for name in FILES:
        seconds, megabytes = measure(
            [*HUBCONV, *arguments_for(folder / "hostile", name)], folder / "out", refusal=True
        )
        print(f"| {name} | {seconds:.1f} | {megabytes:,.0f} MB |", flush=True)
