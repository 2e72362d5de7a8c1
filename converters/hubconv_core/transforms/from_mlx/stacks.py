"""Turns MLX's stacks of experts, and the layers that it cuts up, back into the tensors of transformers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hubconv_core.blob import Extent
from hubconv_core.errors import HubconvError
from hubconv_core.models.mlx_types import Cut, Experts
from hubconv_core.source.weight_sets import MAX_TENSORS
from hubconv_core.tensor import MAX_EXPERTS, Tensor
from hubconv_core.tensor_views import Run, joined, reordered, stack_of, transposed
from hubconv_core.transforms.from_mlx.names import split_at


def unstacked(tensors: Mapping[str, Tensor], experts: Experts) -> tuple[list[Tensor], list[Tensor]]:
    """Gives the experts as transformers saves them, and the other tensors.

    A layer whose stacks do not fit together stays among the others, for the blueprint to refuse.
    """
    others = dict(tensors)
    restored: list[Tensor] = []
    modules = [f"{experts.stacked_module}.{each}" for each in experts.stacked_names if each]
    for start, kind, stacks in _together(tensors, modules):
        *gate_and_up, down = stacks
        if not _are_alike(gate_and_up) or not _is_stack(down, kind) or not _is_stack(stacks[0], kind):
            continue
        for stack in stacks:
            del others[stack.name]
        module = start + experts.module
        if experts.saved == "one_by_one":
            for stack, name in zip(stacks, filter(None, experts.names), strict=True):
                restored += _one_by_one(stack, module, f"{name}.{kind}")
        else:
            ending = "" if kind == "weight" else f"_{kind}"
            first = "gate_up_proj" if len(gate_and_up) == 2 else "up_proj"
            restored.append(_fused(f"{module}.{first}{ending}", gate_and_up, experts))
            restored.append(_fused(f"{module}.down_proj{ending}", [down], experts))
        if len(restored) > MAX_TENSORS:
            raise HubconvError(f"The experts make over {MAX_TENSORS:,} tensors.", "Check the source.")
    return restored, list(others.values())


def with_cut_joined(tensors: Mapping[str, Tensor], cut: Cut) -> dict[str, Tensor]:
    result = dict(tensors)
    for start, kind, pieces in _together(tensors, cut.pieces):
        # The rows are the first axis, or the second if the first counts heads.
        rows_axis = 1 if cut.heads else 0
        other_sides = {each.shape[:rows_axis] + each.shape[rows_axis + 1 :] for each in pieces}
        if len(other_sides) != 1 or not all(each.count and len(each.shape) > rows_axis for each in pieces):
            continue
        heads = pieces[0].shape[0] if cut.heads else 1
        if heads > MAX_EXPERTS:
            continue
        for piece in pieces:
            del result[piece.name]
        name = f"{start}{cut.module}.{kind}"
        shape = (heads * sum(each.shape[rows_axis] for each in pieces), *pieces[0].shape[rows_axis + 1 :])
        runs = [_share(piece, head, heads) for head in range(heads) for piece in pieces]
        result[name] = joined(name, shape, runs)
    return result


def _together(
    tensors: Mapping[str, Tensor], modules: Sequence[str]
) -> Iterator[tuple[str, str, list[Tensor]]]:
    """Finds each layer that has all these modules: the start of its names, `weight` or `bias`, and those."""
    for start, kind in filter(None, (split_at(name, modules[0]) for name in tensors)):
        names = [f"{start}{module}.{kind}" for module in modules]
        if kind in ("weight", "bias") and all(name in tensors for name in names):
            yield start, kind, [tensors[name] for name in names]


def _are_alike(stacks: Sequence[Tensor]) -> bool:
    return len({stack.shape for stack in stacks}) == 1


def _is_stack(stack: Tensor, kind: str) -> bool:
    return (
        len(stack.shape) == (3 if kind == "weight" else 2)
        and stack.count > 0
        and stack.shape[0] <= MAX_EXPERTS
    )


def _share(tensor: Tensor, number: int, count: int) -> Run:
    """Gives one of `count` equal runs of a tensor."""
    size = tensor.count // count
    return tensor, range(number * size, (number + 1) * size)


def _one_by_one(stack: Tensor, module: str, ending: str) -> Iterator[Tensor]:
    count = stack.shape[0]
    size = stack.extent.size // count
    for number in range(count):
        expert = joined(f"{module}.{number}.{ending}", stack.shape[1:], [_share(stack, number, count)])
        # With a place of its own, each decoded expert is converted in the order of the file.
        yield replace(expert, extent=Extent(stack.extent.blob, stack.extent.offset + number * size, size))


def _fused(name: str, stacks: Sequence[Tensor], experts: Experts) -> Tensor:
    count, height, *width = stacks[0].shape
    shape = (height * len(stacks), *width)
    each = [
        joined(name, shape, [_share(stack, number, count) for stack in stacks]) for number in range(count)
    ]
    if experts.saved == "interleaved" and len(stacks) == 2:
        alternating = np.arange(2 * height).reshape(2, height).T.ravel()
        each = [reordered(expert, expert.count // shape[0], alternating) for expert in each]
    if experts.saved != "fused" and width:
        each = [transposed(expert) for expert in each]
    return stack_of(name, each)
