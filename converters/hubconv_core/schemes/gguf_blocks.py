"""A tensor in one of GGUF's types, padded to the file's alignment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import Bytes, Floats, is_in_blocks, to_float32
from hubconv_core.encoder import Cast, Chunk, Deviation, Encoded, Encoder, not_finite
from hubconv_core.errors import HubconvError
from hubconv_core.formats.gguf import ALIGNMENT
from hubconv_core.formats.imatrix import Importance
from hubconv_core.phrases import Phrase
from hubconv_core.tensor import Spec

_REMEDY = Phrase("Give it a wider type with --tensor-type=GLOB=f32.")


@dataclass(frozen=True)
class GgufEncoder(Encoder):
    dtype: str
    importance: Importance | None = None

    def settings(self) -> Sequence[object]:
        return "gguf", self.dtype, self.importance and self.importance.sums

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        stored = Spec(tensor.name, self.dtype, tensor.shape)
        return stored, Spec("padding", "U8", (-stored.size % ALIGNMENT,))

    def encode(self, chunk: Chunk) -> Encoded:
        pieces, deviation = self._stored(chunk)
        is_last = chunk.elements.stop == chunk.tensor.count
        padding = self.specs(chunk.tensor)[1].size if is_last else 0
        return (*pieces, np.zeros(padding, np.uint8)), deviation

    def rounded(self, chunk: Chunk) -> Floats:
        (stored,), _ = self._stored(chunk)
        return to_float32(stored, self.dtype)

    def _stored(self, chunk: Chunk) -> Encoded:
        if self.dtype == chunk.tensor.read_dtype:
            return (chunk.raw,), None
        if not is_in_blocks(self.dtype):
            return Cast(self.dtype, _REMEDY).encode(chunk)
        (raw,), _ = Cast("F32").encode(chunk)
        values = raw.view(np.float32)
        blocks, noise, signal = self._quantized(values, chunk)
        if not math.isfinite(noise + signal):
            if not np.isfinite(values).all():
                raise not_finite(chunk.tensor.name)
            raise HubconvError(
                f"Tensor {chunk.tensor.name} has values too large for {self.dtype}'s fp16 scales.", _REMEDY
            )
        return (blocks,), Deviation(noise, signal)

    def _quantized(self, values: Floats, chunk: Chunk) -> tuple[Bytes, float, float]:
        from hubconv_core.kernels.gguf import quantize

        if not self.importance:
            return quantize(values, self.dtype)
        # Each expert has an importance of its own, and a chunk may hold rows of several.
        start = chunk.elements.start
        (rows, columns) = chunk.tensor.shape[-2:]
        size = rows * columns
        pieces = np.split(values, range(size - start % size, values.size, size))
        blocks, noises, signals = zip(
            *(
                quantize(piece, self.dtype, self.importance.of_matrix(number, columns))
                for number, piece in enumerate(pieces, start // size)
            ),
            strict=True,
        )
        return np.concatenate(blocks), sum(noises), sum(signals)
