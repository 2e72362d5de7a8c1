"""The running sums for one weight."""

from collections.abc import Iterable

import torch

from hubconv.measuring.statistics import Statistics

_SLICE_ELEMENTS = 1 << 22


class Sums:
    """Has the arrays that `Statistics` describes."""

    def __init__(self, experts: int, inputs: int, outputs: int, *, is_transposed: bool) -> None:
        self.is_transposed = is_transposed
        self._arrays = {
            "counts": torch.zeros(experts),
            "inputs": torch.zeros(experts, inputs),
            "weighted_inputs": torch.zeros(experts, inputs),
            "outputs": torch.zeros(experts, outputs),
            "weighted_outputs": torch.zeros(experts, outputs),
            "sensitivities": torch.zeros(experts, outputs),
        }

    def move_to(self, device: torch.device) -> None:
        self._arrays = {name: array.to(device) for name, array in self._arrays.items()}

    def add_inputs(self, expert: int, squares: torch.Tensor) -> None:
        """Takes the squared inputs, with a row for each token."""
        self._arrays["inputs"][expert] += squares.sum(dim=0)
        # Llama 4 sends every token to every expert, as zeros where it was not routed.
        self._arrays["counts"][expert] += squares.any(dim=1).sum()

    def add_gradients(self, expert: int, input_squares: torch.Tensor, squares: torch.Tensor) -> None:
        self._arrays["outputs"][expert] += squares.sum(dim=0)
        self._arrays["weighted_inputs"][expert] += squares.sum(dim=1) @ input_squares
        self._arrays["weighted_outputs"][expert] += input_squares.sum(dim=1) @ squares

    def settle(self, expert: int, slices: Iterable[tuple[slice, torch.Tensor]]) -> None:
        """Works out the sensitivities so far, from slices of the weight that have a row for each output."""
        for rows, weights in slices:
            outputs = self._arrays["weighted_outputs"][expert, rows]
            self._arrays["sensitivities"][expert, rows] = outputs * weights.square().mean(dim=1)

    def settle_whole(self, weight: torch.Tensor) -> None:
        for expert, stored in enumerate(weight.reshape(-1, *weight.shape[-2:])):
            matrix = stored.T if self.is_transposed else stored
            step = max(_SLICE_ELEMENTS // matrix.shape[1], 1)
            runs = [slice(start, start + step) for start in range(0, len(matrix), step)]
            self.settle(expert, ((rows, matrix[rows]) for rows in runs))

    @property
    def is_finite(self) -> bool:
        return all(array.isfinite().all() for array in self._arrays.values())

    def statistics(self, tokens: int) -> Statistics:
        arrays = {name: array.cpu().numpy() for name, array in self._arrays.items()}
        arrays["sensitivities"] = arrays["sensitivities"] * kl_per_unit(tokens)
        return Statistics(**arrays, is_transposed=self.is_transposed)


def kl_per_unit(tokens: int) -> float:
    """Scales a sum over the tokens. To second order, KL is half the Fisher information times the error."""
    return 1 / (2 * tokens)
