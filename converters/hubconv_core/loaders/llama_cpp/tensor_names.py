"""A decoder's tensors under llama.cpp's names, with each layer's experts stacked."""

import re
from collections import defaultdict
from collections.abc import Mapping

import gguf

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.loaders.llama_cpp.architecture import Architecture
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import by_new_name, joined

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
    """Renames tensors that have transformers' names for a causal language model."""
    names = gguf.get_tensor_name_map(architecture.kind, architecture.layers)
    in_block = re.compile(rf"{architecture.body}\.{architecture.blocks}\.(\d{{1,4}})\.(.+)")
    pieces = (piece for name, tensor in tensors.items() for piece in architecture.split(name, tensor))
    named: list[tuple[str, Tensor]] = []
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    unknown = []
    for name, tensor in pieces:
        prefix = inner = ""
        if (block := in_block.fullmatch(name)) and int(block[1]) < architecture.layers:
            prefix = f"blk.{block[1]}."
            inner = block[2]
        experts = _EXPERTS.fullmatch(inner)
        if experts and experts[2] in _PROJECTIONS:
            stacked = f"{prefix}ffn_{_PROJECTIONS[experts[2]]}_exps.weight"
            if experts[1]:
                stacks[stacked][int(experts[1])] = tensor
            else:
                named.append((stacked, tensor))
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


def _stacked(name: str, experts: Mapping[int, Tensor]) -> Tensor:
    if max(experts) >= len(experts) or len({expert.shape for expert in experts.values()}) > 1:
        raise HubconvError(
            f"The experts of {name} are incomplete or differ in shape.", "Download the model again."
        )
    runs = [(experts[number], range(experts[number].count)) for number in range(len(experts))]
    return joined(name, (len(experts), *experts[0].shape), runs)
