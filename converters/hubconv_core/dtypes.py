"""Element types, under their safetensors and GGUF names."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


# The types whose elements each have a width of their own. GGUF's block types are not among them.
BITS = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("BF16", "F16", "I16", "U16"), 16),
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0", "I8", "U8", "BOOL"), 8),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}
FULL_PRECISION = frozenset(("F64", "F32", "F16", "BF16"))
NARROW_FLOATS = frozenset(
    ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0", "F6_E2M3", "F6_E3M2", "F4")
)
NUMPY_INTEGERS = {
    "BOOL": "?",
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
}


def is_in_blocks(dtype: str) -> bool:
    """Tells whether it is one of GGUF's types that store a block of elements together with their scales."""
    return dtype not in BITS


@cache
def gguf_block(dtype: str) -> tuple[int, int]:
    """Gives the number of elements and the number of bytes in one block."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]


def gguf_levels(dtype: str) -> tuple[int, ...]:
    """Gives what each code stands for under a scale of 1, in a 4-bit type with uneven levels."""
    from gguf import quants

    # IQ4_XS has IQ4_NL's.
    levels: tuple[int, ...] = getattr(getattr(quants, dtype), "kvalues", quants.IQ4_NL.kvalues)
    return levels


def size_of(dtype: str, count: int) -> int:
    """Gives the number of bytes that `count` elements take."""
    if dtype in BITS:
        return count * BITS[dtype] // 8
    elements, size = gguf_block(dtype)
    return count * size // elements


def _e4m3_values() -> Floats:
    codes = np.arange(128)
    exponent = codes >> 3
    mantissa = codes & 7
    values = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


_FP8_VALUES = {
    "F8_E4M3": _e4m3_values(),
    "F8_E5M2": (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32),
}

DECODABLE = FULL_PRECISION | _FP8_VALUES.keys() | NUMPY_INTEGERS.keys()


def to_float32(raw: Bytes, dtype: str) -> Floats:
    """Decodes stored elements with NumPy and gguf alone, so that `verify` shares no code with the kernels.

    ml_dtypes could do this, but importing it can take over a second.
    """
    if is_in_blocks(dtype):
        import gguf

        with np.errstate(all="ignore"):
            return gguf.dequantize(raw, gguf.GGMLQuantizationType[dtype]).astype(np.float32, copy=False)
    if dtype in _FP8_VALUES:
        return _FP8_VALUES[dtype].take(raw)
    if dtype == "BF16":
        return np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return raw.view(NUMPY_INTEGERS.get(dtype, f"<f{BITS[dtype] // 8}")).astype(np.float32, copy=False)
