"""A picture of weights as a source. Its pixels are decoded as they are asked for, into a scratch file."""

import json
import math
import struct
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, Annotated, Literal

import numpy as np
from pydantic import BaseModel, FailFast, Field, ValidationError

from hubconv_core.blob import Blob, Extent
from hubconv_core.dtypes import NUMPY_INTEGERS, Bytes
from hubconv_core.errors import HubconvError, first_problem
from hubconv_core.formats import json_file, lfs
from hubconv_core.formats.png import (
    CHECKSUM_KEYWORD,
    FORMAT_VERSION,
    MANIFEST_KEYWORD,
    SIGNATURE,
    manifest_path,
)
from hubconv_core.tensor import Checkpoint, Computed, Reader, Tensor

MAX_SIDE = 1 << 20
_MAX_CHUNKS_BEFORE_PIXELS = 64
_DEFLATE_RATIO = 1032
_MAX_MANIFEST_VALUES = 2_000_000
_STEP_BYTES = 8 << 20
_REMEDY = "Use the original file: image hosts and editors do this to pictures."


class _Parameter(BaseModel):
    name: str
    shape: Annotated[list[Annotated[int, Field(ge=0, lt=1 << 62)]], Field(max_length=16)]
    numel: int
    dtype: str = "F16"


class _Manifest(BaseModel):
    params: Annotated[list[_Parameter], FailFast()]
    total_parameters: int
    side: int
    dtype: Literal["float16"] = "float16"
    hubconv_format: int = FORMAT_VERSION
    metadata: dict[str, str] = {}
    adler32: str | None = None

    def adds_up(self) -> bool:
        for parameter in self.params:
            if parameter.numel != math.prod(parameter.shape) or parameter.dtype not in (
                "F16",
                *NUMPY_INTEGERS,
            ):
                return False
        if len({parameter.name for parameter in self.params}) < len(self.params):
            return False
        total = sum(parameter.numel for parameter in self.params)
        return 0 < total == self.total_parameters <= self.side**2


def read(blob: Blob, beside: Blob | None) -> Checkpoint:
    side, texts, first_idat = _read_head(blob)
    manifest = None
    checksum = None
    if beside:
        manifest = _manifest(beside.name, json_file.read_object(beside, most_values=_MAX_MANIFEST_VALUES))
        checksum = manifest.adler32
    if MANIFEST_KEYWORD in texts:
        # The picture's own manifest wins, and its checksum is then in the picture too.
        manifest = _manifest(blob.name, texts[MANIFEST_KEYWORD])
        checksum = None
    if manifest is None:
        raise HubconvError(
            f"{blob.name} has no manifest, inside it or as {manifest_path(blob.name)}.",
            "It is an ordinary picture, or it was resized or recompressed.",
            _REMEDY,
        )
    if side != (manifest.side, manifest.side):
        raise HubconvError(
            f"{blob.name} was resized: it is {side[0]}x{side[1]}, and its manifest says {manifest.side}.",
            _REMEDY,
        )
    if not manifest.adds_up():
        raise HubconvError(f"The manifest of {blob.name} does not add up.", "Download it again.")
    checksum = texts.get(CHECKSUM_KEYWORD, b"").decode("latin-1") or checksum
    pixels = _Pixels(blob, manifest.side, first_idat, checksum)
    tensors = {}
    offset = 0
    for parameter in manifest.params:
        extent = Extent(pixels, offset, 2 * parameter.numel)
        tensor = Tensor(parameter.name, "F16", tuple(parameter.shape), extent)
        if parameter.dtype != tensor.dtype:
            tensor = replace(tensor, dtype=parameter.dtype, computed=_Integers(tensor, parameter.dtype))
        tensors[tensor.name] = tensor
        offset = extent.end
    return Checkpoint(tensors, manifest.metadata)


def _manifest(name: str, content: object) -> _Manifest:
    try:
        if isinstance(content, bytes):
            json_file.check_value_count(content, _MAX_MANIFEST_VALUES)
        manifest = _Manifest.model_validate_json(
            content if isinstance(content, bytes) else json.dumps(content)
        )
    except ValueError as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise HubconvError(f"{name} has no valid manifest ({problem}).", "Download it again.") from error
    if manifest.hubconv_format > FORMAT_VERSION:
        raise HubconvError(
            f"{name} is in format {manifest.hubconv_format}, from a newer hubconv.", "Upgrade hubconv."
        )
    return manifest


def _damaged(blob: Blob) -> HubconvError:
    return HubconvError(f"{blob.name} is truncated or damaged.", "Download it again.")


def _recompressed(blob: Blob, sign: str) -> HubconvError:
    return HubconvError(f"{blob.name} was recompressed or edited ({sign}), so its weights are lost.", _REMEDY)


