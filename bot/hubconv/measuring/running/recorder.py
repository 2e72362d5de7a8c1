"""Watches a layer's products with its weights, whichever module or expert loop makes them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hubconv.measuring.running.layers import Call, Layer, LayeredModel
from hubconv.measuring.running.sums import Sums

_CPU = torch.device("cpu")
Factors = tuple[torch.Tensor, torch.Tensor]


def _first_two(left: torch.Tensor, right: torch.Tensor) -> Factors:
    return left, right


# Each function that multiplies matrices, and how to find its left and right factor among its arguments.
_PRODUCTS: dict[Any, Callable[..., Factors]] = {
    torch.nn.functional.linear: lambda inputs, weight, *_: (inputs, weight.mT),
    torch.addmm: lambda _bias, left, right: (left, right),
    **dict.fromkeys([torch.matmul, torch.mm, torch.bmm], _first_two),
    **dict.fromkeys([torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.bmm], _first_two),
}


@dataclass(frozen=True)
class _Use:
    """The matrices of one weight that a product multiplies by."""

    sums: Sums
    experts: range


class Recorder(TorchFunctionMode):
    def __init__(self, model: LayeredModel) -> None:
        super().__init__()
        # Both go by a parameter's name. The second sums, for an embedding, what `Sums` calls sensitivities.
        self.sums: dict[str, Sums] = {}
        self.lookups: dict[str, float] = defaultdict(float)
        self._model = model
        self._layer: Layer | None = None
        self._names_by_address: dict[int, str] = {}

    def compute(self, call: Call) -> Any:
        """Runs a layer, and arranges to see the gradients that then pass through it."""
        if call.layer is not self._layer:
            self.leave_layer()
            self._enter(call.layer)
        if call.layer.table:
            return self._watched_lookup(call)
        with self:
            return self._model.compute(call)

    def leave_layer(self) -> None:
        """Finishes the sums that need the layer's weights. It must be called while they are loaded."""
        for name, weight in self._layer.slots.items() if self._layer else ():
            if name in self.sums:
                self.sums[name].settle_whole(weight)
                self.sums[name].move_to(_CPU)
        self._layer = None

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in _PRODUCTS or len(args) < 2 or args[1].ndim < 2:
            return result
        left, right = _PRODUCTS[function](*args)
        if use := self._use_of(right):
            return self._watched(use, left, result)
        if left.ndim == 2 and (use := self._use_of(left.T)):
            return self._watched(use, right.mT, result.mT).mT
        return result

    def _enter(self, layer: Layer) -> None:
        self._model.load(layer)
        self._layer = layer
        self._names_by_address = {}
        for name, weight in layer.slots.items():
            if weight.ndim in (2, 3) and weight.nbytes == weight.untyped_storage().nbytes():
                self._names_by_address[weight.untyped_storage().data_ptr()] = name
            if name in self.sums:
                self.sums[name].move_to(self._model.device)

    def _use_of(self, factor: torch.Tensor) -> _Use | None:
        """Recognises a right factor that is a view of whole matrices of a weight."""
        name = self._names_by_address.get(factor.untyped_storage().data_ptr())
        if name is None or self._layer is None or factor.ndim not in (2, 3):
            return None
        weight = self._layer.slots[name]
        rows, columns = weight.shape[-2:]
        layout = tuple(factor.shape[-2:]), factor.stride()[-2:]
        is_transposed = layout == ((rows, columns), (columns, 1))
        if not is_transposed and layout != ((columns, rows), (1, columns)):
            return None
        if name not in self.sums:
            experts = weight.numel() // (rows * columns)
            self.sums[name] = Sums(experts, *factor.shape[-2:], is_transposed=is_transposed)
            self.sums[name].move_to(self._model.device)
        if self.sums[name].is_transposed != is_transposed:
            return None
        first = factor.storage_offset() // (rows * columns)
        is_stack = factor.ndim == 3 and factor.stride(0) == rows * columns
        return _Use(self.sums[name], range(first, first + (len(factor) if is_stack else 1)))

    def _watched(self, use: _Use, inputs: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        def squares_by_expert(values: torch.Tensor) -> torch.Tensor:
            return values.detach().square().reshape(len(use.experts), -1, values.shape[-1])

        if not inputs.numel():
            return outputs
        input_squares = squares_by_expert(inputs)
        for expert, squares in zip(use.experts, input_squares, strict=True):
            use.sums.add_inputs(expert, squares)

        def add(gradient: torch.Tensor) -> None:
            for expert, *both in zip(use.experts, input_squares, squares_by_expert(gradient), strict=True):
                use.sums.add_gradients(expert, *both)

        return _hooked(outputs, add) if outputs.requires_grad else outputs

    def _watched_lookup(self, call: Call) -> torch.Tensor:
        looked_up = self._model.compute(call).detach().requires_grad_()
        rows, places = looked_up.detach().flatten(end_dim=-2).cpu().unique(dim=0, return_inverse=True)

        def add(gradient: torch.Tensor) -> None:
            # A row has the same error wherever its token stands, so its gradients add up before squaring.
            by_row = torch.zeros_like(rows).index_add_(0, places, gradient.flatten(end_dim=-2).cpu())
            self.lookups[f"{call.layer.name}.weight"] += float(
                by_row.square().sum(-1) @ rows.square().mean(-1)
            )

        return _hooked(looked_up, add)


def _hooked(tensor: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> torch.Tensor:
    tensor.register_hook(hook)
    # A change in place could lose the hook.
    return tensor.clone()
