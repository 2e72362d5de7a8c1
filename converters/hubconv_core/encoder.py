"""An encoder says what a tensor is stored as, and turns each chunk of it into those bytes."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hubconv_core.dtypes import Bytes, Floats, size_of
from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase
from hubconv_core.tensor import Procedure, Reader, Spec, Tensor

_WIDEN_OR_KEEP = Phrase("Use --to=bf16 or fp32, or leave that tensor as it is with --keep.")


@dataclass(frozen=True, slots=True)
class Chunk:
    tensor: Tensor
    elements: range
    raw: Bytes
    # For encoders that ask: the largest magnitude in the tensor, and in those that share its scale.
    peak: float

    @property
    def is_first(self) -> bool:
        return self.elements.start == 0

    def once(self, values: NDArray[Any]) -> Bytes:
        """Gives a small tensor's bytes with the first chunk, and no bytes with the others."""
        return values.view(np.uint8) if self.is_first else np.empty(0, np.uint8)

    def rows(self) -> NDArray[Any]:
        """Gives the chunk as a matrix, in the form that kernels load."""
        from hubconv_core.kernels.scalars import elements

        return elements(self.raw, self.tensor.read_dtype).reshape(-1, self.tensor.shape[1])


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


class Encoder(Procedure):
    @property
    def needs_peak(self) -> bool:
        return False

    @property
    def rows_together(self) -> int:
        """Gives the number of rows that share scales. Each chunk but the last has a multiple of it."""
        return 1

    def misfit(self, tensor: Spec) -> str | None:
        """Says why a Linear weight of this shape must stay as it is, if it must."""
        return None

    @abstractmethod
    def specs(self, tensor: Spec) -> tuple[Spec, ...]: ...

    @abstractmethod
    def encode(self, chunk: Chunk) -> Encoded: ...

    def rounded(self, chunk: Chunk) -> Floats:
        """Gives the values that a loader would read back. Only the encoders that `--fit` tries have it."""
        raise NotImplementedError


class Copy(Encoder):
    """Stores a tensor in its own dtype, which for a computed one is its only rounding."""

    def settings(self) -> Sequence[object]:
        return ("copy",)

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return (tensor,)

    def encode(self, chunk: Chunk) -> Encoded:
        if chunk.tensor.read_dtype != chunk.tensor.dtype:
            return Cast(chunk.tensor.dtype, Phrase("Use --to=bf16 or fp32.")).encode(chunk)
        return (chunk.raw,), None


COPY = Copy()


@dataclass(frozen=True)
class Cast(Encoder):
    dtype: str
    remedy: Phrase = _WIDEN_OR_KEEP

    def settings(self) -> Sequence[object]:
        return "cast", self.dtype

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return (Spec(tensor.name, self.dtype, tensor.shape),)

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.cast import cast
        from hubconv_core.kernels.scalars import elements

        values = elements(chunk.raw, chunk.tensor.read_dtype)
        result = np.empty(size_of(self.dtype, values.size), np.uint8)
        noise, signal, overflowed = cast(values, elements(result, self.dtype))
        if chunk.tensor.read_dtype == "F64":
            overflowed += int(np.sum(np.isfinite(chunk.raw.view("<f8")) & np.isinf(values.view("<f4"))))
        if overflowed:
            raise HubconvError(
                f"Tensor {chunk.tensor.name} has values too large for {self.dtype}, and they would overflow "
                "to infinity.",
                self.remedy,
            )
        return (result,), Deviation(noise, signal)


@dataclass(frozen=True)
class WithExtras(Encoder):
    """Adds small tensors that are known already, each named within the layer."""

    encoder: Encoder
    extras: tuple[Tensor, ...]

    @property
    def needs_peak(self) -> bool:
        return self.encoder.needs_peak

    @property
    def rows_together(self) -> int:
        return self.encoder.rows_together

    def misfit(self, tensor: Spec) -> str | None:
        return self.encoder.misfit(tensor)

    def settings(self) -> Sequence[object]:
        return "with extras", self.encoder, self.extras

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        return *self.encoder.specs(tensor), *(beside(tensor, e.name, e.dtype, e.shape) for e in self.extras)

    def encode(self, chunk: Chunk) -> Encoded:
        pieces, deviation = self.encoder.encode(chunk)
        extras = (extra.read(Reader(), range(extra.count if chunk.is_first else 0)) for extra in self.extras)
        return (*pieces, *extras), deviation


def beside(weight: Spec, name: str, dtype: str, shape: tuple[int, ...]) -> Spec:
    """Describes another tensor of the weight's layer, such as its `weight_scale`."""
    return Spec(weight.name.removesuffix("weight") + name, dtype, shape)


def not_finite(name: str) -> HubconvError:
    return HubconvError(
        f"Tensor {name} holds NaN or infinity, so it cannot be quantized.",
        Phrase(
            "The source is probably damaged; if the values are meant, leave the tensor as it is with --keep."
        ),
    )
