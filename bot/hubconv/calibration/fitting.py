"""Turns what the hooks saw into a calibration: input peaks, and any smoothing or low-rank tensors."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from hubconv.calibration import smoothing
from hubconv.calibration.simulation.numerics import Stored
from hubconv.calibration.statistics import Activations
from hubconv_core.errors import HubconvError
from hubconv_core.formats.calibration_file import (
    DOWN,
    FORMAT_RULES,
    SMOOTHING,
    UP,
    Algorithm,
    CollectMethod,
    Format,
    Layer,
    sample_of,
    tensor_name,
)
from hubconv_core.phrases import Phrase
from hubconv_core.tensor import Tensor

_TORCH_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Method:
    format: Format
    algorithm: Algorithm
    alpha: float
    rank: int
    block: int
    collect: CollectMethod
    collected_steps: int


@dataclass(frozen=True, eq=False)
class Watched:
    name: str
    module: nn.Module
    # Its weight in the source's files.
    source: Tensor
    inputs: Activations
    # The same for the layers that a loader joins into one matrix.
    fused_group: str | None
    may_smooth: bool


def fit(
    component: str, watched: Sequence[Watched], method: Method, check_cancel: Callable[[], None]
) -> tuple[dict[str, Layer], Stored]:
    layers = {}
    tensors = Stored()
    for group in _groups(watched):
        check_cancel()
        first = group[0]
        if not math.isfinite(peak := first.inputs.peak()):
            raise overflowed(f"The input of {first.name}")
        if isinstance(first.module, nn.Conv2d) and FORMAT_RULES[method.format].collects_by_step:
            peak = first.inputs.peak(method.collect, method.collected_steps)
        elif isinstance(first.module, nn.Linear) and first.may_smooth and method.algorithm != "max":
            corrections = _corrections(group, method)
            tensors |= {
                tensor_name(component, name, kind): t.cpu().clone() for (name, kind), t in corrections.items()
            }
            peak = float((first.inputs.column_peaks * corrections[first.name, SMOOTHING].cpu()).max())
        for each in group:
            sample = tuple(float(f"{value:.5g}") for value in sample_of(each.source))
            layers[each.name] = Layer(
                shape=each.source.shape, input_peak=peak, group=first.name, sample=sample
            )
    return layers, tensors


def overflowed(what: str) -> HubconvError:
    return HubconvError(
        f"{what} holds NaN or infinity.",
        Phrase("The model probably overflows: use --model-dtype=BFloat16 or Float."),
    )


def _groups(watched: Sequence[Watched]) -> Iterator[list[Watched]]:
    """Groups the layers that loaders fuse, if they had the same input. In cross-attention, q has another."""
    groups: dict[object, list[Watched]] = defaultdict(list)
    for each in watched:
        groups[each.fused_group or each.name, each.inputs.column_peaks.numpy().tobytes()].append(each)
    yield from groups.values()


def _corrections(group: Sequence[Watched], method: Method) -> dict[tuple[str, str], torch.Tensor]:
    """Finds a group's smoothing and low-rank tensors.

    They are rounded to the source's type at once, so that the weights are corrected by what is really stored.
    """
    dtype = _TORCH_TYPES.get(group[0].source.dtype, torch.float32)
    inputs = group[0].inputs
    weight = torch.cat([each.module.weight for each in group]).float()
    if method.algorithm == "smoothquant":
        factors = smoothing.smoothquant(weight, inputs, method.alpha).to(dtype)
        return {(each.name, SMOOTHING): factors for each in group}
    factors = smoothing.searched_smoothing(weight, inputs, method.format, method.block).to(dtype)
    up, down = (factor.to(dtype).contiguous() for factor in smoothing.low_rank(weight / factors, method.rank))
    ups = up.split([each.source.shape[0] for each in group])
    return {
        (each.name, kind): tensor
        for each, own_up in zip(group, ups, strict=True)
        for kind, tensor in ((SMOOTHING, factors), (UP, own_up), (DOWN, down))
    }
