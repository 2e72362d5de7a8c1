"""Splits fused 3-D experts into one matrix each, the only form whose scales loaders apply."""

from collections.abc import Sequence

from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import joined

MAX_EXPERTS = 4096


def split_experts(fused: Tensor, gate_up_down: Sequence[str]) -> list[Tensor]:
    """Cuts [experts, rows, columns] into matrices named `experts.N.NAME.weight`.

    It gives nothing for a tensor of another form.
    """
    module, _, kind = fused.name.rpartition(".")
    projections = {"gate_up_proj": gate_up_down[:2], "down_proj": gate_up_down[2:]}.get(kind)
    if not projections or len(fused.shape) != 3 or fused.count == 0:
        return []
    experts, rows, columns = fused.shape
    if rows % len(projections) or experts > MAX_EXPERTS:
        return []
    shape = (rows // len(projections), columns)
    count = shape[0] * columns
    names = [f"{module}.{expert}.{name}.weight" for expert in range(experts) for name in projections]
    return [
        joined(name, shape, [(fused, range(number * count, (number + 1) * count))])
        for number, name in enumerate(names)
    ]
