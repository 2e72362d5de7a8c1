"""Stacks a layer's experts to [experts, out, in] for each kind of matrix, however the source holds them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.models.blueprint import EXPERT_PIECES
from hubconv_core.models.mlx_types import Experts
from hubconv_core.tensor import MAX_EXPERTS, Tensor
from hubconv_core.tensor_views import joined
from hubconv_core.transforms.experts import are_transposed
from hubconv_core.transforms.to_mlx.axes import columns_as_rows, one_of_stack

_BIAS = "_bias"
_SAVE_AGAIN = "Load the model in transformers, and save it again with `save_pretrained`."


class ExpertNames:
    """Tells where a tensor of a layer's experts goes."""

    def __init__(self, experts: Experts) -> None:
        self.experts = experts
        module = rf"(.*\.){re.escape(experts.module)}\."
        matrices = "|".join(map(re.escape, filter(None, experts.names)))
        self.single = re.compile(rf"{module}([0-9]{{1,9}})\.({matrices})\.weight")
        self.fused = re.compile(rf"{module}({'|'.join(EXPERT_PIECES)})({_BIAS})?")

    def stacks_of(self, name: str) -> list[str]:
        """Names the stacks that the tensor goes into. There are none if it holds no expert."""
        if found := self.single.fullmatch(name):
            positions: Sequence[int] = [self.experts.names.index(found[3])]
        elif found := self.fused.fullmatch(name):
            positions = EXPERT_PIECES[found[2]]
        else:
            return []
        module = found[1] + self.experts.stacked_module
        kind = "bias" if name.endswith(_BIAS) else "weight"
        return [f"{module}.{self.experts.stacked_names[position]}.{kind}" for position in positions]


def with_stacked_experts(tensors: Mapping[str, Tensor], experts: Experts) -> Iterator[Tensor]:
    names = ExpertNames(experts)
    singles: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if found := names.single.fullmatch(name):
            (stack,) = names.stacks_of(name)
            singles[stack][int(found[2])] = tensor
        elif found := names.fused.fullmatch(name):
            _check_fit_each_other(tensors, found[1] + experts.module)
            is_transposed = are_transposed(name, tensors)
            stacks = names.stacks_of(name)
            alternates = experts.saved == "interleaved"
            yield from _unfused(tensor, stacks, is_transposed=is_transposed, alternates=alternates)
        else:
            yield tensor
    for stack, matrices in singles.items():
        yield _stack(stack, _in_order(stack, matrices))


def _check_fit_each_other(tensors: Mapping[str, Tensor], module: str) -> None:
    gate_up = tensors.get(f"{module}.gate_up_proj")
    down = tensors.get(f"{module}.down_proj")
    if not gate_up or not down or len(down.shape) != 3:
        return
    count, rows, columns = down.shape
    if gate_up.shape != (count, 2 * columns, rows) and not are_transposed(down.name, tensors):
        raise HubconvError(
            f"{gate_up.name} is {list(gate_up.shape)}, which does not fit its down_proj {list(down.shape)}.",
            _SAVE_AGAIN,
        )


def _unfused(
    fused: Tensor, stacks: Sequence[str], *, is_transposed: bool, alternates: bool
) -> Iterator[Tensor]:
    """Cuts fused experts, or their biases, into a stack for each kind of matrix."""
    is_bias = fused.name.endswith(_BIAS)
    if len(fused.shape) != (2 if is_bias else 3) or not fused.count or fused.shape[0] > MAX_EXPERTS:
        raise HubconvError(f"{fused.name} is {list(fused.shape)}, which holds no experts.", _SAVE_AGAIN)
    # A bias is cut as a transposed matrix of one row is.
    shape = (1, fused.shape[1]) if is_bias else fused.shape[1:]
    by_columns = is_bias or is_transposed
    outputs = shape[1] if by_columns else shape[0]
    if outputs % len(stacks):
        raise HubconvError(f"{fused.name} is {list(fused.shape)}, which has no equal halves.", _SAVE_AGAIN)
    size = outputs // len(stacks)
    for position, name in enumerate(stacks):
        own = (
            range(position, outputs, len(stacks))
            if alternates
            else range(position * size, (position + 1) * size)
        )
        matrices = []
        for expert in range(fused.shape[0]):
            if by_columns:
                matrices.append(columns_as_rows(one_of_stack(fused, expert, shape), own))
            else:
                matrices.append(one_of_stack(fused, expert * len(stacks) + position, (size, shape[1])))
        yield _stack(name, matrices, (size,) if is_bias else None)


def _in_order(stack: str, matrices: Mapping[int, Tensor]) -> list[Tensor]:
    if missing := [str(number) for number in range(len(matrices)) if number not in matrices]:
        raise HubconvError(f"{stack} lacks the matrix of expert {some_of(missing)}.", _SAVE_AGAIN)
    if len({matrix.shape for matrix in matrices.values()}) > 1:
        raise HubconvError(f"The experts of {stack} differ in shape, so MLX cannot stack them.", _SAVE_AGAIN)
    return [matrices[number] for number in range(len(matrices))]


def _stack(name: str, matrices: Sequence[Tensor], shape: tuple[int, ...] | None = None) -> Tensor:
    runs = [(matrix, range(matrix.count)) for matrix in matrices]
    return joined(name, (len(matrices), *(shape or matrices[0].shape)), runs)
