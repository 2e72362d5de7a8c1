"""Runs layers so that gradients can pass back through them, with only their inputs kept, and those on disk.

Autograd sees only what the model does between its layers. On the way back each layer is run again, in the
opposite order, and so all chunks pass through one layer before the one below is loaded.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import IO, Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from hubconv.measuring.running.layers import Call

Compute = Callable[[Call], Any]


@dataclass(frozen=True)
class _OnDisk:
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


@dataclass
class _Step:
    # Its inputs that have a gradient are on disk.
    call: Call
    # Where the gradients of those inputs go.
    edges: list[GradientEdge]
    # Those of its outputs that have arrived, by each output's place.
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)


class Tape:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._steps: list[_Step] = []

    def run(self, call: Call, compute: Compute) -> Any:
        """Gives the layer's result, and notes the call for the way back."""
        arguments = call.args, call.kwargs
        edges = [get_gradient_edge(each) for each in _floats_in(arguments) if each.requires_grad]
        saved = _mapped(arguments, lambda each: self._save(each) if each.requires_grad else each)
        self._steps.append(_Step(Call(call.layer, *saved), edges))
        with torch.no_grad():
            products = _products_of(call, compute)
        anchor = torch.empty(0, requires_grad=True)
        tapped = iter(_Tap.apply(self._steps[-1].gradients, _floats_in(products), anchor))
        result, additions = _mapped(products, lambda each: next(tapped) if each.is_floating_point() else each)
        for shared, added in zip(_shared_by(call), additions, strict=True):
            shared.update(added)
        return result

    def unwind(self, compute: Compute) -> None:
        """Runs each layer again with `compute`, and passes its gradients further back."""
        while self._steps:
            step = self._steps.pop()
            if step.gradients:
                _send_back(step.edges, self._input_gradients(step, compute))

    def _input_gradients(self, step: _Step, compute: Compute) -> list[torch.Tensor | None]:
        leaves = []

        def load(place: _OnDisk) -> torch.Tensor:
            leaves.append(self._load(place).requires_grad_())
            # The layer may change its input in place.
            return leaves[-1].clone()

        args, kwargs = _mapped((step.call.args, step.call.kwargs), load, _OnDisk)
        outputs = _floats_in(_products_of(Call(step.call.layer, args, kwargs), compute))
        reached = [place for place in step.gradients if outputs[place].requires_grad]
        if reached:
            gradients = [step.gradients[place] for place in reached]
            torch.autograd.backward([outputs[place] for place in reached], gradients)
        step.gradients.clear()
        return [leaf.grad for leaf in leaves]

    def _save(self, tensor: torch.Tensor) -> _OnDisk:
        place = _OnDisk(self._file.tell(), tensor.shape, tensor.dtype, tensor.device)
        self._file.write(tensor.detach().cpu().contiguous().numpy().data)
        return place

    def _load(self, place: _OnDisk) -> torch.Tensor:
        tensor = torch.empty(place.shape, dtype=place.dtype)
        self._file.seek(place.offset)
        self._file.readinto(tensor.numpy().data)  # type: ignore[attr-defined]
        return tensor.to(place.device)


def _send_back(edges: Sequence[GradientEdge], gradients: Sequence[torch.Tensor | None]) -> None:
    """Passes gradients through the model's own steps, up to the outputs of earlier layers."""
    pairs = [
        (edge, gradient) for edge, gradient in zip(edges, gradients, strict=True) if gradient is not None
    ]
    if pairs:
        # Several layers may take their inputs from one of those steps.
        torch.autograd.backward(*zip(*pairs, strict=True), retain_graph=True)


class _Tap(torch.autograd.Function):
    """Makes outputs that were computed without autograd collect their gradients."""

    @staticmethod
    def forward(
        context: Any, collected: dict[int, torch.Tensor], outputs: list[torch.Tensor], _anchor: torch.Tensor
    ) -> Any:
        context.collected = collected
        context.set_materialize_grads(value=False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        collected = context.collected
        for place, gradient in enumerate(gradients):
            if gradient is not None:
                collected[place] = collected[place] + gradient if place in collected else gradient
        return None, None, None


def _products_of(call: Call, compute: Compute) -> tuple[Any, list[dict[Any, Any]]]:
    """Gives the layer's result, and what it leaves for later layers, as Gemma 4's do with their keys."""
    shared = _shared_by(call)
    before = [dict(each) for each in shared]
    result = compute(call)
    additions = [
        {key: value for key, value in now.items() if earlier.get(key) is not value}
        for now, earlier in zip(shared, before, strict=True)
    ]
    return result, additions


def _shared_by(call: Call) -> list[MutableMapping[Any, Any]]:
    return [each for each in (*call.args, *call.kwargs.values()) if isinstance(each, MutableMapping)]


def _floats_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _mapped(value, found.append)
    return [tensor for tensor in found if tensor.is_floating_point()]


def _mapped(value: Any, change: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    """Copies nested tuples, lists and mappings, and changes each thing of that kind in them."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(_mapped(each, change, kind) for each in value)
    if isinstance(value, Mapping):
        result: Any = copy(value)
        for key, each in value.items():
            result[key] = _mapped(each, change, kind)
        return result
    return value
