"""The language model of a source, as the main GGUF holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hubconv_core.blob import Blob
from hubconv_core.loaders.llama_cpp.architecture import Architecture
from hubconv_core.loaders.llama_cpp.checkpoint import language_model_checkpoint
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.pooling import pooling_keys
from hubconv_core.loaders.llama_cpp.tokenizer.keys import TOKENIZER_FILES
from hubconv_core.source.model import Model, Part
from hubconv_core.source.tokenizer_files import tokenizer_files
from hubconv_core.tensor import Checkpoint


@dataclass(frozen=True)
class Backbone:
    checkpoint: Checkpoint
    notes: Sequence[str]
    # The source's tensors that are no part of it, such as those of a vision tower.
    left_out: Sequence[str]


def backbone_of(model: Model, part: Part, kind: type[Architecture]) -> Backbone:
    architecture = kind.from_config(ModelConfig(part.config))
    pooling = pooling_keys(model.side_files)
    tensors = architecture.own_tensors(_without_ignored_biases(part), needs_head=not pooling)
    checkpoint = language_model_checkpoint(tensors, architecture, _with_tokenizer(model, part), pooling)
    return Backbone(checkpoint, architecture.notes, architecture.left_out)


def _with_tokenizer(model: Model, part: Part) -> Mapping[str, Blob]:
    """Gives the model's side files, with the tokenizer that a pipeline keeps in another folder."""
    if any(name in model.side_files for name in TOKENIZER_FILES):
        return model.side_files
    return {**model.side_files, **tokenizer_files(part.weights, TOKENIZER_FILES)}


def _without_ignored_biases(part: Part) -> Part:
    """Drops the biases that the config turns off. transformers ignores them, and llama.cpp would add them."""
    ignored = {name for name in part.differences.unused if name.endswith(".bias")}
    placed = ignored.difference(part.placement.unplaced) if part.placement else set()
    if not placed:
        return part
    return part.with_tensors(
        {name: each for name, each in part.checkpoint.tensors.items() if name not in placed}
    )
