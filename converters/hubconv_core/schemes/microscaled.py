"""What NVFP4 and MXFP8 share: a one-byte scale for each short block of a row."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from hubconv_core.dtypes import Bytes
from hubconv_core.encoder import beside
from hubconv_core.tensor import Rearranged, Spec


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The ways in which loaders store the same codes and scales differently."""

    # It identifies the dialect in a plan's fingerprint.
    label: str
    swizzles_scales: bool = False
    # The rest concern NVFP4 alone.
    even_column_is_high: bool = False
    # compressed-tensors has names of its own, and divides by the overall scale where the others multiply.
    is_compressed_tensors: bool = False


def block_misfit(tensor: Spec, block: int, dialect: Dialect) -> str | None:
    """Gives the reason why a weight of this shape cannot be cut into blocks, if it cannot."""
    # Swizzling loaders would take padded rows, but the true shape would be lost to every other reader.
    sides = tensor.shape if dialect.swizzles_scales else tensor.shape[1:]
    return f"sides not multiples of {block}" if any(side % block for side in sides) else None


def block_scale_spec(tensor: Spec, dtype: str, block: int, dialect: Dialect) -> Spec:
    rows = tensor.shape[0]
    columns = tensor.shape[1] // block
    plain = beside(tensor, "weight_scale", dtype, (rows, columns))
    if not dialect.swizzles_scales:
        return plain
    padded = (rows + -rows % 128, columns + -columns % 4)
    return Rearranged(plain.name, dtype, padded, plain.size, partial(_swizzled, plain.shape, padded))


def _swizzled(shape: tuple[int, ...], padded: tuple[int, int], scales: Bytes) -> Bytes:
    """Gives cuBLAS's layout: tiles of 128 rows by 4 columns, in which rows 32 apart lie side by side."""
    grid = np.zeros(padded, np.uint8)
    grid[: shape[0], : shape[1]] = scales.reshape(shape)
    tiles = grid.view(np.uint32).reshape(-1, 4, 32, padded[1] // 4)
    return tiles.transpose(0, 3, 2, 1).ravel().view(np.uint8)
