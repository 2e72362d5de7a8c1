"""Element types, under their safetensors and GGUF names."""

from fractions import Fraction
from functools import cache
from typing import cast

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


class _Bits(dict[str, int]):
    def __missing__(self, name: str) -> int:
        """GGUF's block types, whose width is a fraction. They are not `in` this table."""
        elements, size = gguf_block(name)
        return cast(int, Fraction(8 * size, elements))


@cache
def gguf_block(name: str) -> tuple[int, int]:
    """The elements and the bytes in one block."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


BITS = _Bits(
    {
        **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
        **dict.fromkeys(("F32", "I32", "U32"), 32),
        **dict.fromkeys(("BF16", "F16", "I16", "U16"), 16),
        **dict.fromkeys(
            ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0", "I8", "U8", "BOOL"), 8
        ),
        **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
        "F4": 4,
    }
)

FULL_PRECISION = frozenset(("F64", "F32", "F16", "BF16"))
NARROW_FLOATS = frozenset(name for name, bits in BITS.items() if name[0] == "F" and bits <= 8)


def _e4m3_values() -> Floats:
    codes = np.arange(128)
    exponent, mantissa = codes >> 3, codes & 7
    values = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


_FP8_VALUES = {
    "F8_E4M3": _e4m3_values(),
    "F8_E5M2": (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32),
}
NUMPY_INTEGERS = {
    "BOOL": "?",
    **{name: f"<{name[0].lower()}{BITS[name] // 8}" for name in BITS if name[0] in "IU"},
}
DECODABLE = FULL_PRECISION | _FP8_VALUES.keys() | NUMPY_INTEGERS.keys()


def to_float32(raw: Bytes, dtype: str) -> Floats:
    """Decode with NumPy and gguf alone, so that `verify` shares no code with the kernels.

    ml_dtypes could do this, but importing it can take over a second.
    """
    if dtype not in BITS:
        import gguf

        with np.errstate(all="ignore"):
            return gguf.dequantize(raw, gguf.GGMLQuantizationType[dtype]).astype(np.float32, copy=False)
    if dtype in _FP8_VALUES:
        return _FP8_VALUES[dtype].take(raw)
    if dtype == "BF16":
        return np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return raw.view(NUMPY_INTEGERS.get(dtype, f"<f{BITS[dtype] // 8}")).astype(np.float32, copy=False)
