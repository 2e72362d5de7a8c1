"""Computes the rotary frequencies that ComfyUI loads from the file, and that diffusers does not save."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hubconv_core.errors import HubconvError
from hubconv_core.models.attention_rules import Frequencies
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import constant

_MAX_COUNT = 4096
_MAX_BASE = 1e30


def frequency_tables(rules: Iterable[Frequencies], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Gives the tables under their bare names."""
    return {rule.tensor: _table(rule, config) for rule in rules}


def _table(rule: Frequencies, config: Mapping[str, Any]) -> Tensor:
    count = config.get(rule.count_from, rule.count)
    base = config.get(rule.base_from, rule.base)
    if not isinstance(count, int) or not 0 < count <= _MAX_COUNT:
        raise _unusable(rule.count_from, f"a whole number from 1 to {_MAX_COUNT:,}")
    if not isinstance(base, int | float) or not 1 <= base <= _MAX_BASE:
        raise _unusable(rule.base_from, f"a number from 1 to {_MAX_BASE:g}")
    # Python's own power gives the same digits on every CPU, which NumPy's does not.
    return constant(rule.tensor, np.array([base ** (-place / count) for place in range(count)]))


def _unusable(key: str, expected: str) -> HubconvError:
    return HubconvError(f"The config's {key} is not {expected}.", "Restore the original config.json.")
