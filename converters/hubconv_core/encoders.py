"""Encoders: what one source tensor is stored as, and how a chunk of it gets there."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import BITS, Bytes, Floats
from hubconv_core.errors import HubconvError
from hubconv_core.tensor import Spec, Tensor


@dataclass(frozen=True, slots=True)
class Chunk:
    tensor: Tensor
    elements: range
    raw: Bytes
    # The whole tensor's largest magnitude, for encoders that ask for it.
    peak: float


@dataclass(frozen=True, slots=True)
class Deviation:
    """Sums of squared errors and of squared values."""

    noise: float = 0.0
    signal: float = 0.0
    clamped: int = 0

    def __add__(self, other: "Deviation") -> "Deviation":
        return Deviation(self.noise + other.noise, self.signal + other.signal, self.clamped + other.clamped)

    @property
    def relative(self) -> float:
        return math.sqrt(self.noise / self.signal) if self.signal else 0.0


# The next bytes of each of the encoder's specs, in their order, and the error if there can be one.
Encoded = tuple[tuple[Bytes, ...], Deviation | None]
_NOTHING = np.empty(0, np.uint8)


class Encoder(ABC):
    needs_peak = False

    @abstractmethod
    def specs(self, tensor: Spec) -> tuple[Spec, ...]: ...

    @abstractmethod
    def encode(self, chunk: Chunk) -> Encoded: ...


class Copy(Encoder):
    """Stores a tensor in its own dtype, which for a computed one is its only rounding."""

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return (tensor,)

    def encode(self, chunk: Chunk) -> Encoded:
        if chunk.tensor.read_dtype != chunk.tensor.dtype:
            return Cast(chunk.tensor.dtype, "Convert to bf16 or fp32.").encode(chunk)
        return (chunk.raw,), None


COPY = Copy()


@dataclass(frozen=True)
class Cast(Encoder):
    dtype: str
    remedy: str = "Use --to bf16 or fp32, or leave that tensor as it is with --keep."

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return (Spec(tensor.name, self.dtype, tensor.shape),)

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.cast import cast
        from hubconv_core.kernels.scalars import elements

        values = elements(chunk.raw, chunk.tensor.read_dtype)
        result = np.empty(values.size * BITS[self.dtype] // 8, np.uint8)
        noise, signal, overflowed = cast(values, elements(result, self.dtype))
        if chunk.tensor.read_dtype == "F64":
            overflowed += int(np.sum(np.isfinite(chunk.raw.view("<f8")) & np.isinf(values.view("<f4"))))
        if overflowed:
            raise HubconvError(
                f"Tensor {chunk.tensor.name} has values too large for {self.dtype}, and they would overflow "
                f"to infinity. {self.remedy}"
            )
        return (result,), Deviation(noise, signal)


@dataclass(frozen=True)
class Fp8Type:
    dtype: str
    torch_name: str
    mantissa_bits: int
    largest: float


E4M3 = Fp8Type("F8_E4M3", "float8_e4m3fn", 3, 448.0)
E5M2 = Fp8Type("F8_E5M2", "float8_e5m2", 2, 57344.0)
_SMALLEST_SCALE = np.finfo(np.float32).tiny


@dataclass(frozen=True)
class UnscaledFp8(Encoder):
    type: Fp8Type

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return (Spec(tensor.name, self.type.dtype, tensor.shape),)

    def encode(self, chunk: Chunk) -> Encoded:
        codes, deviation = _encode_fp8(chunk, self.type, np.ones(1, np.float32))
        return (codes,), deviation


@dataclass(frozen=True)
class ComfyFp8(Encoder):
    """One scale per tensor, and the marker that makes ComfyUI apply it."""

    type: Fp8Type
    needs_peak = True

    @property
    def _marker(self) -> bytes:
        # With no calibrated input scale, an fp8 matmul would cast activations unscaled and could saturate.
        return json.dumps({"format": self.type.torch_name, "full_precision_matrix_mult": True}).encode()

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        layer = tensor.name.removesuffix("weight")
        return (
            Spec(tensor.name, self.type.dtype, tensor.shape),
            Spec(f"{layer}weight_scale", "F32", ()),
            Spec(f"{layer}comfy_quant", "U8", (len(self._marker),)),
        )

    def encode(self, chunk: Chunk) -> Encoded:
        scale = _scales(np.array([chunk.peak], np.float32), self.type)
        codes, deviation = _encode_fp8(chunk, self.type, scale)
        if chunk.elements.start:
            return (codes, _NOTHING, _NOTHING), deviation
        return (codes, scale.view(np.uint8), np.frombuffer(self._marker, np.uint8)), deviation


class RowScaledFp8(Encoder):
    """One scale per output row, as compressed-tensors reads it."""

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return (
            Spec(tensor.name, E4M3.dtype, tensor.shape),
            Spec(f"{tensor.name}_scale", "BF16" if tensor.dtype == "BF16" else "F32", (tensor.shape[0], 1)),
        )

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.fp8 import row_peaks
        from hubconv_core.kernels.scalars import elements

        rows = elements(chunk.raw, chunk.tensor.read_dtype).reshape(-1, chunk.tensor.shape[1])
        # The loader casts scales to the model's dtype. Rounding up to bf16 first makes that exact.
        bits = (_scales(row_peaks(rows), E4M3).view(np.uint32) + np.uint32(0xFFFF)) & np.uint32(0xFFFF0000)
        codes, deviation = _encode_fp8(chunk, E4M3, bits.view(np.float32))
        stored = (bits >> 16).astype(np.uint16) if chunk.tensor.dtype == "BF16" else bits
        return (codes, stored.view(np.uint8)), deviation


def _scales(peaks: Floats, fp8: Fp8Type) -> Floats:
    # Non-finite peaks get scale 1 too; the kernel then finds the value, and the job fails.
    usable = np.isfinite(peaks) & (peaks != 0)
    scales = np.where(usable, peaks, np.float32(fp8.largest)) / np.float32(fp8.largest)
    return np.maximum(scales, _SMALLEST_SCALE, dtype=np.float32)


def _encode_fp8(chunk: Chunk, fp8: Fp8Type, scales: Floats) -> tuple[Bytes, Deviation]:
    from hubconv_core.kernels.fp8 import encode
    from hubconv_core.kernels.scalars import elements

    values = elements(chunk.raw, chunk.tensor.read_dtype).reshape(scales.size, -1)
    codes = np.empty(values.shape, np.uint8)
    deviation = Deviation(*encode(values, scales, codes, fp8.mantissa_bits, fp8.largest))
    if not math.isfinite(deviation.signal):
        raise not_finite(chunk.tensor.name)
    return codes.reshape(-1), deviation


def not_finite(name: str) -> HubconvError:
    return HubconvError(
        f"Tensor {name} holds NaN or infinity, so it cannot be quantized. The source is probably damaged; "
        "if the values are meant, leave the tensor as it is with --keep."
    )
