"""Each chunk of weights becomes its own deflate block and IDAT, so all cores compress at once."""

import io
import json
import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hubconv_core.dtypes import FULL_PRECISION, Bytes, to_float32
from hubconv_core.encoder import Cast, Chunk, Deviation, Encoded, Encoder
from hubconv_core.errors import HubconvError
from hubconv_core.formats.png import CHECKSUM_KEYWORD, MANIFEST_KEYWORD, SIGNATURE, chunk
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Assembler, Item
from hubconv_core.tensor import Spec

_THUMBNAIL_SIDE = 256
_ADLER_MODULUS = 65521
_TO_FP16 = Cast("F16", remedy=Phrase("A PNG holds only fp16, so leave that tensor out with --exclude."))


def side_for(count: int) -> int:
    return math.isqrt(count - 1) + 1


def head(side: int, manifest: Mapping[str, Any]) -> bytes:
    text = MANIFEST_KEYWORD + b"\0" + json.dumps(manifest, separators=(",", ":")).encode()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return SIGNATURE + header + chunk(b"tEXt", text) + chunk(b"IDAT", b"\x78\x01")


@dataclass(frozen=True)
class Pixels(Encoder):
    first_pixel: int
    side: int

    def settings(self) -> Sequence[object]:
        return "pixels", self.first_pixel, self.side

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return (Spec(tensor.name, "F16", tensor.shape),)

    def encode(self, chunk: Chunk) -> Encoded:
        halves, deviation = _as_fp16(chunk)
        return _pieces(halves, self.first_pixel + chunk.elements.start, self.side), deviation


def _as_fp16(chunk: Chunk) -> tuple[NDArray[np.uint16], Deviation | None]:
    if chunk.tensor.dtype in FULL_PRECISION:
        (raw,), deviation = _TO_FP16.encode(chunk)
        return raw.view(np.uint16), deviation
    values = to_float32(chunk.raw, chunk.tensor.read_dtype)
    if np.abs(values).max(initial=0) > 65504 or (values.astype(np.float16) != values).any():
        raise HubconvError(
            f"Tensor {chunk.tensor.name} has integers that fp16 cannot hold.",
            Phrase("Leave it out with --exclude."),
        )
    return values.astype(np.float16).view(np.uint16), None


def _pieces(halves: NDArray[np.uint16], first_pixel: int, side: int) -> tuple[Bytes, ...]:
    """Gives an IDAT chunk, the checksum and length of its scanlines, and its pixels for the thumbnail."""
    pixels = np.zeros((halves.size, 3), np.uint8)
    pixels[:, 0] = halves >> 8
    pixels[:, 1] = halves.astype(np.uint8)
    # Each row starts with filter type 0. Filters only hurt on weights, which have no smoothness.
    row_starts = np.arange(-first_pixel % side, halves.size, side)
    lines = np.insert(pixels.reshape(-1), 3 * row_starts, 0)
    # Searching for matches takes five times as long and gains 2%.
    deflate = zlib.compressobj(1, zlib.DEFLATED, -15, 9, zlib.Z_RLE)
    block = deflate.compress(lines.data) + deflate.flush(zlib.Z_SYNC_FLUSH)
    step = math.ceil(side / _THUMBNAIL_SIDE)
    rows = np.arange(first_pixel // side // step * step, (first_pixel + halves.size) // side + 1, step)
    sampled = (rows[:, None] * side + np.arange(0, side, step)).reshape(-1) - first_pixel
    return (
        np.frombuffer(chunk(b"IDAT", block), np.uint8),
        np.array([zlib.adler32(lines.data), lines.size], np.uint64).view(np.uint8),
        pixels[sampled[(sampled >= 0) & (sampled < halves.size)]].reshape(-1),
    )


class PngAssembler(Assembler):
    def __init__(self, count: int, manifest: Mapping[str, Any]) -> None:
        self._count = count
        self._side = side_for(count)
        self._manifest = manifest
        self._adler = 1
        self._thumbnail: list[Bytes] = []

    def due(self, item: Item | None, pieces: Sequence[Bytes]) -> list[Bytes]:
        idat, summary, sampled = pieces
        adler, length = map(int, summary.view(np.uint64))
        low = self._adler & 0xFFFF
        high = self._adler >> 16
        high = (high + (adler >> 16) + length * (low - 1)) % _ADLER_MODULUS
        self._adler = high << 16 | (low + (adler & 0xFFFF) - 1) % _ADLER_MODULUS
        self._thumbnail.append(sampled)
        return [idat]

    def ending(self) -> bytes:
        padding = np.zeros(self._side**2 - self._count, np.uint16)
        (tail,) = self.due(None, _pieces(padding, self._count, self._side))
        # An empty final block closes the stream. The checksum is repeated where no re-encoder redoes it.
        closing = chunk(b"IDAT", b"\x03\x00" + struct.pack(">I", self._adler))
        checksum = chunk(b"tEXt", CHECKSUM_KEYWORD + f"\0{self._adler:08x}".encode())
        return tail.tobytes() + closing + checksum + chunk(b"IEND", b"")

    def by_products(self) -> Mapping[str, bytes]:
        pixels = np.concatenate(self._thumbnail)
        side = math.isqrt(pixels.size // 3)
        thumbnail = io.BytesIO()
        Image.fromarray(pixels.reshape(side, side, 3)).save(thumbnail, "PNG", compress_level=1)
        return {"manifest": manifest_file(self._manifest, self._adler), "thumbnail": thumbnail.getvalue()}


def manifest_file(manifest: Mapping[str, Any], adler: int) -> bytes:
    return json.dumps({**manifest, "adler32": f"{adler:08x}"}).encode()
