"""The layers for multi-token prediction, which llama.cpp reads as further blocks and drafts tokens with.

DeepSeek and GLM save them as further blocks too. Qwen has them in a module of its own, `mtp`.
"""

import re
from collections.abc import Mapping

from hubconv_core.loaders.llama_cpp.architecture import Architecture
from hubconv_core.loaders.llama_cpp.name_table import inside, look_up
from hubconv_core.loaders.llama_cpp.own_tensors import OwnTensors
from hubconv_core.loaders.llama_cpp.tensor_names import with_changes, with_gguf_names
from hubconv_core.tensor import Tensor

_IN_MODULE = re.compile(r"layers\.(\d{1,2})\.(.+)")
# Every such layer mixes a token's embedding with the hidden state by this matrix.
_MIXING = "eh_proj.weight"


def take_prediction_layers(own: OwnTensors, architecture: Architecture) -> dict[str, Tensor]:
    """Removes them from `own`, and gives them under the names of further blocks in the body."""
    first = architecture.layers
    blocks = architecture.blocks
    taken = {}
    if f"{blocks}.{first}.{_MIXING}" in own.body:
        in_block = re.compile(rf"{blocks}\.(\d{{1,4}})\..+")
        further = [
            name for name in own.body if (found := in_block.fullmatch(name)) and int(found[1]) >= first
        ]
        taken = {name: own.body.pop(name) for name in further}
    for name, tensor in own.prediction.items():
        if found := _IN_MODULE.fullmatch(name):
            taken[f"{blocks}.{first + int(found[1])}.{found[2]}"] = tensor
        else:
            taken[f"{blocks}.{first}.mtp.{name}"] = tensor
    return taken


def prediction_tensors(
    further: Mapping[str, Tensor], usual: Mapping[str, Tensor], architecture: Architecture
) -> tuple[dict[str, Tensor], int]:
    """Gives the layers as llama.cpp reads them, and their number. The model runs without them too.

    So what cannot be written is left out, with a note. `usual` are the other tensors, under their GGUF names.
    """
    if not further:
        return {}, 0
    own_names = inside(f"{architecture.blocks}.*", architecture.prediction_names, "blk.*")
    names = {**architecture.known_names(), **own_names}
    further = architecture.prepared(further)
    cause = f"hubconv does not write them for {architecture.kind}"
    if own_names and all(look_up(name, names) for name in further):
        tensors = with_changes(with_gguf_names(further, names, architecture.kind).values(), architecture)
        if count := _count_whole_layers(tensors, usual, architecture.layers):
            return tensors, count
    if own_names:
        cause = "they are incomplete, or unlike those that llama.cpp runs"
    architecture.notes.append(f"The layers for multi-token prediction were left out, since {cause}.")
    return {}, 0


def _count_whole_layers(further: Mapping[str, Tensor], usual: Mapping[str, Tensor], first: int) -> int:
    """Counts the further blocks if each is whole, and otherwise gives 0."""
    # Such a block is built like the last usual one.
    last = f"blk.{first - 1}."
    needed = [name.removeprefix(last) for name in usual if name.startswith(last) and "indexer" not in name]
    needed += [f"nextn.{_MIXING}", "nextn.enorm.weight", "nextn.hnorm.weight"]
    count = len({name.split(".")[1] for name in further})
    are_whole = all(f"blk.{first + layer}.{name}" in further for layer in range(count) for name in needed)
    return count if are_whole else 0
