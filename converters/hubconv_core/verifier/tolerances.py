"""How far a stored value may be from its source.

Two things are asked of a quantized tensor. Each code must be the nearest one for its scale, and the scales
must suit the source's own values. Without the second, zeros under a huge scale would pass.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hubconv_core.dtypes import Bytes, Floats, gguf_block, gguf_levels, to_float32
from hubconv_core.schemes.in_groups import InGroups
from hubconv_core.schemes.scaled import Scaled
from hubconv_core.schemes.w4a8 import GroupedCodes
from hubconv_core.tables.schemes import SCHEMES, BlockBounds, GridBounds, LevelBounds, Rounding
from hubconv_core.tensor import CHUNK_ELEMENTS, Reader, Tensor
from hubconv_core.tensor_views import covering_rows
from hubconv_core.verifier import groups


@dataclass(frozen=True)
class Distance:
    """How far some of a tensor's values are from the source's. The sums of squares add up over chunks."""

    is_rounding: bool = True
    noise: float = 0.0
    signal: float = 0.0
    # The most `noise` that the format explains, over a whole tensor.
    allowed: float = 0.0

    def __add__(self, other: "Distance") -> "Distance":
        return Distance(
            self.is_rounding and other.is_rounding,
            self.noise + other.noise,
            self.signal + other.signal,
            self.allowed + other.allowed,
        )

    @property
    def relative(self) -> float:
        return math.sqrt(self.noise / self.signal) if self.signal > _NEGLIGIBLE else 0.0


# The schemes that a tensor's type alone tells, with no scales beside it.
SELF_CONTAINED = {scheme.dtype: scheme for scheme in SCHEMES.values() if not scheme.needs_scales}
# A scale may be this many times what its block's peak needs: MXFP8 rounds up to a power of two, and
# NVFP4's search goes almost as far.
_MOST_HEADROOM = 2.1
# The kernels' float32 sums cannot measure a signal below this.
_NEGLIGIBLE = 1e-25
# W4A8's search keeps a scale only if its squared errors add up to less than those of the usual one. Each of
# those is within an eighth of the group's peak, and there are sixteen.
_MOST_GROUP_ERROR = 0.5
# An importance matrix gives up some columns for those that matter, but never most of a tensor.
_MOST_WEIGHTED_ERROR = 0.75
# On a grid, it may leave a whole tensor this many times as far off as a block could be without it.
_WEIGHTED_GRID_ERROR = 1.5
# The most elements of the rows that share scales, in any file that hubconv writes.
_MOST_TOGETHER = 16 * CHUNK_ELEMENTS


def chunks_of(tensor: Tensor) -> Iterator[range]:
    """Cuts a tensor so that rows which share a scale are compared together."""
    height = tensor.computed.scales.block[0] if isinstance(tensor.computed, Scaled) else 1
    if height > 1 and height * tensor.shape[-1] <= _MOST_TOGETHER:
        return tensor.chunks(height)
    return tensor.chunks()


def distance(
    tensor: Tensor, expected: Floats, elements: range, output: Reader, *, has_importance: bool
) -> Distance:
    """Compares a run of the tensor with the source's values."""
    with np.errstate(all="ignore"):
        if isinstance(tensor.computed, InGroups):
            return _in_groups(tensor.computed, expected, elements, output)
        if isinstance(tensor.computed, Scaled):
            return _with_scales(tensor.computed, expected, elements, output, has_importance=has_importance)
        scheme = SELF_CONTAINED[tensor.dtype]
        is_weighted = has_importance and scheme.uses_importance
        if isinstance(scheme.tolerance, GridBounds):
            found = tensor.values(output, elements)
            return _on_grid(found, expected, scheme.block, scheme.tolerance, is_weighted=is_weighted)
        if isinstance(scheme.tolerance, BlockBounds):
            raw = tensor.read(output, elements)
            return _in_blocks(raw, expected, scheme.dtype, scheme.tolerance, is_weighted=is_weighted)
        found = tensor.values(output, elements)
        close = _is_close(found, expected, scheme.tolerance)
        if not close.all():
            close |= (found == expected) | (np.isnan(found) & np.isnan(expected))
        return Distance(is_rounding=bool(close.all()))


