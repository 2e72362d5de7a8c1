"""Casts between bf16, fp16 and fp32, rounding to nearest even as torch does."""

from typing import Any

import numpy as np
from numba import int16, uint16, uint32
from numba.extending import overload

from hubconv_core.kernels.scalars import (
    INFINITY,
    MAGNITUDE,
    TILE,
    Elements,
    add,
    add_square,
    as_bits,
    as_float,
    f32,
    kernel,
    load,
    to_fp16,
    u32,
)

# A tile of squares of this cannot overflow float32.
_LARGEST_MEASURED = f32(1e17)


def _to_bf16(bits: Any, _like: Any) -> Any:
    rounded = u32(add(add(bits, u32(0x7FFF)), u32(u32(bits >> u32(16)) & u32(1))) >> u32(16))
    return np.uint16(u32(0x7FC0) if u32(bits & MAGNITUDE) > INFINITY else rounded)


def _to_fp16(bits: Any, _like: Any) -> Any:
    return to_fp16(bits)


def _to_fp32(bits: Any, _like: Any) -> Any:
    return bits


def _store(bits: Any, _like: Any) -> Any:
    """Rounds float32 bits to the type of `_like`, as the inverse of `load`. It exists only inside kernels."""
    raise NotImplementedError


def _choose_store(bits: Any, _like: Any) -> Any:
    return {uint32: _to_fp32, uint16: _to_bf16, int16: _to_fp16}[_like]


overload(_store, jit_options={"forceinline": True})(_choose_store)


@kernel
def cast(values: Elements, results: Elements) -> tuple[float, float, int]:
    """Returns the sums of squared errors and squared values, and how many finite values overflowed."""
    noise = 0.0
    signal = 0.0
    overflowed = 0
    like = results.dtype.type(0)
    for start in range(0, values.size, TILE):
        tile = values[start : start + TILE]
        tile_results = results[start : start + TILE]
        tile_noise = f32(0)
        tile_signal = f32(0)
        tile_overflowed = u32(0)
        for index in range(tile.size):
            bits = load(tile[index])
            result = _store(bits, like)
            tile_results[index] = result
            before = u32(bits & MAGNITUDE)
            after = u32(load(result) & MAGNITUDE)
            tile_overflowed = add(tile_overflowed, u32((before < INFINITY) & (after == INFINITY)))
            # Infinities in masks are carried over, and are no part of the error.
            measurable = before < as_bits(_LARGEST_MEASURED)
            tile_noise = add_square(tile_noise, as_float(before) - as_float(after) if measurable else f32(0))
            tile_signal = add_square(tile_signal, as_float(before) if measurable else f32(0))
        noise += tile_noise
        signal += tile_signal
        overflowed += int(tile_overflowed)
    return noise, signal, overflowed
