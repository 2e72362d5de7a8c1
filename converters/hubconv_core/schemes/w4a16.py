"""W4A16: 4-bit integers with a scale for each group of a row, as compressed-tensors packs them.

Scales are never negative, though that would fit better. vLLM's Marlin kernel reads them as unsigned numbers
when it runs with int8 activations. It also measures them against the layer's largest, so a group of zeros
gets the least scale that there is, and not 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hubconv_core.dtypes import Floats
from hubconv_core.encoder import Chunk, Encoded, Encoder, beside
from hubconv_core.errors import HubconvError
from hubconv_core.formats.imatrix import Importance, importance_settings
from hubconv_core.phrases import Phrase
from hubconv_core.schemes.scaling import importance_within_groups, measured, stored_exactly
from hubconv_core.tables.schemes import W4A16
from hubconv_core.tensor import Spec

_CODES_IN_A_WORD = 8
# A stretch of 1 puts a group's extreme value on the last code, and a larger one clamps it. With 7/8 and 1
# among them, weights that were trained in 4 bits come back as they are.
_STRETCHES = np.array([0.875, 0.95, 1, 1.06, 1.13, 1.2], np.float32)
# Measured importance is far more uneven than the guess, which repays a wider and finer search.
_STRETCHES_FOR_IMPORTANCE = (np.arange(26, 44) / 32).astype(np.float32)
_NO_STRETCHES = np.empty(0, np.float32)
# Where nothing was measured, a value three steps from zero counts double. That lowers KL, though not the
# weights' own error.
_FAVOUR_FOR_LARGE_VALUES = 1 / 3


@dataclass(frozen=True)
class _ScaleType:
    """A dtype that scales are stored in."""

    name: str
    # The step from 1 to the next number.
    precision: float
    # The least scale, whose inverse is still a float32.
    least: float
    largest: float


_BF16 = _ScaleType("BF16", precision=2.0**-7, least=2.0**-125, largest=(2 - 2.0**-7) * 2.0**127)
_F16 = _ScaleType("F16", precision=2.0**-10, least=2.0**-24, largest=65504.0)
_F32 = _ScaleType("F32", precision=2.0**-23, least=2.0**-125, largest=(2 - 2.0**-23) * 2.0**127)


def _scale_type_of(weight: Spec) -> _ScaleType:
    """Gives the model's own dtype, since loaders cast the scales to that."""
    return {"BF16": _BF16, "F16": _F16}.get(weight.dtype, _F32)


def describe_w4a16(*, group_size: int, searches: bool) -> str:
    choice = "found by a search" if searches else "set by its largest value"
    return f"4-bit integers, with a scale for each group of {group_size}, {choice}"


@dataclass(frozen=True, kw_only=True)
class W4A16Encoder(Encoder):
    group_size: int
    searches: bool
    # Only the search uses it.
    importance: Importance | None = None

    def misfit(self, tensor: Spec) -> str | None:
        return f"width not a multiple of {self.group_size}" if tensor.shape[1] % self.group_size else None

    def settings(self) -> Sequence[object]:
        return "w4a16", self.group_size, self.searches, *importance_settings(self.importance)

    def specs(self, tensor: Spec) -> tuple[Spec, ...]:
        rows, columns = tensor.shape
        return (
            beside(tensor, "weight_packed", W4A16.dtype, (rows, columns // _CODES_IN_A_WORD)),
            beside(tensor, "weight_scale", _scale_type_of(tensor).name, (rows, columns // self.group_size)),
            beside(tensor, "weight_shape", "I64", (2,)),
        )

    def encode(self, chunk: Chunk) -> Encoded:
        from hubconv_core.kernels.tiles import wrapped_around
        from hubconv_core.kernels.w4a16 import encode

        rows = chunk.rows()
        scale_type = _scale_type_of(chunk.tensor)
        importance, stretches = self._search_for(rows)
        codes = np.empty(rows.size // 2, np.uint8)
        scales = np.empty(rows.size // self.group_size, np.float32)
        noise, signal, peak = encode(
            rows.reshape(-1),
            wrapped_around(importance, self.group_size).reshape(-1, self.group_size).T.copy(),
            0.0 if self.importance else _FAVOUR_FOR_LARGE_VALUES,
            stretches,
            # Under a larger scale, the code -8 would decode to infinity.
            (scale_type.precision, scale_type.least, scale_type.largest / 8),
            codes,
            scales,
        )
        deviation = measured(chunk, noise, signal)
        if peak > scale_type.largest:
            raise HubconvError(
                f"Tensor {chunk.tensor.name} has values too large for {scale_type.name}, in which it would "
                "be loaded.",
                Phrase("Convert it with --to=bf16 first, and quantize that."),
            )
        shape = chunk.once(np.array(chunk.tensor.shape, np.int64))
        return (codes, stored_exactly(scales, scale_type.name), shape), deviation

    def _search_for(self, rows: NDArray[Any]) -> tuple[Floats, Floats]:
        """Gives each column's importance, and the stretches to try."""
        from hubconv_core.kernels.guessed_importance import importance_by_size

        columns = rows.shape[1]
        if not self.searches:
            return np.ones(columns, np.float32), _NO_STRETCHES
        if self.importance:
            measured_importance = importance_within_groups(self.importance, columns, self.group_size)
            return measured_importance, _STRETCHES_FOR_IMPORTANCE
        return importance_by_size(rows, self.group_size), _STRETCHES
