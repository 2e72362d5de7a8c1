"""Weights as a square RGB picture, one fp16 value in each pixel. See docs/png.md."""

import struct
import zlib

SIGNATURE = b"\x89PNG\r\n\x1a\n"
MANIFEST_KEYWORD = b"hubconv-manifest"
CHECKSUM_KEYWORD = b"hubconv-adler32"
FORMAT_VERSION = 1
THUMBNAIL_NAME = "model_thumbnail.png"


def manifest_path(png_path: str) -> str:
    return f"{png_path.rpartition('.')[0] or png_path}_png.json"


def chunk(kind: bytes, data: bytes) -> bytes:
    return b"".join(
        (struct.pack(">I", len(data)), kind, data, struct.pack(">I", zlib.crc32(data, zlib.crc32(kind))))
    )
