"""Reaches the operands of an attention module's `scaled_dot_product_attention`, which no hook sees."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from hubconv.calibration.simulation.layers import modules_by_name, unwrapped
from hubconv.calibration.simulation.numerics import round_trip, scale_for

OUTPUT = "bmm2_output_quantizer"
_OPERANDS = {"query": "q_bmm_quantizer", "key": "k_bmm_quantizer", "value": "v_bmm_quantizer"}
# fp8 attention kernels need it.
_HEAD_MULTIPLE = 16
OperandHook = Callable[[str, torch.Tensor], torch.Tensor]


class _Interceptor(TorchFunctionMode):
    def __init__(self, visit: OperandHook) -> None:
        super().__init__()
        self._visit = visit

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is not nn.functional.scaled_dot_product_attention:
            return function(*arguments, **options)
        named = (
            dict(
                zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), arguments, strict=False)
            )
            | options
        )
        if named["query"].shape[-1] % _HEAD_MULTIPLE:
            return function(**named)
        return self._visit(
            OUTPUT,
            function(**named | {key: self._visit(role, named[key]) for key, role in _OPERANDS.items()}),
        )

    def begin(self, *_: object) -> None:
        self.__enter__()

    def end(self, *_: object) -> None:
        self.__exit__(None, None, None)


def intercept(module: nn.Module, visit: OperandHook) -> list[RemovableHandle]:
    interceptor = _Interceptor(visit)
    return [
        module.register_forward_pre_hook(interceptor.begin),
        module.register_forward_hook(interceptor.end, always_call=True),
    ]


def quantize_attention(model: nn.Module, peaks: Mapping[str, float]) -> None:
    """Makes attention round its operands to fp8. A key of `peaks` is like `attn.q_bmm_quantizer._amax`."""
    scales: dict[str, dict[str, float]] = defaultdict(dict)
    for name, peak in peaks.items():
        module, role, _ = name.rsplit(".", 2)
        scales[unwrapped(module)][role] = float(scale_for(peak, "fp8"))
    modules = modules_by_name(model)
    for name, own in scales.items():
        intercept(modules[name], _rounder(own))


def _rounder(scales: Mapping[str, float]) -> OperandHook:
    def visit(role: str, values: torch.Tensor) -> torch.Tensor:
        if role not in scales:
            return values
        return round_trip(
            values, torch.full((), scales[role], dtype=torch.float32, device=values.device), "fp8"
        )

    return visit
