"""The three formats that can be calibrated, in torch and on any device.

Scales and rounding are those of modelopt/torch/quantization/qtensor/ in Model-Optimizer 0.49.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch

from hubconv_core.formats.calibration_file import FORMAT_RULES, Format

ONNX_DOMAIN = "hubconv"
Stored = dict[str, torch.Tensor]


class _Numbers(ABC):
    code_type: ClassVar[torch.dtype]

    @abstractmethod
    def rounded(self, values: torch.Tensor) -> torch.Tensor:
        """Rounds scaled values to the nearest that the format holds."""

    @abstractmethod
    def stored(self, weight: torch.Tensor, peak: torch.Tensor, block: int) -> Stored: ...

    def decoded(self, stored: Mapping[str, torch.Tensor]) -> torch.Tensor:
        codes = stored["weight"]
        return codes.float() * _per_row(stored["weight_scale"].float(), codes)


class _Int8(_Numbers):
    code_type = torch.int8

    def rounded(self, values: torch.Tensor) -> torch.Tensor:
        return values.round().clamp(-128, 127)

    def stored(self, weight: torch.Tensor, peak: torch.Tensor, block: int) -> Stored:
        scale = scale_for(weight.flatten(1).abs().amax(1), "int8")
        codes = self.rounded(weight / _per_row(scale, weight))
        return {"weight": codes.to(self.code_type), "weight_scale": scale}


class _Fp8(_Numbers):
    code_type = torch.float8_e4m3fn

    def rounded(self, values: torch.Tensor) -> torch.Tensor:
        return values.clamp(-448, 448).to(self.code_type).float()

    def stored(self, weight: torch.Tensor, peak: torch.Tensor, block: int) -> Stored:
        scale = scale_for(peak, "fp8")
        return {"weight": self.rounded(weight / scale).to(self.code_type), "weight_scale": scale}


class _Fp4(_Numbers):
    """Two codes share a byte. A convolution has its input channels last, where the blocks run."""

    code_type = torch.uint8
    _LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
    _SIGN_BIT = 8

    def rounded(self, values: torch.Tensor) -> torch.Tensor:
        values = values.clamp(-6, 6)
        step = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
        return (values / step).round() * step

    def stored(self, weight: torch.Tensor, peak: torch.Tensor, block: int) -> Stored:
        overall = scale_for(peak, "fp4")
        weight = weight.movedim(1, -1)
        scales = _block_scales(weight, overall, block)
        levels = self.rounded(weight / (scales * overall).repeat_interleave(block, -1)).abs().contiguous()
        codes = torch.bucketize(levels, levels.new_tensor(self._LEVELS))
        codes = torch.where(weight < 0, codes + self._SIGN_BIT, codes)
        packed = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(self.code_type)
        return {
            "weight": packed.contiguous(),
            "weight_scale": scales.to(torch.float8_e4m3fn).contiguous(),
            "weight_scale_2": overall,
        }

    def decoded(self, stored: Mapping[str, torch.Tensor]) -> torch.Tensor:
        codes = stored["weight"]
        scales = stored["weight_scale"].float() * stored["weight_scale_2"]
        levels = scales.new_tensor([sign * level for sign in (1, -1) for level in self._LEVELS])
        values = levels[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
        return (values * scales.repeat_interleave(block_of(stored), -1)).movedim(-1, 1)


_NUMBERS: dict[Format, _Numbers] = {"int8": _Int8(), "fp8": _Fp8(), "fp4": _Fp4()}
_BY_CODE_TYPE = {numbers.code_type: format for format, numbers in _NUMBERS.items()}


def scale_for(peak: torch.Tensor | float, format: Format) -> torch.Tensor:
    peak = torch.as_tensor(peak, dtype=torch.float32)
    scale = torch.where(peak > 0, peak / FORMAT_RULES[format].range, 1)
    return scale.clamp(min=torch.finfo(torch.float32).tiny)


def round_trip(values: torch.Tensor, scale: torch.Tensor, format: Format, block: int = 0) -> torch.Tensor:
    """Quantizes and dequantizes. With `block`, there is a scale for that many along the last axis."""
    if torch.onnx.is_in_onnx_export():
        settings = {"format": format, "block": block, "dtype": str(values.dtype)}
        return torch.onnx.ops.symbolic(
            f"{ONNX_DOMAIN}::RoundTrip",
            (values, scale),
            settings,
            dtype=values.dtype,
            shape=values.shape,
            version=1,
        )
    if block:
        scale = scale.repeat_interleave(block, -1)
    return (_NUMBERS[format].rounded(values.float() / scale) * scale).to(values.dtype)


def quantized_input(values: torch.Tensor, scale: torch.Tensor, format: Format, block: int) -> torch.Tensor:
    """Rounds a layer's input. With blocks, `scale` is the overall one, and each block's is found now."""
    if not FORMAT_RULES[format].has_blocks:
        return round_trip(values, scale, format)
    return round_trip(values, _block_scales(values, scale, block) * scale, format, block)


def stored_weight(weight: torch.Tensor, peak: torch.Tensor, format: Format, block: int) -> Stored:
    """Quantizes a weight into the tensors of Model-Optimizer's layout."""
    return _NUMBERS[format].stored(weight, peak, block)


def decoded_weight(stored: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return _NUMBERS[stored_format(stored)].decoded(stored)


def stored_format(stored: Mapping[str, torch.Tensor]) -> Format:
    return _BY_CODE_TYPE[stored["weight"].dtype]


def block_of(stored: Mapping[str, torch.Tensor]) -> int:
    """Gives the number of weights in a block, or 0 in a format without blocks."""
    if not FORMAT_RULES[stored_format(stored)].has_blocks:
        return 0
    return int(2 * stored["weight"].shape[-1] // stored["weight_scale"].shape[-1])


def _block_scales(values: torch.Tensor, overall: torch.Tensor, block: int) -> torch.Tensor:
    ratios = values.unflatten(-1, (-1, block)).abs().amax(-1).float() / (6 * overall)
    ratios = torch.where(ratios == 0, 1.0, ratios).clamp(2.0**-9, 448.0)
    return round_trip(ratios, torch.ones_like(overall), "fp8")


def _per_row(scale: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return scale.reshape(-1, *[1] * (weight.ndim - 1))
