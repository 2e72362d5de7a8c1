"""Q4_0, Q5_0, Q4_1 and Q5_1 with an importance for each column: the K types' search, 16 blocks at once."""

import numpy as np

from hubconv_core.dtypes import Bytes, Floats
from hubconv_core.kernels.gguf_classic import put_codes
from hubconv_core.kernels.gguf_fit import fit_scale, fit_scale_and_floor, round_tile
from hubconv_core.kernels.lanes import WIDTH, fill, get, put
from hubconv_core.kernels.scalars import kernel, put_fp16


@kernel
def searched(
    values: Floats,
    importance: Floats,
    out: Bytes,
    bits: int,
    has_floor: bool,
    stretches: Floats,
    pairs: Floats,
) -> tuple[float, float]:
    """Returns the sums of squared errors and of squared values."""
    count = values.size // 32
    half = 1 << bits - 1
    head = 4 if has_floor else 2
    size = head + 4 * bits
    lowest = 0 if has_floor else -half
    tile = np.empty(512, np.float32)
    weights = np.empty(512, np.float32)
    codes = np.empty(512, np.uint8)
    scales = np.empty(WIDTH, np.float32)
    floors = np.zeros(WIDTH, np.float32)
    ordered = np.empty(32, np.float32)
    noise = 0.0
    signal = 0.0
    for first in range(0, count, WIDTH):
        lanes = min(WIDTH, count - first)
        for lane in range(WIDTH):
            # Spare lanes repeat the last block.
            start = 32 * (first + min(lane, lanes - 1))
            block = values[start:]
            columns = importance[start % importance.size :]
            for index in range(32):
                tile[np.uint64(index * WIDTH + lane)] = block[np.uint64(index)]
                weights[np.uint64(index * WIDTH + lane)] = columns[np.uint64(index)]
        if has_floor:
            scale, floor = fit_scale_and_floor(tile, weights, 2 * half - 1, pairs, 2)
        else:
            scale = fit_scale(tile, weights, half, stretches)
            floor = fill(0)
        put(scales, 0, scale)
        put(floors, 0, floor)
        for lane in range(lanes):
            scales[lane] = put_fp16(out, (first + lane) * size, scales[lane])
            if has_floor:
                floors[lane] = put_fp16(out, (first + lane) * size + 2, floors[lane])
        errors, squares = round_tile(
            tile, get(scales, 0), get(floors, 0), lowest, lowest + 2 * half - 1, codes
        )
        put(scales, 0, errors)
        put(floors, 0, squares)
        for lane in range(lanes):
            noise += scales[lane]
            signal += floors[lane]
            for index in range(32):
                ordered[index] = codes[np.uint64(index * WIDTH + lane)]
            put_codes(out, (first + lane) * size + head, get(ordered, 0), get(ordered, WIDTH), bits)
    return noise, signal
