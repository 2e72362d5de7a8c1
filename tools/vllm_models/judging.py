"""Loads an output into vLLM's own model, and compares each parameter with what the source gives there."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tools.vllm_models.tracing import unquantized
from tools.vllm_models.without_gpu import built, config_of, load, weights_in

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Each quantization method gives attention its own parameters for these, and no checkpoint of ours fills them.
_OF_THE_CACHE = re.compile(r"\._?([qkv]|prob)_(scale|zero_point)$")
_STACKS = ("w13_", "w2_")


@dataclass(frozen=True)
class Verdict:
    model_class: str
    # The schemes and kernels that vLLM chose.
    schemes: frozenset[str]
    # The relative error of each parameter, as vLLM would apply its scales.
    errors: Mapping[str, float]

    @property
    def worst(self) -> tuple[str, float]:
        return max(self.errors.items(), key=lambda entry: entry[1], default=("", 0.0))


def source_parameters(source: Path) -> dict[str, torch.Tensor]:
    with unquantized(source) as (model, _):
        load(model, weights_in(source))
    parameters = model.named_parameters()
    return {name: each.data.float() for name, each in parameters if not _OF_THE_CACHE.search(name)}


def judge(output: Path, expected: Mapping[str, torch.Tensor]) -> Verdict:
    """Raises whatever vLLM raises if it does not take the output."""
    with built(config_of(output)) as model:
        load(model, weights_in(output))
    errors = {}
    for name, wanted in expected.items():
        module, _, kind = name.rpartition(".")
        found = _decoded(model.get_submodule(module), kind, wanted)
        errors[name] = _error(found, wanted)
    return Verdict(type(model).__name__, frozenset(_schemes_of(model)), errors)


def _error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    """Gives the largest relative error of any 16 rows, so that one wrong part of a fused layer shows."""
    if found.shape != wanted.shape:
        return float("inf")
    if wanted.numel() == 0 or torch.equal(found, wanted):
        return 0.0
    width = wanted.shape[-1] if wanted.ndim > 1 else wanted.numel()
    runs = zip(found.reshape(-1, width).split(16), wanted.reshape(-1, width).split(16), strict=True)
    errors = torch.stack([(ours - theirs).norm() / theirs.norm().clamp(min=1e-12) for ours, theirs in runs])
    return float(errors.nan_to_num(torch.inf).max())


def _decoded(module: Any, kind: str, wanted: torch.Tensor) -> torch.Tensor:
    parameters = dict(module.named_parameters(recurse=False))
    if f"{kind}_scale" not in parameters:
        return parameters[kind].data.float()
    stored = parameters.get(f"{kind}_packed", parameters.get(kind))
    assert stored is not None
    values = _codes(stored.data, wanted.shape[-1])
    scales = parameters[f"{kind}_scale"].data
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if scales.ndim == 1:
        # Model-Optimizer's FP8 has one scale for each part of a fused layer.
        return values * scales.repeat_interleave(torch.tensor(module.logical_widths))[:, None]
    if scales.shape[-2] < values.shape[-2]:
        scales = scales.repeat_interleave(128, -2)[..., : values.shape[-2], :]
    values = values * scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)
    if (factor := parameters.get(f"{kind}_scale_2")) is not None:
        return values * factor.data.max()
    if (overall := parameters.get(f"{kind}_global_scale")) is None:
        return values
    # Of a fused layer's overall scales vLLM keeps the largest, and of an expert's the first.
    if kind.startswith(_STACKS):
        return values / overall.data.reshape(len(values), -1)[:, :1, None]
    return values / overall.data.max()


def _codes(stored: torch.Tensor, columns: int) -> torch.Tensor:
    if stored.dtype == torch.uint8:
        return _FP4[torch.stack([stored & 15, stored >> 4], -1).flatten(-2).long()]
    if stored.dtype == torch.int32:
        bits = 32 * stored.shape[-1] // columns
        codes = (stored[..., None] >> torch.arange(0, 32, bits)) & (2**bits - 1)
        return (codes.flatten(-2) - 2 ** (bits - 1)).float()
    return stored.float()


def _schemes_of(model: torch.nn.Module) -> Iterator[str]:
    for module in model.modules():
        method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        name = type(method).__name__
        if not name.startswith(("CompressedTensors", "ModelOpt")) or "KVCache" in name:
            continue
        settings = vars(method).values()
        kernels = [each if isinstance(each, type) else type(each) for each in settings]
        chosen = [each.__name__ for each in kernels if each.__name__.endswith(("Kernel", "Experts"))]
        yield f"{name.removeprefix('CompressedTensors')}({', '.join(chosen)})"
