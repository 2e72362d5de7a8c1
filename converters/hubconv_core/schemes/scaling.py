"""What the encoders of scaled schemes share."""

import math

import numpy as np
from numpy.typing import ArrayLike

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.encoder import Chunk, Deviation, beside, not_finite
from hubconv_core.formats.imatrix import Importance
from hubconv_core.tensor import Spec

# A column counts at least this share of its group's most important one. Below that, float32 sums could no
# longer tell one scale from another by the other columns' errors.
_LEAST_IMPORTANCE = np.float32(1e-4)


def scales_for(peaks: ArrayLike, largest: float) -> Floats:
    # Non-finite peaks get scale 1 too; the kernel then finds the value, and the job fails.
    peaks = np.array(peaks, np.float32, ndmin=1)
    scales = np.where(np.isfinite(peaks) & (peaks != 0), peaks, np.float32(largest)) / np.float32(largest)
    return np.maximum(scales, np.finfo(np.float32).tiny, dtype=np.float32)


def row_scale_spec(weight: Spec) -> Spec:
    return beside(weight, "weight_scale", _row_scale_dtype(weight), (weight.shape[0], 1))


def _row_scale_dtype(weight: Spec) -> str:
    return "BF16" if weight.dtype == "BF16" else "F32"


def rounded_for_transformers(scales: Floats, weight: Spec) -> tuple[Floats, Bytes]:
    """Rounds scales up to bf16 values, and gives them both as floats and as stored bytes.

    transformers casts scales to the model's dtype, and that cast is exact for bf16 values.
    """
    bits = (scales.view(np.uint32) + np.uint32(0xFFFF)) & np.uint32(0xFFFF0000)
    rounded = bits.view(np.float32)
    return rounded, stored_exactly(rounded, _row_scale_dtype(weight))


def stored_exactly(scales: Floats, dtype: str) -> Bytes:
    """Gives the bytes of scales that BF16, F16 or F32 holds without rounding."""
    if dtype == "BF16":
        return (scales.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    if dtype == "F16":
        # An encoder reports an overflow itself, and names the tensor.
        with np.errstate(over="ignore"):
            return scales.astype(np.float16).view(np.uint8)
    return scales.view(np.uint8)


def shares_in_groups(importance: Floats, group_size: int) -> Floats:
    """Gives each column's importance as a share of the largest in its group.

    Only those shares decide a group's scale. In a group that saw no input, all columns count the same.
    """
    groups = importance.reshape(-1, group_size)
    largest = groups.max(axis=1, keepdims=True)
    shares = np.divide(groups, largest, out=np.ones_like(groups), where=largest > 0)
    return np.asarray(shares).ravel()


def importance_within_groups(importance: Importance, columns: int, group_size: int) -> Floats:
    """Gives those shares for a dense matrix, raised a little so that no column is ignored."""
    return shares_in_groups(importance.of_matrix(0, columns), group_size) + _LEAST_IMPORTANCE


def measured(chunk: Chunk, noise: float, signal: float, clamped: int = 0) -> Deviation:
    if not math.isfinite(signal):
        raise not_finite(chunk.tensor.name)
    return Deviation(noise, signal, clamped)
