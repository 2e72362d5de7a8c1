"""A tensor in one of GGUF's types, padded to the file's alignment."""

import math
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import BITS
from hubconv_core.encoders import Cast, Chunk, Deviation, Encoded, Encoder, not_finite
from hubconv_core.errors import HubconvError
from hubconv_core.formats.gguf import ALIGNMENT
from hubconv_core.tensor import Spec

_REMEDY = "Give it a wider type with --tensor-type GLOB=f32."


@dataclass(frozen=True)
class GgufEncoder(Encoder):
    dtype: str

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        stored = Spec(tensor.name, self.dtype, tensor.shape)
        return stored, Spec("padding", "U8", (-stored.size % ALIGNMENT,))

    def encode(self, chunk: Chunk) -> Encoded:
        pieces, deviation = self._stored(chunk)
        is_last = chunk.elements.stop == chunk.tensor.count
        return (*pieces, np.zeros(self.specs(chunk.tensor)[1].size * is_last, np.uint8)), deviation

    def _stored(self, chunk: Chunk) -> Encoded:
        if self.dtype == chunk.tensor.read_dtype:
            return (chunk.raw,), None
        if self.dtype in BITS:
            return Cast(self.dtype, _REMEDY).encode(chunk)
        from hubconv_core.kernels.gguf import quantize

        (raw,), _ = Cast("F32").encode(chunk)
        values = raw.view(np.float32)
        blocks, noise, signal = quantize(values, self.dtype)
        if not math.isfinite(noise + signal):
            if not np.isfinite(values).all():
                raise not_finite(chunk.tensor.name)
            raise HubconvError(
                f"Tensor {chunk.tensor.name} has values too large for {self.dtype}'s fp16 scales. {_REMEDY}"
            )
        return (blocks,), Deviation(noise, signal)
