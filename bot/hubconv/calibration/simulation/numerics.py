"""Model-Optimizer's three formats in torch, on any device."""

from collections.abc import Mapping

import torch

from hubconv_core.formats.calibration import RANGES, Format

ONNX_DOMAIN = "hubconv"
_FP4_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
Stored = dict[str, torch.Tensor]


def scale_for(peak: torch.Tensor | float, format: Format) -> torch.Tensor:
    peak = torch.as_tensor(peak, dtype=torch.float32)
    return torch.where(peak > 0, peak / RANGES[format], 1).clamp(min=torch.finfo(torch.float32).tiny)


def _rounded(values: torch.Tensor, format: Format) -> torch.Tensor:
    if format == "int8":
        return values.round().clamp(-128, 127)
    if format == "fp8":
        return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    values = values.clamp(-6, 6)
    step = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
    return (values / step).round() * step


def round_trip(values: torch.Tensor, scale: torch.Tensor, format: Format, block: int = 0) -> torch.Tensor:
    """Quantized and back. With `block`, there is a scale for that many along the last axis."""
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
    scale = scale.repeat_interleave(block, -1) if block else scale
    return (_rounded(values.float() / scale, format) * scale).to(values.dtype)


def _block_scales(values: torch.Tensor, overall: torch.Tensor, block: int) -> torch.Tensor:
    ratios = values.unflatten(-1, (-1, block)).abs().amax(-1).float() / (6 * overall)
    return round_trip(
        torch.where(ratios == 0, 1.0, ratios).clamp(2.0**-9, 448.0), torch.ones_like(overall), "fp8"
    )


def quantized_input(values: torch.Tensor, scale: torch.Tensor, format: Format, block: int) -> torch.Tensor:
    """For fp4, `scale` is the overall one, and each block's own is found now."""
    if format != "fp4":
        return round_trip(values, scale, format)
    return round_trip(values, _block_scales(values, scale, block) * scale, format, block)


def stored_weight(weight: torch.Tensor, peak: torch.Tensor, format: Format, block: int) -> Stored:
    """In Model-Optimizer's layout. An fp4 convolution has its input channels last, where the blocks run."""
    if format == "int8":
        scale = scale_for(weight.flatten(1).abs().amax(1), format)
        return {
            "weight": _rounded(weight / _per_row(scale, weight), format).to(torch.int8),
            "weight_scale": scale,
        }
    overall = scale_for(peak, format)
    if format == "fp8":
        return {"weight": _rounded(weight / overall, format).to(torch.float8_e4m3fn), "weight_scale": overall}
    weight = weight.movedim(1, -1)
    scales = _block_scales(weight, overall, block)
    levels = _rounded(weight / (scales * overall).repeat_interleave(block, -1), format).abs().contiguous()
    codes = torch.bucketize(levels, levels.new_tensor(_FP4_LEVELS)) + 8 * (weight < 0)
    packed = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    return {
        "weight": packed.contiguous(),
        "weight_scale": scales.to(torch.float8_e4m3fn).contiguous(),
        "weight_scale_2": overall,
    }


def stored_format(stored: Mapping[str, torch.Tensor]) -> Format:
    formats: dict[torch.dtype, Format] = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.uint8: "fp4"}
    return formats[stored["weight"].dtype]


def block_of(stored: Mapping[str, torch.Tensor]) -> int:
    return (
        int(2 * stored["weight"].shape[-1] // stored["weight_scale"].shape[-1])
        if stored_format(stored) == "fp4"
        else 0
    )


def decoded_weight(stored: Mapping[str, torch.Tensor]) -> torch.Tensor:
    codes = stored["weight"]
    scale = stored["weight_scale"].float()
    if stored_format(stored) != "fp4":
        return codes.float() * _per_row(scale, codes)
    levels = scale.new_tensor([sign * level for sign in (1, -1) for level in _FP4_LEVELS])
    values = levels[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
    return (values * (scale * stored["weight_scale_2"]).repeat_interleave(block_of(stored), -1)).movedim(
        -1, 1
    )


def _per_row(scale: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return scale.reshape(-1, *[1] * (weight.ndim - 1))
