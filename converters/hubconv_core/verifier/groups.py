"""How far integers with a scale for each group may be from their source: W4A16 and MLX's affine form."""

import numpy as np

from hubconv_core.dtypes import Floats
from hubconv_core.schemes.in_groups import Groups
from hubconv_core.tables.schemes import Rounding

# A searched step may be this many times the one that just spans its group.
_MOST_HEADROOM = 2.1
# The precision and the smallest step of the coarsest types that scales and biases are stored in.
_BF16_STEP = 2.0**-7
_LEAST_STEP = 2.0**-22
# Decoding in float32 moves a value by less than this share of its group's peak.
_FLOAT32_SLACK = 2.0**-20


def is_rounding(groups: Groups, wanted: Floats, rounding: Rounding) -> bool:
    """Tells whether each value has its nearest code, and whether each group's codes suit its values.

    `wanted` has a row for each group.
    """
    highest = wanted.max(axis=1, keepdims=True)
    lowest = wanted.min(axis=1, keepdims=True)
    peaks = np.maximum(highest, -lowest)
    if groups.biases is None:
        codes = (-rounding.largest, rounding.largest - 1)
        spans = 2 * peaks
    else:
        codes = (0, rounding.largest)
        # A bias is rounded by a share of its own size, which may dwarf the span of a group far from zero.
        spans = highest - lowest + peaks * _BF16_STEP
    ends = [groups.values_of(code) for code in codes]
    within_reach = np.clip(wanted, np.minimum(*ends), np.maximum(*ends))
    steps = np.abs(groups.scales)

    errors = np.abs(groups.values_of(groups.codes) - within_reach)
    are_nearest = errors <= steps * rounding.smallest + peaks * _FLOAT32_SLACK + np.finfo(np.float32).tiny
    most_step = spans / (codes[1] - codes[0]) * _MOST_HEADROOM + _LEAST_STEP
    # Each end may fall short of the values by this much.
    most_cut = spans / 2 * (1 - 1 / rounding.most_clamped) + peaks * _BF16_STEP + _LEAST_STEP
    are_in_reach = np.abs(wanted - within_reach) <= most_cut
    return bool(are_nearest.all() and (steps <= most_step).all() and are_in_reach.all())
