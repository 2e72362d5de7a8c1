"""gpt-oss's experts: 4-bit floats in blocks of 32, each block with a power of two as its scale."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hubconv_core.dtypes import Bytes
from hubconv_core.schemes.imported.decoded import Decoded, damaged, unpacked
from hubconv_core.schemes.nvfp4 import LEVELS
from hubconv_core.tables.schemes import MXFP4
from hubconv_core.tensor import MAX_EXPERTS, Computed, Reader, Tensor
from hubconv_core.tensor_views import Run, joined, stack_of, transposed

_BLOCK = 32
_EXPONENT_BIAS = 127


@dataclass(frozen=True, eq=False)
class _Mxfp4(Computed):
    """It is read in whole blocks."""

    codes: Tensor
    exponents: Tensor
    dtype = "F32"
    decodes = MXFP4.dtype

    def settings(self) -> Sequence[object]:
        return "mxfp4", self.codes, self.exponents

    def inputs(self, elements: range) -> Iterator[Run]:
        yield self.codes, range(elements.start // 2, elements.stop // 2)
        yield self.exponents, range(elements.start // _BLOCK, elements.stop // _BLOCK)

    def read(self, reader: Reader, elements: range) -> Bytes:
        codes, exponents = (tensor.read(reader, run) for tensor, run in self.inputs(elements))
        values = LEVELS[unpacked(codes.reshape(-1, _BLOCK // 2), 4)]
        with np.errstate(over="ignore"):
            np.ldexp(values, exponents.astype(np.int32)[:, None] - _EXPONENT_BIAS, out=values)
        return values.ravel().view(np.uint8)


def layers_in(tensors: Mapping[str, Tensor], settings: Mapping[str, Any], dtype: str) -> Iterator[Decoded]:
    for stored_name, codes in tensors.items():
        if not stored_name.endswith("_proj_blocks"):
            continue
        name = stored_name.removesuffix("_blocks")
        exponents = tensors.get(f"{name}_scales")
        if not exponents or (codes.dtype, exponents.dtype) != ("U8", "U8"):
            continue
        fits = len(exponents.shape) == 3 and codes.shape == (*exponents.shape, _BLOCK // 2)
        if not fits or not codes.count or codes.shape[0] > MAX_EXPERTS:
            raise damaged(codes, f"{list(codes.shape)} does not fit its scales {list(exponents.shape)}")
        yield Decoded(_as_loaded(name, codes, exponents, dtype), [codes, exponents])


def _as_loaded(name: str, codes: Tensor, exponents: Tensor, dtype: str) -> Tensor:
    """Gives [experts, in, out], as transformers holds them. They are stored as [experts, out, in]."""
    experts, rows, blocks = exponents.shape
    columns = blocks * _BLOCK
    count = rows * columns
    stored = Tensor(name, dtype, (experts, rows, columns), codes.extent, _Mxfp4(codes, exponents))
    each = [
        joined(name, (rows, columns), [(stored, range(n * count, (n + 1) * count))]) for n in range(experts)
    ]
    return stack_of(name, [transposed(matrix) for matrix in each])
