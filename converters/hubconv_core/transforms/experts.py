"""Splits fused 3-D experts into one matrix each, the only form whose scales loaders apply."""

from collections.abc import Sequence

from hubconv_core.models.blueprint import EXPERT_PIECES
from hubconv_core.tensor import MAX_EXPERTS, Tensor
from hubconv_core.tensor_views import joined, transposed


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
