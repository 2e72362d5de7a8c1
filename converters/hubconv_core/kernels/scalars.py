"""Branch-free scalar pieces. They inline into the kernels' loops, which LLVM then vectorizes.

Numba widens integer arithmetic to 64 bits, which would halve the lanes; `u32(...)` around an
expression lets LLVM narrow it again, and `add` and `shift_right` stay in 32 bits where that is not enough.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, overload
from numpy.typing import NDArray

from hubconv_core.dtypes import Bytes, to_float32
from hubconv_core.kernels.caching import cache_for

Function = TypeVar("Function", bound=Callable[..., Any])
Elements = NDArray[Any]

u32: Any = np.uint32
f32: Any = np.float32
f64: Any = np.float64

MAGNITUDE = u32(0x7FFFFFFF)
INFINITY = u32(0x7F800000)
# Sums run in float32 over one tile, then in float64.
TILE = 4096


def kernel(function: Function) -> Function:
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    dispatcher._cache = cache_for(function)
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """Compiles a helper that only kernels call, without the wrappers that are slow to compile."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(nogil=True, forceinline=True, error_model="numpy", **options)(function))


def elements(raw: Bytes, dtype: str) -> Elements:
    """Views raw bytes as a kernel's input.

    Numba has no 16-bit floats, so the array's type tells `load` what it holds: uint16 is bf16, and int16 is
    fp16.
    """
    if dtype in ("BF16", "F16"):
        return raw.view(np.uint16 if dtype == "BF16" else np.int16)
    return to_float32(raw, dtype).view(np.uint32)


def _as_float(_context: Any, _bits: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return numba.float32(numba.uint32), generate


def _as_bits(_context: Any, _value: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.IntType(32))

    return numba.uint32(numba.float32), generate


def _add(_context: Any, _left: Any, _right: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.add(*arguments)

    return numba.uint32(numba.uint32, numba.uint32), generate


def _shift_right(_context: Any, _value: Any, _count: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.lshr(*arguments)

    return numba.uint32(numba.uint32, numba.uint32), generate


def _add_square(_context: Any, _total: Any, _value: Any) -> Any:
    # Only this sum may be reordered; `fastmath` on a whole kernel would undo its rounding tricks.
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        total, value = arguments
        flags = ("reassoc", "contract", "nsz")
        return builder.fadd(total, builder.fmul(value, value, flags=("contract",)), flags=flags)

    return numba.float32(numba.float32, numba.float32), generate


as_float = intrinsic(_as_float)
as_bits = intrinsic(_as_bits)
add = intrinsic(_add)
shift_right = intrinsic(_shift_right)
add_square = intrinsic(_add_square)


def _from_bf16(element: Any) -> Any:
    return u32(u32(element) << u32(16))


def _from_fp16(element: Any) -> Any:
    half = u32(np.uint16(element))
    shifted = u32((half & u32(0x7FFF)) << u32(13))
    normal = add(shifted, u32(112 << 23))
    subnormal = as_bits(as_float(add(shifted, u32(113 << 23))) - f32(2.0**-14))
    bits = subnormal if shifted < u32(1 << 23) else normal
    bits = u32(shifted | INFINITY) if shifted >= u32(31 << 23) else bits
    return u32(bits | u32((half & u32(0x8000)) << u32(16)))


@inlined
def to_fp16(bits: Any) -> Any:
    magnitude = u32(bits & MAGNITUDE)
    clamped = min(magnitude, as_bits(f32(65536)))  # 65536 encodes as infinity.
    binade = max(u32(clamped & INFINITY), u32(113 << 23))
    # As in the FP8 kernel: the sum rounds, and its low 16 bits count steps.
    total = as_bits(as_float(clamped) + as_float(add(binade, u32(13 << 23))))
    code = add(add(total, u32((1 << 31) - (113 << 10))), u32(binade >> u32(13)))
    code = u32(0x7E00) if magnitude > INFINITY else code
    return np.int16(add(code, u32(u32(bits >> u32(16)) & u32(0x8000))))


def _from_fp32(element: Any) -> Any:
    return element


def load(element: Any) -> Any:
    """Gives the float32 bits of one of `elements`. It exists only inside kernels."""
    raise NotImplementedError


def _choose_load(element: Any) -> Any:
    return {numba.uint16: _from_bf16, numba.int16: _from_fp16, numba.uint32: _from_fp32}[element]


overload(load, jit_options={"forceinline": True})(_choose_load)


@inlined
def put_fp16(out: Bytes, offset: int, value: Any) -> Any:
    """Stores the value as fp16, and returns what a reader will get back."""
    half = to_fp16(as_bits(value))
    out[offset] = np.uint8(half)
    out[offset + 1] = np.uint8(half >> 8)
    return as_float(load(half))
