"""The Xet upload route. Files are put together again from the client's chunks, so their bytes are checked."""

import struct
import time

import lz4.frame

from tests.hub.reading import MODEL
from tests.hub.writing import writable

_RECORD = 48
_HAS_VERIFICATION = 1 << 31
_HAS_SHA256 = 1 << 30


def write_token(hub, call, repo_id, revision):
    writable(hub, call, repo_id, revision)
    expiry = int(time.time()) + 3600
    headers = {"X-Xet-Cas-Url": hub.cdn, "X-Xet-Access-Token": "cas", "X-Xet-Token-Expiration": expiry}
    return 200, headers, {"casUrl": hub.cdn, "accessToken": "cas", "exp": expiry}


def put_xorb(hub, call, name):
    """A run of chunks, each after an 8-byte header: version, stored size, compression, plain size."""
    body = call.body
    chunks = []
    offset = 0
    while offset < len(body) and body[offset] == 0:
        size = int.from_bytes(body[offset + 1 : offset + 4], "little")
        compression = body[offset + 4]
        data = body[offset + 8 : offset + 8 + size]
        data = lz4.frame.decompress(data) if compression else data
        chunks.append(_interleave(data) if compression == 2 else data)
        offset += 8 + size
    hub.xorbs[name] = chunks
    call.body = b""
    return 200, {}, {"was_inserted": True}


def _interleave(grouped):
    plain = bytearray(len(grouped))
    start = 0
    for lane in range(4):
        count = len(range(lane, len(grouped), 4))
        plain[lane::4] = grouped[start : start + count]
        start += count
    return bytes(plain)


def put_shard(hub, call):
    """After its header, a shard lists each file as ranges of chunks, in 48-byte records."""
    body = call.body
    offset = _RECORD
    while body[offset : offset + 32] != b"\xff" * 32:
        flags, count = struct.unpack_from("<II", body, offset + 32)
        ranges = []
        for number in range(1, count + 1):
            *words, _, _, first, stop = struct.unpack_from("<4Q4I", body, offset + number * _RECORD)
            ranges.append(("".join(f"{word:016x}" for word in words), slice(first, stop)))
        data = hub.joined(chunk for name, part in ranges for chunk in hub.xorbs[name][part])
        hub.objects[hub.sha256(data)] = data
        offset += _RECORD * (1 + count)
        if flags & _HAS_VERIFICATION:
            offset += _RECORD * count
        if flags & _HAS_SHA256:
            offset += _RECORD
    return 200, {}, {"result": 1}


ROUTES = [
    ("GET", f"{MODEL}/xet-write-token/([^/]+)", write_token),
    ("POST", r"/v1/xorbs/\w+/(\w+)", put_xorb),
    ("POST", "(?:/v1)?/shards", put_shard),
]
