"""Compares a quantized model's outputs with the original's."""

import io
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from hubconv.calibration.fitting import overflowed
from hubconv_core.formats.calibration_file import Evidence

_PICTURE_SIDE = 512
_PSNR_OF_EQUALS = 100.0


def divergence(original: Sequence[torch.Tensor], quantized: Sequence[torch.Tensor]) -> Evidence:
    """Gives the KL divergence between the two sets of logits, as the mean over all tokens."""
    total = 0.0
    for pair in zip(original, quantized, strict=True):
        expected, found = (logits.float().log_softmax(-1) for logits in pair)
        total += float((expected.exp() * (expected - found)).sum())
    return Evidence(
        measure="KL divergence", value=_finite(total) / sum(map(len, original)), prompts=len(original)
    )


def psnr(original: Sequence[torch.Tensor], quantized: Sequence[torch.Tensor]) -> Evidence:
    """Gives the PSNR between two sets of pictures or videos, whose values run from 0 to 1."""
    errors = [float((left - right).square().mean()) for left, right in zip(original, quantized, strict=True)]
    error = _finite(sum(errors)) / len(errors)
    return Evidence(
        measure="PSNR", value=-10 * math.log10(error) if error else _PSNR_OF_EQUALS, prompts=len(errors)
    )


def side_by_side(original: Sequence[torch.Tensor], quantized: Sequence[torch.Tensor]) -> bytes:
    """Draws a PNG with a row for each prompt, the original on the left. A video shows its middle frame."""
    rows = [np.hstack([_frame(each) for each in pair]) for pair in zip(original, quantized, strict=True)]
    picture = Image.fromarray(np.vstack(rows))
    file = io.BytesIO()
    picture.thumbnail((2 * _PICTURE_SIDE, len(rows) * _PICTURE_SIDE))
    picture.save(file, "PNG")
    return file.getvalue()


def _frame(values: torch.Tensor) -> NDArray[np.uint8]:
    frame = values[len(values) // 2] if values.ndim == 4 else values
    return np.asarray((frame[..., :3].expand(-1, -1, 3) * 255).round().clamp(0, 255).byte())


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise overflowed("The model's output")
    return value
