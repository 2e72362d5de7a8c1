"""SmoothQuant and SVDQuant: moving what is hard to quantize out of a Linear's inputs and weights."""

import math

import torch

from hubconv.calibration.simulation.numerics import decoded_weight, quantized_input, scale_for, stored_weight
from hubconv.calibration.statistics import Activations
from hubconv_core.formats.calibration_file import FORMAT_RULES, Format

_LIMITS = 1e-4, 1e4
_SEARCHED_ROWS = 1024


def smoothquant(weight: torch.Tensor, inputs: Activations, alpha: float) -> torch.Tensor:
    """Gives the factor by which each input column is multiplied, and each weight column divided."""
    peaks = inputs.column_peaks.to(weight.device)
    factors = weight.abs().amax(0) ** (1 - alpha) / peaks**alpha
    return torch.where(peaks > 0, factors, 1).clamp(*_LIMITS)


def searched_smoothing(weight: torch.Tensor, inputs: Activations, format: Format, block: int) -> torch.Tensor:
    """Tries eleven balances between inputs and weights, and gives the factors with the least error."""
    weight = weight[:: math.ceil(len(weight) / _SEARCHED_ROWS)]
    rows, peaks, sums = (each.to(weight) for each in (inputs.rows, inputs.column_peaks, inputs.column_sums))
    shares_a_scale = block if FORMAT_RULES[format].has_blocks else weight.shape[1]
    blocks = weight.abs().unflatten(1, (-1, shares_a_scale))
    weight_sizes = (
        (blocks / blocks.amax(-1, keepdim=True).clamp(min=1e-30)).flatten(1).mean(0).clamp(min=1e-30)
    )
    input_sizes = sums / sums.mean().clamp(min=1e-30)
    expected = rows @ weight.T

    def candidate(balance: float) -> torch.Tensor:
        divisors = (input_sizes**balance / weight_sizes ** (1 - balance)).clamp(*_LIMITS)
        return (divisors.max() * divisors.min()).sqrt() / divisors

    def error(factors: torch.Tensor) -> float:
        smoothed = weight / factors
        scale = scale_for((peaks * factors).max(), format)
        decoded = decoded_weight(stored_weight(smoothed, smoothed.abs().max(), format, block))
        return float((quantized_input(rows * factors, scale, format, block) @ decoded.T - expected).norm())

    return min((candidate(tenths / 10) for tenths in range(11)), key=error)


def low_rank(weight: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives `up` and `down` of the truncated SVD, padded with zeros if the rank exceeds the matrix's."""
    exact = weight.double()
    # The smaller Gram matrix has the same singular vectors, at a fraction of the time and memory.
    if len(exact) < exact.shape[1]:
        down = torch.nn.functional.normalize(_leading_vectors(exact @ exact.T, rank) @ exact)
    else:
        down = _leading_vectors(exact.T @ exact, rank)
    down = torch.nn.functional.pad(down, (0, 0, 0, rank - len(down)))
    return (exact @ down.T).float(), down.float()


def _leading_vectors(gram: torch.Tensor, count: int) -> torch.Tensor:
    values, vectors = torch.linalg.eigh(gram)
    return vectors.T[values > values[-1] * 1e-12].flip(0)[:count]
