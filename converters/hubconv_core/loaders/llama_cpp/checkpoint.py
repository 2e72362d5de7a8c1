"""A language model as the tensors and keys of its GGUF. No weights are read."""

from collections.abc import Iterable, Mapping

from gguf import GGUFType, Keys

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import gguf
from hubconv_core.loaders.llama_cpp.architecture import Architecture
from hubconv_core.loaders.llama_cpp.changes import check_length
from hubconv_core.loaders.llama_cpp.stated import ModelKeys
from hubconv_core.loaders.llama_cpp.tensor_names import no_place_for, with_changes, with_gguf_names
from hubconv_core.tensor import Checkpoint, Tensor

EMBEDDING = "token_embd.weight"


def body_tensors(saved: Mapping[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """Gives all tensors below the head as llama.cpp reads them."""
    named = with_gguf_names(architecture.prepared(saved), architecture.known_names(), architecture.kind)
    _check_block_numbers(named, saved, architecture)
    tensors = with_changes(named.values(), architecture)
    _check_against_keys(tensors, architecture)
    return tensors | {tensor.name: tensor for tensor in architecture.extra_tensors()}


def language_model_checkpoint(
    tensors: Mapping[str, Tensor],
    architecture: Architecture,
    further_keys: ModelKeys,
    vocabulary: Mapping[str, gguf.Value],
) -> Checkpoint:
    keys = architecture.keys() | further_keys | {Keys.LLM.VOCAB_SIZE: tensors[EMBEDDING].shape[0]}
    fields = {
        Keys.General.ARCHITECTURE: architecture.kind,
        Keys.General.TYPE: GGUFType.MODEL,
        **{key.format(arch=architecture.kind): value for key, value in keys.items()},
        **vocabulary,
    }
    return Checkpoint(tensors, {}, gguf.fields_of(fields))


def _check_block_numbers(
    named: Iterable[str], saved: Mapping[str, Tensor], architecture: Architecture
) -> None:
    numbers = {int(name.split(".")[1]) for name in named if name.startswith("blk.")}
    beyond = tuple(f"{architecture.blocks}.{number}." for number in numbers if number >= architecture.layers)
    if beyond:
        names = [tensor.name for name, tensor in saved.items() if name.startswith(beyond)]
        raise no_place_for(names, architecture.kind)


def _check_against_keys(tensors: Mapping[str, Tensor], architecture: Architecture) -> None:
    experts = architecture.keys().get(Keys.LLM.EXPERT_COUNT)
    if missing := [name for name in (EMBEDDING, *architecture.required_tensors()) if name not in tensors]:
        raise HubconvError(
            f"The source has nothing for {some_of(missing)}, which config.json implies.", "Download it again."
        )
    check_length(tensors[EMBEDDING], -1, architecture.width)
    for name, tensor in tensors.items():
        if name.endswith("_exps.weight"):
            check_length(tensor, 0, experts if isinstance(experts, int) else 0)