def _is_close(found: Floats, expected: Floats, rounding: Rounding) -> NDArray[np.bool_]:
    expected = np.clip(expected, -rounding.largest, rounding.largest)
    allowed = np.maximum(np.abs(expected) * (rounding.relative * 1.0001), rounding.smallest)
    return np.asarray(np.abs(found - expected) <= allowed)


def _with_scales(
    scaled: Scaled, expected: Floats, elements: range, output: Reader, *, has_importance: bool
) -> Distance:
    """Measures where the encoder worked: after any smoothing, low-rank part and rotation."""
    scheme = scaled.codes.scheme
    rounding = (scheme.weighted_tolerance if has_importance else None) or scheme.tolerance
    if len(scaled.codes.shape) != 2 or not isinstance(rounding, Rounding):
        return Distance(is_rounding=False)
    wanted = scaled.before_rounding(output, elements, expected)
    scales = scaled.scales_of(output, elements)
    codes = scaled.codes.values(output, elements)
    exact = wanted / scales
    sizes = np.abs(exact)
    # Scaled values are not clamped, so a scale that is too small shows.
    in_range = bool((sizes <= rounding.largest * rounding.most_clamped).all())
    if isinstance(scaled.codes, GroupedCodes):
        is_nearest = _has_nearest_levels(scaled.codes.levels(output, elements), codes, exact, rounding)
    else:
        is_nearest = bool(_is_close(codes, exact, rounding).all())
    is_rounding = in_range and is_nearest and _scales_are_used(scaled, rounding, sizes, scales, output)
    signal = _sum_of_squares(wanted)
    allowed = (rounding.most_error or 1) ** 2 * signal + _NEGLIGIBLE
    return Distance(is_rounding, _sum_of_squares(codes * scales - wanted), signal, allowed)


def _in_groups(weight: InGroups, expected: Floats, elements: range, output: Reader) -> Distance:
    rounding = weight.codes.scheme.tolerance
    assert isinstance(rounding, Rounding)
    rows, _ = covering_rows(elements, weight.codes.shape[-1])
    stored = weight.groups(output, rows)
    wanted = expected.reshape(stored.codes.shape)
    noise = _sum_of_squares(stored.values_of(stored.codes) - wanted)
    # Each value is bounded by its group's span. That says nothing of the sum: with two bits, a group of zeros
    # and two outliers can have more error than signal.
    return Distance(groups.is_rounding(stored, wanted, rounding), noise, _sum_of_squares(wanted), math.inf)


def _has_nearest_levels(levels: Floats, found: Floats, exact: Floats, rounding: Rounding) -> bool:
    """Tells whether each value has the nearest of its group's levels, and whether those suit the group."""
    groups = exact.reshape(len(levels), -1).T.copy()
    errors = np.abs(found.reshape(len(levels), -1).T - groups)
    least = np.full_like(groups, np.inf)
    for level in levels.T.copy():
        np.minimum(least, np.abs(groups - level), out=least)
    # Rounding the levels to int8 adds up to half a step to each of the sixteen errors.
    most = np.abs(groups).max(axis=0) * _MOST_GROUP_ERROR + 2
    return bool((errors <= np.minimum(least + rounding.smallest, most)).all())


def _scales_are_used(
    scaled: Scaled, rounding: Rounding, sizes: Floats, scales: Floats, output: Reader
) -> bool:
    """Tells whether the peak of each row or block comes near the largest code.

    `sizes` are over their scales.
    """
    columns = scaled.codes.shape[1]
    is_one_scale = scaled.scales.grid.count == 1
    if is_one_scale and rounding.most_error:
        return True  # The peak may be in another chunk. The whole tensor's error bounds this scale.
    starts = np.arange(0, columns, columns if is_one_scale else scaled.scales.block[1])
    peaks = np.maximum.reduceat(sizes.reshape(-1, columns), starts, axis=1)
    block_scales = np.broadcast_to(scales, sizes.shape).reshape(-1, columns)[:, starts]
    if (height := scaled.scales.block[0]) > 1:
        peaks = np.maximum.reduceat(peaks, np.arange(0, len(peaks), height))
        block_scales = block_scales[::height]
    least = rounding.least_scale * scaled.scales.overall_factor(output)
    is_used = peaks * _MOST_HEADROOM >= rounding.largest
    return bool((is_used | (peaks == 0) | (np.abs(block_scales) <= least)).all())


