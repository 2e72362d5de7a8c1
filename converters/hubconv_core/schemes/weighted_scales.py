"""Chooses 8-bit scales by an importance matrix.

A few columns take most of a layer's input. Under a slightly larger scale, their weights may happen to lie
nearer to codes. No scale is below the plain one, so nothing is ever clamped.
"""

from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import Floats
from hubconv_core.encoder import Chunk
from hubconv_core.formats.imatrix import Importance
from hubconv_core.schemes.scaling import rounded_for_transformers

# As many as the kernel has lanes.
_TRIALS = 16
# What the bits of a float32 gain from one bf16 value to the next. An octave has 128 such steps.
_BF16_STEP = 1 << 16
# Columns that were silent on the measured text still break a tie.
_LEAST_IMPORTANCE = 1e-9


@dataclass(frozen=True, kw_only=True)
class ScaleSearch:
    is_fp8: bool
    # How many bf16 steps lie between one trial and the next.
    stride: int

    def best(self, plain: Floats, chunk: Chunk, importance: Importance, *, height: int = 1) -> Floats:
        """Gives the scales with the least weighted error, as bf16 values.

        `plain` has a scale for each row, or a row of scales for each `height` rows.
        """
        from hubconv_core.kernels.weighted_scales import weighted_errors

        rows = chunk.rows()
        sums = importance.of_matrix(0, rows.shape[1])
        weights = np.maximum(sums / sums.max(), _LEAST_IMPORTANCE, dtype=np.float32)
        first, _ = rounded_for_transformers(plain, chunk.tensor)
        steps = np.arange(_TRIALS, dtype=np.uint32) * np.uint32(self.stride * _BF16_STEP)
        trials = (first.view(np.uint32).reshape(len(plain), -1, 1) + steps).view(np.float32)
        growth = trials / trials[..., :1]
        errors = weighted_errors(rows, weights, trials, height, self.is_fp8) * growth**2
        winners = errors.argmin(axis=-1, keepdims=True)
        return np.take_along_axis(trials, winners, axis=-1).reshape(plain.shape)


# A float's precision does not depend on its scale, so the trials spread over a whole octave.
FP8_SEARCH = ScaleSearch(is_fp8=True, stride=8)
# An integer's error grows with its scale, so the trials stay within an eighth of the plain one.
INT8_SEARCH = ScaleSearch(is_fp8=False, stride=1)
