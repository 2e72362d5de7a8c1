"""Makes a Linear or a convolution compute as its quantized form would, keeping its class and name."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import nn

from hubconv.calibration.simulation.numerics import (
    ONNX_DOMAIN,
    Stored,
    block_of,
    decoded_weight,
    quantized_input,
    stored_format,
)
from hubconv_core.formats.calibration_file import DOWN, SMOOTHING, UP

QUANTIZABLE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
STORED_KINDS = ("weight", "weight_scale", "weight_scale_2", "input_scale", SMOOTHING, UP, DOWN)
_WRAPPERS = re.compile(r"^((model|language_model)\.)+")


def unwrapped(name: str) -> str:
    """Strips the wrappers, in which transformers nests a language model differently in memory and on disk."""
    return _WRAPPERS.sub("", name)


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """Gives the model's modules under their unwrapped names."""
    return {unwrapped(name): module for name, module in model.named_modules()}


class Quantizer(nn.Module):
    def __init__(
        self, name: str, stored: Mapping[str, torch.Tensor], like: torch.Tensor, *, compress: bool
    ) -> None:
        super().__init__()
        self.name = name
        self.shape = tuple(like.shape)
        self.format = stored_format(stored)
        self.block = block_of(stored)
        self.input_scale = float(stored["input_scale"])
        device = "cpu" if like.is_meta else like.device
        for kind in (SMOOTHING, UP, DOWN):
            self.register_buffer(
                kind, stored[kind].to(device, like.dtype) if kind in stored else None, persistent=False
            )
        self._on_cpu: Stored = {kind: tensor.cpu() for kind, tensor in stored.items()}
        # With `compress` it is empty, and only follows the model's dtype.
        dense = torch.empty(0) if compress else decoded_weight(stored)
        self.register_buffer("dense", dense.to(device, like.dtype).contiguous(), persistent=False)
        self._packed = [kind for kind in stored if kind.startswith("weight")] if compress else []
        for kind in self._packed:
            # As bytes, which casting the model leaves alone.
            self.register_buffer(
                f"packed_{kind}",
                self._on_cpu[kind].reshape(-1).view(torch.uint8).to(device),
                persistent=False,
            )

    def stored(self) -> Stored:
        return dict(self._on_cpu)

    def weight(self) -> torch.Tensor:
        if torch.onnx.is_in_onnx_export():
            settings = {"layer": self.name, "dtype": str(self.dense.dtype)}
            return torch.onnx.ops.symbolic(
                f"{ONNX_DOMAIN}::Weight", (), settings, dtype=self.dense.dtype, shape=self.shape, version=1
            )
        if not self._packed:
            return self.dense
        forms = self._on_cpu
        packed = {
            kind: getattr(self, f"packed_{kind}").view(forms[kind].dtype).view(forms[kind].shape)
            for kind in self._packed
        }
        return decoded_weight(packed).to(self.dense.dtype).contiguous()

    def smoothed(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.pre_quant_scale is None else values * self.pre_quant_scale

    def quantized(self, values: torch.Tensor) -> torch.Tensor:
        scale = torch.full((), self.input_scale, dtype=torch.float32, device=values.device)
        if not self.block or len(self.shape) == 2:
            return quantized_input(values, scale, self.format, self.block)
        return quantized_input(values.movedim(1, -1), scale, self.format, self.block).movedim(-1, 1)

    def corrected(self, output: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        if self.svdquant_lora_a is None:
            return output
        return output + values @ self.svdquant_lora_a.T @ self.svdquant_lora_b.T


class _Quantized:
    quantizer: Quantizer

    @property
    def weight(self) -> torch.Tensor:
        return self.quantizer.weight()

    def forward(self, values: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        values = self.quantizer.smoothed(values)
        output = super().forward(self.quantizer.quantized(values), *arguments, **options)  # type: ignore[misc]
        return self.quantizer.corrected(output, values)


@cache
def _quantized_class(original: type) -> type:
    return type(f"Quantized{original.__name__}", (_Quantized, original), {})


def install(module: nn.Module, name: str, stored: Mapping[str, torch.Tensor], *, compress: bool) -> None:
    module.quantizer = Quantizer(name, stored, module.weight, compress=compress)
    del module.weight
    module.__class__ = _quantized_class(module.__class__)


def quantizers_of(model: nn.Module) -> dict[str, Quantizer]:
    return {module.name: module for module in model.modules() if isinstance(module, Quantizer)}
