"""Splits fused 3-D experts into one matrix each, the only form whose scales loaders apply."""

import itertools
from collections.abc import Mapping, Sequence

from hubconv_core.models.blueprint import EXPERT_PIECES
from hubconv_core.tensor import MAX_EXPERTS, Spec, Tensor
from hubconv_core.tensor_views import joined, stack_of, transposed


def split_experts(fused: Tensor, gate_up_down: Sequence[str], *, is_transposed: bool = False) -> list[Tensor]:
    """Cuts [experts, rows, columns] into matrices named `experts.N.NAME.weight`.

    It gives nothing for a tensor of another form.
    """
    module, _, kind = fused.name.rpartition(".")
    if kind not in EXPERT_PIECES or len(fused.shape) != 3 or fused.count == 0 or fused.shape[0] > MAX_EXPERTS:
        return []
    projections = [gate_up_down[position] for position in EXPERT_PIECES[kind]]
    experts, *matrix = fused.shape
    rows, columns = reversed(matrix) if is_transposed else matrix
    if rows % len(projections):
        return []
    shape = (rows // len(projections), columns)
    count = shape[0] * columns
    pieces = []
    for expert in range(experts):
        whole = fused
        start = expert * rows * columns
        if is_transposed:
            whole = transposed(
                joined(fused.name, (columns, rows), [(fused, range(start, start + rows * columns))])
            )
            start = 0
        for number, name in enumerate(projections):
            run = range(start + number * count, start + (number + 1) * count)
            pieces.append(joined(f"{module}.{expert}.{name}.weight", shape, [(whole, run)]))
    return pieces


def are_transposed(fused_name: str, tensors: Mapping[str, Spec]) -> bool:
    """Tells by their shapes whether fused experts are [experts, in, out]. Both forms are published."""
    module = fused_name.rpartition(".")[0]
    gate_up = tensors.get(f"{module}.gate_up_proj")
    down = tensors.get(f"{module}.down_proj")
    if gate_up is None or down is None or len(down.shape) != 3:
        return False
    count, rows, columns = down.shape
    return gate_up.shape == (count, columns, 2 * rows)


def with_transposed_stacks(tensors: Mapping[str, Tensor], gate_up_down: Sequence[str]) -> dict[str, Tensor]:
    """Joins each layer's experts into [experts, in, out]. A layer that lacks a matrix stays as it is."""
    result = dict(tensors)
    first_ending = f".0.{gate_up_down[-1]}.weight"
    for module in [name.removesuffix(first_ending) for name in tensors if name.endswith(first_ending)]:
        count = next(n for n in itertools.count() if f"{module}.{n}.{gate_up_down[-1]}.weight" not in tensors)
        for kind in ("gate_up_proj", "down_proj"):
            projections = [gate_up_down[position] for position in EXPERT_PIECES[kind]]
            names = [[f"{module}.{expert}.{each}.weight" for each in projections] for expert in range(count)]
            shapes = {tensors[name].shape if name in tensors else () for own in names for name in own}
            if len(shapes) == 1 and len(min(shapes)) == 2 and 0 not in min(shapes):
                experts = [[result.pop(name) for name in own] for own in names]
                result[f"{module}.{kind}"] = _transposed_stack(f"{module}.{kind}", experts)
    return result


def _transposed_stack(name: str, experts: Sequence[Sequence[Tensor]]) -> Tensor:
    rows, columns = experts[0][0].shape
    rows *= len(experts[0])
    matrices = [joined(name, (rows, columns), [(each, range(each.count)) for each in own]) for own in experts]
    return stack_of(name, [transposed(matrix) for matrix in matrices])
