"""A decoder's tensors under llama.cpp's names, with each layer's experts stacked."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import gguf

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.llama_cpp.architectures.base import Architecture
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.experts import MAX_EXPERTS
from hubconv_core.transforms.views import by_new_name, joined

_IN_BLOCK = re.compile(r"model\.layers\.(\d{1,4})\.(.+)")
_EXPERTS = re.compile(r"(?:\w+\.)?experts\.(?:(\d{1,4})\.)?(\w+)(?:\.weight)?")
_PROJECTIONS = {
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
}


def with_gguf_names(tensors: Mapping[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """The keys are transformers' names for a causal language model."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(kind, architecture.layers)
    named: list[tuple[str, Tensor]] = []
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    unknown = []
    for name, tensor in tensors.items():
        block = _IN_BLOCK.fullmatch(name)
        prefix, inner = (
            (f"blk.{block[1]}.", block[2]) if block and int(block[1]) < architecture.layers else ("", "")
        )
        experts = _EXPERTS.fullmatch(inner)
        if experts and experts[2] in _PROJECTIONS:
            stacked = f"{prefix}ffn_{_PROJECTIONS[experts[2]]}_exps.weight"
            if experts[1]:
                stacks[stacked][int(experts[1])] = tensor
            else:
                named.append((stacked, tensor))
        elif (
            experts
            and experts[2] == "gate_up_proj"
            and len(tensor.shape) == 3
            and 0 < tensor.shape[0] <= MAX_EXPERTS
        ):
            named += _gate_and_up(prefix, tensor)
        elif inner in architecture.renames:
            named.append((prefix + architecture.renames[inner], tensor))
        elif new_name := names.get_name(name, (".weight", ".bias")):
            named.append((new_name, tensor))
        elif not name.endswith("rotary_emb.inv_freq"):
            unknown.append(tensor.name)
    if unknown:
        raise HubconvError(
            f"llama.cpp's {architecture.name} has no place for {some_of(unknown)}.",
            "Convert the plain language model, or choose a target other than GGUF.",
        )
    return by_new_name([*named, *((name, _stacked(name, experts)) for name, experts in stacks.items())])


def _gate_and_up(prefix: str, fused: Tensor) -> Iterator[tuple[str, Tensor]]:
    experts, rows, columns = fused.shape
    size = rows // 2 * columns
    for half, role in enumerate(("gate", "up")):
        name = f"{prefix}ffn_{role}_exps.weight"
        runs = [(fused, range(number * size, (number + 1) * size)) for number in range(half, 2 * experts, 2)]
        yield name, joined(name, (experts, rows // 2, columns), runs)


def _stacked(name: str, experts: Mapping[int, Tensor]) -> Tensor:
    if max(experts) >= len(experts) or len({expert.shape for expert in experts.values()}) > 1:
        raise HubconvError(
            f"The experts of {name} are incomplete or differ in shape.", "Download the model again."
        )
    runs = [(experts[number], range(experts[number].count)) for number in range(len(experts))]
    return joined(name, (len(experts), *experts[0].shape), runs)