def _read_head(blob: Blob) -> tuple[tuple[int, int], dict[bytes, bytes], int]:
    start = blob.read(0, min(blob.size, 33))
    lfs.refuse_pointer(blob.name, start)
    if len(start) < 33 or not start.startswith(SIGNATURE + b"\0\0\0\rIHDR"):
        raise _recompressed(blob, "it is not a PNG")
    width, height, *form = struct.unpack(">IIBBBBB", start[16:29])
    if form != [8, 2, 0, 0, 0]:
        raise _recompressed(blob, "it is not plain 8-bit RGB")
    if max(width, height) > MAX_SIDE or 3 * width * height > _DEFLATE_RATIO * blob.size:
        raise _damaged(blob)
    texts: dict[bytes, bytes] = {}
    offset = 33
    for _ in range(_MAX_CHUNKS_BEFORE_PIXELS):
        if offset + 12 > blob.size:
            break
        length, kind = struct.unpack(">I4s", blob.read(offset, 8))
        if offset + 12 + length > blob.size:
            break
        if kind == b"IDAT":
            return (width, height), texts, offset
        if kind == b"tEXt" and length <= json_file.MAX_CONFIG_BYTES:
            body = blob.read(offset + 4, length + 8)
            if zlib.crc32(body[:-4]) != int.from_bytes(body[-4:]):
                break
            keyword, _, text = body[4:-4].partition(b"\0")
            texts[keyword] = text
        offset += 12 + length
    raise _damaged(blob)


class _Pixels(Blob):
    """The fp16 values of every pixel, as a file."""

    def __init__(self, picture: Blob, side: int, first_idat: int, checksum: str | None) -> None:
        super().__init__(picture.name, 2 * side * side)
        self.unplanned_fetch = picture.size - first_idat if picture.remote else 0
        self.unplanned_scratch = self.size
        self.digest = picture.digest
        self._picture = picture
        self._side = side
        self._checksum = checksum
        self._offset = first_idat
        self._buffer = memoryview(b"")
        self._blocks = self._decode()
        self._decoded = 0
        self._failure: Exception | None = None
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    @property
    def stamp(self) -> None:
        """Gives none, since nothing that was read can be trusted until the checksums at the end are."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._lock:
            file = self._decode_until(offset + len(buffer))
            file.seek(offset)
            buffer[:] = file.read(len(buffer))

    def check_after_reading(self) -> None:
        """Decodes to the end, since the checksums come last and cover the tensors that were read before."""
        with self._lock:
            self._decode_until(self.size + 1)
        self._picture.check_after_reading()

    def _decode_until(self, end: int) -> IO[bytes]:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        try:
            while not self._failure and self._decoded < end:
                block = next(self._blocks, None)
                if block is None:
                    break
                self._file.seek(self._decoded)
                self._decoded += self._file.write(block.data)
        except Exception as error:
            self._failure = _damaged(self._picture) if isinstance(error, zlib.error) else error
        if self._failure:
            raise self._failure
        return self._file

    def _decode(self) -> Iterator[Bytes]:
        from hubconv_core.kernels.png import unfilter

        stride = 1 + 3 * self._side
        rows_left = self._side
        inflate = zlib.decompressobj()
        pending = bytearray()
        above = np.zeros(stride, np.uint8)
        adler = 1
        for data in self._idat_pieces():
            while data and not inflate.eof:
                pending += inflate.decompress(data, _STEP_BYTES)
                data = inflate.unconsumed_tail
                count = len(pending) // stride
                rows = np.frombuffer(pending[: count * stride], np.uint8).reshape(count, stride)
                del pending[: count * stride]
                rows_left -= count
                if rows_left < 0 or not unfilter(rows, above):
                    raise _damaged(self._picture)
                if rows[:, 3::3].any():
                    raise _recompressed(self._picture, "its blue channel is not zero")
                if count:
                    above = rows[-1]
                    adler = zlib.adler32(rows.data, adler)
                    yield np.stack([rows[:, 2::3], rows[:, 1::3]], axis=-1).reshape(-1)
        if rows_left or not inflate.eof:
            raise _damaged(self._picture)
        if self._checksum not in (None, f"{adler:08x}"):
            raise _recompressed(self._picture, "its pixels do not match its checksum")

    def _idat_pieces(self) -> Iterator[bytes]:
        """Yields the compressed pixels. zlib's own checksum covers them, so the chunks' CRCs are skipped."""
        kind = b""
        while kind != b"IEND":
            length, kind = struct.unpack(">I4s", self._take(8))
            for start in range(0, length, _STEP_BYTES):
                data = self._take(min(_STEP_BYTES, length - start))
                if kind == b"IDAT":
                    yield data
                elif kind == b"tEXt" and data.startswith(CHECKSUM_KEYWORD + b"\0"):
                    self._checksum = data.partition(b"\0")[2].decode("latin-1")
            self._take(4)

    def _take(self, size: int) -> bytes:
        if len(self._buffer) < size:
            more = self._picture.read(self._offset, min(_STEP_BYTES, self._picture.size - self._offset))
            self._offset += len(more)
            self._buffer = memoryview(bytes(self._buffer) + more)
        if len(self._buffer) < size:
            raise _damaged(self._picture)
        taken = bytes(self._buffer[:size])
        self._buffer = self._buffer[size:]
        return taken


class _Integers(Computed):
    def __init__(self, halves: Tensor, dtype: str) -> None:
        self._halves = halves
        self.dtype = dtype

    def settings(self) -> Sequence[object]:
        return "integers", self._halves, self.dtype

    def inputs(self, elements: range) -> Iterator[tuple[Tensor, range]]:
        yield self._halves, elements

    def read(self, reader: Reader, elements: range) -> Bytes:
        return self._halves.values(reader, elements).astype(NUMPY_INTEGERS[self.dtype]).view(np.uint8)
