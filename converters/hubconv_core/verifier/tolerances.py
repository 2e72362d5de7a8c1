"""How far a stored value may be from its source.

Two things are asked of a quantized tensor. Each code must be the nearest one for its scale, and the scales
must suit the source's own values. Without the second, zeros under a huge scale would pass.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hubconv_core.dtypes import Bytes, Floats, gguf_block, to_float32
from hubconv_core.tensor import Reader, Tensor
from hubconv_core.transforms.scaled import Scaled


@dataclass(frozen=True)
class Distance:
    """Between some of a tensor's values and the source's. The sums are of squares, and add up over chunks."""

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


@dataclass(frozen=True)
class _Number:
    # Half a step, as a share of the value, and half the smallest step.
    relative: float
    smallest: float
    # Larger values are clamped to this.
    largest: float = math.inf
    # With scales: the relative error that a whole tensor may have.
    most_error: float = 1.0


@dataclass(frozen=True)
class _Block:
    bits: int
    # The bytes of a block that hold its codes. The others hold scales.
    codes: slice
    # The most that a value may be off, as a share of the block's largest magnitude.
    tolerance: float
    # With all their bits clear, codes are at one end of their range, and with all set at the other.
    ends: tuple[int, int] = (0x00, 0xFF)


_NUMBERS = {
    "F8_E4M3": _Number(2.0**-4, 2.0**-10, 448.0, most_error=0.1),
    "F8_E5M2": _Number(2.0**-3, 2.0**-17, 57344.0, most_error=0.15),
    "I8": _Number(0.0, 0.501, 127.0),
    "F4": _Number(0.25, 0.251, 6.0, most_error=0.3),
    "F16": _Number(2.0**-11, 2.0**-25),
    "BF16": _Number(2.0**-8, 2.0**-134),
    "F32": _Number(2.0**-24, 0.0),
}
_BLOCKS = {
    "Q8_0": _Block(8, slice(2, 34), 0.005, ends=(0x80, 0x7F)),
    "Q5_1": _Block(5, slice(4, 24), 0.035),
    "Q5_0": _Block(5, slice(2, 22), 0.065),
    "Q4_1": _Block(4, slice(4, 20), 0.07),
    "Q4_0": _Block(4, slice(2, 18), 0.13),
    "Q6_K": _Block(6, slice(0, 192), 0.06),
    "Q5_K": _Block(5, slice(16, 176), 0.1),
    "Q4_K": _Block(4, slice(16, 144), 0.18),
    "Q3_K": _Block(3, slice(0, 96), 0.45),
    "Q2_K": _Block(2, slice(16, 80), 0.7),
}
LOSSY_TYPES = (_NUMBERS.keys() - {"I8", "F4"}) | _BLOCKS.keys()
# A searched NVFP4 scale may clamp its block's peak, and so may one that rounds to a subnormal.
_MOST_CLAMPED = 2
# A scale may be this many times what its block's peak needs: MXFP8 rounds up to a power of two, and
# NVFP4's search goes almost as far.
_MOST_HEADROOM = 2.1
# Below these, a scale is as small as its type allows, or near enough that its steps are coarse.
_LEAST_SCALE = 2.0**-125
_LEAST_NVFP4_SCALE = 2.0**-5
# The kernels' float32 sums cannot measure a signal below this.
_NEGLIGIBLE = 1e-25
# An importance matrix gives up some columns for those that matter, but never most of a tensor.
_MOST_WEIGHTED_ERROR = 0.75


def distance(
    tensor: Tensor, expected: Floats, elements: range, output: Reader, *, is_weighted: bool
) -> Distance:
    """`is_weighted` says that an importance matrix guided the scales."""
    with np.errstate(all="ignore"):
        if tensor.dtype in _BLOCKS:
            return _in_blocks(tensor.read(output, elements), expected, tensor.dtype, is_weighted=is_weighted)
        if isinstance(tensor.computed, Scaled):
            return _with_scales(tensor.computed, expected, elements, output)
        found = tensor.values(output, elements)
        close = _is_close(found, expected, _NUMBERS[tensor.dtype])
        if not close.all():
            close |= (found == expected) | (np.isnan(found) & np.isnan(expected))
        return Distance(bool(close.all()))


def _is_close(found: Floats, expected: Floats, number: _Number) -> NDArray[np.bool_]:
    expected = np.clip(expected, -number.largest, number.largest)
    allowed = np.maximum(np.abs(expected) * (number.relative * 1.0001), number.smallest)
    return np.asarray(np.abs(found - expected) <= allowed)


def _with_scales(scaled: Scaled, expected: Floats, elements: range, output: Reader) -> Distance:
    """Measured where the encoder worked: after any smoothing, low-rank part and rotation."""
    if len(scaled.codes.shape) != 2:
        return Distance(is_rounding=False)
    dtype = scaled.codes.dtype
    number = _NUMBERS[dtype]
    wanted = scaled.before_rounding(output, elements, expected)
    scales = scaled.scales_of(output, elements)
    codes = scaled.codes.values(output, elements)
    exact = wanted / scales
    sizes = np.abs(exact)
    # Scaled values are not clamped, so a scale that is too small shows.
    in_range = bool((sizes <= number.largest * (_MOST_CLAMPED if dtype == "F4" else 1.001)).all())
    is_rounding = (
        in_range
        and bool(_is_close(codes, exact, number).all())
        and _scales_are_used(scaled, sizes, scales, output)
    )
    signal = _sum_of_squares(wanted)
    allowed = number.most_error**2 * signal + _NEGLIGIBLE
    return Distance(is_rounding, _sum_of_squares(codes * scales - wanted), signal, allowed)


def _scales_are_used(scaled: Scaled, sizes: Floats, scales: Floats, output: Reader) -> bool:
    """Whether the peak of each row or block comes near the largest code. `sizes` are over their scales."""
    dtype = scaled.codes.dtype
    columns = scaled.codes.shape[1]
    is_one_scale = scaled.scales.grid.count == 1
    if is_one_scale and dtype != "I8":
        return True  # The peak may be in another chunk. The whole tensor's error bounds this scale.
    starts = np.arange(0, columns, columns if is_one_scale else scaled.scales.block[1])
    peaks = np.maximum.reduceat(sizes.reshape(-1, columns), starts, axis=1)
    block_scales = np.broadcast_to(scales, sizes.shape).reshape(-1, columns)[:, starts]
    least = _LEAST_NVFP4_SCALE * scaled.scales.overall_factor(output) if dtype == "F4" else _LEAST_SCALE
    is_used = peaks * _MOST_HEADROOM >= _NUMBERS[dtype].largest
    return bool((is_used | (peaks == 0) | (np.abs(block_scales) <= least)).all())


def _in_blocks(raw: Bytes, expected: Floats, dtype: str, *, is_weighted: bool) -> Distance:
    block, (length, _) = _BLOCKS[dtype], gguf_block(dtype)
    found = to_float32(raw, dtype).reshape(-1, length)
    expected = expected.reshape(-1, length)
    errors = np.abs(found - expected)
    # A scale below fp16's smallest step is lost, with all that it multiplies.
    lost = 2.0**-24 * (4096 if length == 256 else 128)
    peaks = np.abs(expected).max(axis=1)
    bounds = peaks * block.tolerance + lost
    signal = _sum_of_squares(expected)
    allowed = length * _sum_of_squares(bounds)
    # Q8_0 has no scale to search, so an importance matrix does not touch it.
    if is_weighted and dtype != "Q8_0":
        scales_fit = found.any(axis=1) | (peaks <= lost)
        allowed = _MOST_WEIGHTED_ERROR**2 * signal + expected.size * lost**2
    else:
        scales_fit = errors.max(axis=1) <= bounds
    is_rounding = bool(scales_fit.all()) and _codes_are_nearest(raw, found.ravel(), expected.ravel(), dtype)
    return Distance(is_rounding, _sum_of_squares(errors), signal, allowed)


def _codes_are_nearest(raw: Bytes, found: Floats, expected: Floats, dtype: str) -> bool:
    """Decoding the blocks with their lowest codes, then their highest, shows what each scale can express."""
    block = _BLOCKS[dtype]
    ends = []
    for byte in block.ends:
        blocks = raw.reshape(-1, gguf_block(dtype)[1]).copy()
        blocks[:, block.codes] = byte
        ends.append(to_float32(blocks.ravel(), dtype))
    low, high = np.minimum(*ends), np.maximum(*ends)
    half_step = (high - low) / (2 * (2**block.bits - 1))
    # The types with blocks of 32 choose their codes before their scales are rounded to fp16.
    slack = (np.abs(low) + np.abs(high)) * 2.0**-10 + 2.0 ** (block.bits - 24)
    return bool((np.abs(found - np.clip(expected, low, high)) <= half_step + slack).all())


def _sum_of_squares(values: Floats) -> float:
    return float(np.square(values, dtype=np.float64).sum())