def _in_blocks(
    raw: Bytes, expected: Floats, dtype: str, bounds: BlockBounds, *, is_weighted: bool
) -> Distance:
    length, _ = gguf_block(dtype)
    found = to_float32(raw, dtype).reshape(-1, length)
    expected = expected.reshape(-1, length)
    errors = np.abs(found - expected)
    lost = _lost_with_scale(length)
    peaks = np.abs(expected).max(axis=1)
    signal = _sum_of_squares(expected)
    if is_weighted:
        scales_fit = found.any(axis=1) | (peaks <= lost)
        allowed = _MOST_WEIGHTED_ERROR**2 * signal + expected.size * lost**2
    else:
        most_errors = peaks * bounds.most_error + lost
        scales_fit = errors.max(axis=1) <= most_errors
        allowed = length * _sum_of_squares(most_errors)
    are_nearest = _levels_are_nearest if isinstance(bounds, LevelBounds) else _codes_are_nearest
    is_rounding = bool(scales_fit.all()) and are_nearest(raw, found.ravel(), expected.ravel(), dtype, bounds)
    return Distance(is_rounding, _sum_of_squares(errors), signal, allowed)


def _on_grid(
    found: Floats, expected: Floats, length: int, bounds: GridBounds, *, is_weighted: bool
) -> Distance:
    """Checks the signs and each block's error. Which point is best depends on weights that are not stored."""
    wrong_signs = (found * expected < 0).reshape(-1, 8).sum(axis=1)
    noises = np.square(found - expected, dtype=np.float64).reshape(-1, length).sum(axis=1)
    signals = np.square(expected, dtype=np.float64).reshape(-1, length).sum(axis=1)
    lost = length * _lost_with_scale(length) ** 2
    allowed = signals * bounds.most_error**2 + lost
    is_sound = found.reshape(-1, length).any(axis=1) | (signals <= lost)
    if is_weighted:
        allowed *= _WEIGHTED_GRID_ERROR**2
    else:
        is_sound &= noises <= allowed
    is_rounding = bool(is_sound.all() and (wrong_signs <= bounds.wrong_signs).all())
    return Distance(is_rounding, float(noises.sum()), float(signals.sum()), float(allowed.sum()))


def _lost_with_scale(length: int) -> float:
    """Gives the largest value that is lost when a block's scale is below fp16's smallest step."""
    return 2.0**-24 * (4096 if length == 256 else 128)


def _with_codes(raw: Bytes, dtype: str, bounds: BlockBounds, byte: int) -> Floats:
    """Decodes the blocks with each byte of their codes replaced."""
    blocks = raw.reshape(-1, gguf_block(dtype)[1]).copy()
    blocks[:, bounds.codes.start : bounds.codes.stop] = byte
    return to_float32(blocks.ravel(), dtype)


def _levels_are_nearest(raw: Bytes, found: Floats, expected: Floats, dtype: str, bounds: BlockBounds) -> bool:
    """Tells whether each value has the nearest level for its scale, which the code for 1 shows."""
    listed = gguf_levels(dtype)
    scales = _with_codes(raw, dtype, bounds, 0x11 * listed.index(1))
    levels = np.unique(np.array(listed, np.float32))
    nearest = levels[np.searchsorted((levels[:-1] + levels[1:]) / 2, expected / scales)] * scales
    return bool((np.abs(found - expected) <= np.abs(nearest - expected) + np.abs(scales) * 1e-3).all())


def _codes_are_nearest(raw: Bytes, found: Floats, expected: Floats, dtype: str, bounds: BlockBounds) -> bool:
    """Tells whether each value has the nearest code for its block's scale.

    Decoding the blocks with their lowest codes, then their highest, shows what each scale can express.
    """
    ends = [_with_codes(raw, dtype, bounds, byte) for byte in bounds.ends]
    low = np.minimum(*ends)
    high = np.maximum(*ends)
    half_step = (high - low) / (2 * (2**bounds.bits - 1))
    # The types with blocks of 32 choose their codes before their scales are rounded to fp16.
    slack = (np.abs(low) + np.abs(high)) * 2.0**-10 + 2.0 ** (bounds.bits - 24)
    return bool((np.abs(found - np.clip(expected, low, high)) <= half_step + slack).all())


def _sum_of_squares(values: Floats) -> float:
    return float(np.square(values, dtype=np.float64).sum())
