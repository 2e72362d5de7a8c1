"""Hooks that watch layers' inputs while the model runs."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from hubconv.calibration.simulation.attention import intercept
from hubconv_core.formats.calibration_file import CollectMethod

_Reduction = Callable[[Sequence[float]], float]
# Over the steps, and before that over each step's batches.
_REDUCTIONS: dict[str, tuple[_Reduction, _Reduction]] = {
    "global_min": (min, min),
    "min-max": (min, max),
    "min-mean": (min, fmean),
    "mean-max": (fmean, max),
}
SAMPLED_ROWS = 256


class Activations:
    """What one layer was given."""

    def __init__(self) -> None:
        # By step, then by batch.
        self.peaks: dict[int, dict[int, float]] = defaultdict(dict)
        # A Linear's only: by column, and some whole rows.
        self.column_peaks = self.column_sums = torch.zeros(())
        self.rows = self._keys = torch.empty(0)

    def peak(self, method: CollectMethod = "default", steps: int = 0) -> float:
        """Gives the input magnitude to expect.

        Methods other than the default look at the first `steps` only.
        """
        early = [list(batches.values()) for step, batches in self.peaks.items() if step < steps]
        if method == "default" or not early:
            return max(peak for batches in self.peaks.values() for peak in batches.values())
        over_steps, over_batches = _REDUCTIONS[method]
        return over_steps([over_batches(batches) for batches in early])

    def sample(self, rows: torch.Tensor, generator: torch.Generator) -> None:
        """Keeps an even sample of all rows seen: each row draws a random key, and the highest keys stay."""
        keys, chosen = torch.rand(len(rows), generator=generator).topk(min(len(rows), SAMPLED_ROWS))
        keys = torch.cat([self._keys, keys])
        rows = torch.cat([self.rows.to(rows.dtype), rows[chosen].cpu()])
        self._keys, chosen = keys.topk(min(len(keys), SAMPLED_ROWS))
        self.rows = rows[chosen]


class Watcher:
    """Records the inputs of layers. Whoever runs the model sets `batch` and `step`."""

    def __init__(self, seed: int, *, samples_rows: bool) -> None:
        self.batch = 0
        self.step = 0
        self.inputs: dict[nn.Module, Activations] = defaultdict(Activations)
        self.attention: dict[nn.Module, dict[str, float]] = defaultdict(dict)
        self._generator = torch.Generator().manual_seed(seed) if samples_rows else None
        self._handles: list[RemovableHandle] = []

    def watch_layer(self, module: nn.Module) -> None:
        self._handles.append(module.register_forward_pre_hook(self._see_input))

    def watch_attention(self, module: nn.Module) -> None:
        self._handles += intercept(module, partial(self._see_operand, module))

    def stop(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _see_input(self, module: nn.Module, arguments: Sequence[Any]) -> None:
        if not arguments or not (values := arguments[0]).numel():
            return
        inputs = self.inputs[module]
        sizes = values.abs()
        if isinstance(module, nn.Linear):
            sizes = sizes.reshape(-1, sizes.shape[-1])
            inputs.column_peaks = torch.maximum(inputs.column_peaks, sizes.amax(0).float().cpu())
            if self._generator is not None:
                inputs.column_sums = inputs.column_sums + sizes.sum(0, dtype=torch.float32).cpu()
                inputs.sample(values.reshape(sizes.shape), self._generator)
        _raise_to(inputs.peaks[self.step], self.batch, sizes)

    def _see_operand(self, module: nn.Module, role: str, values: torch.Tensor) -> torch.Tensor:
        _raise_to(self.attention[module], role, values.abs())
        return values


def _raise_to(peaks: dict[Any, float], key: object, sizes: torch.Tensor) -> None:
    peak = float(sizes.max())
    peaks[key] = max(peaks.get(key, 0.0), math.inf if math.isnan(peak) else peak)
