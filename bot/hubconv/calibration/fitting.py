"""From what the hooks saw to a calibration, and from a calibration to a quantized model."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from hubconv.calibration import smoothing
from hubconv.calibration.simulation.attention import quantize_attention
from hubconv.calibration.simulation.layers import install, modules_by_name, unwrapped
from hubconv.calibration.simulation.numerics import Stored, scale_for, stored_weight
from hubconv.calibration.statistics import Activations
from hubconv_core.errors import HubconvError
from hubconv_core.formats.calibration import (
    DOWN,
    SMOOTHING,
    UP,
    Algorithm,
    CalibrationRecord,
    CollectMethod,
    Format,
    Layer,
    sample_of,
    tensor_name,
)
from hubconv_core.phrases import Phrase
from hubconv_core.tensor import Tensor

_TORCH_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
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
        if isinstance(first.module, nn.Conv2d) and method.format == "int8":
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


@torch.no_grad()
def quantize(
    model: nn.Module,
    component: str,
    record: CalibrationRecord,
    tensors: Mapping[str, torch.Tensor],
    *,
    compress: bool,
) -> None:
    modules = modules_by_name(model)
    layers = record.components[component].layers
    groups: dict[str, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        groups[layer.group].append(name)
    for group in groups.values():
        names = {
            name: {kind: tensor_name(component, name, kind) for kind in (SMOOTHING, UP, DOWN)}
            for name in group
        }
        extras = {
            name: {kind: tensors[key] for kind, key in keys.items() if key in tensors}
            for name, keys in names.items()
        }
        weights = {name: _residual(modules[unwrapped(name)].weight.float(), extras[name]) for name in group}
        shared = torch.stack([weight.abs().max() for weight in weights.values()]).max()
        for name, weight in weights.items():
            peak = shared if record.format == "fp4" else weight.abs().max()
            stored = stored_weight(weight, peak, record.format, record.block_size) | extras[name]
            stored["input_scale"] = scale_for(layers[name].input_peak, record.format)
            install(modules[unwrapped(name)], name, stored, compress=compress)
    quantize_attention(model, record.components[component].attention)


def _residual(weight: torch.Tensor, extras: Stored) -> torch.Tensor:
    if SMOOTHING in extras:
        weight = weight / extras[SMOOTHING].to(weight)
    return weight - extras[UP].to(weight) @ extras[DOWN].to(weight) if UP in extras else weight
