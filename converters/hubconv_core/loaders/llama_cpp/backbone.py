"""The language model of a source, as the main GGUF holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.loaders.llama_cpp.architecture import Architecture
from hubconv_core.loaders.llama_cpp.checkpoint import EMBEDDING, body_tensors, language_model_checkpoint
from hubconv_core.loaders.llama_cpp.heads import head_of
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.own_tensors import own_tensors
from hubconv_core.loaders.llama_cpp.prediction_layers import prediction_tensors, take_prediction_layers
from hubconv_core.loaders.llama_cpp.tokenizer.keys import TOKENIZER_FILES, GgufTokenizer, no_tokenizer
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model, Part
from hubconv_core.source.tokenizer_files import tokenizer_files
from hubconv_core.tensor import Checkpoint, Tensor

AS_TEXT_ENCODER = Phrase("For a text encoder in ComfyUI, add --for=comfyui.")
_SECTIONS_OF_MULTIMODAL_MODELS = {"text_config", "vision_config"}
_DRAFTING = (
    "Given `--spec-type draft-mtp`, a recent llama.cpp drafts tokens with the multi-token prediction layers."
)
_DRAFTING_FROM_OWN_FILE = (
    f"{_DRAFTING} They are in the file that starts with `mtp-`, which `--model-draft` names."
)


@dataclass(frozen=True)
class Backbone:
    checkpoint: Checkpoint
    notes: Sequence[str]
    # The source's tensors that are no part of it, such as those of a vision tower.
    left_out: Sequence[str]
    # The layers for multi-token prediction with the embedding and head, if they go in a file of their own.
    draft: Checkpoint | None = None


def backbone_of(model: Model, part: Part, kind: type[Architecture]) -> Backbone:
    architecture = kind.from_config(ModelConfig(part.config))
    own = own_tensors(_without_ignored_biases(part).checkpoint.tensors, architecture)
    left_out = [] if kind.companions else own.others
    if left_out and _SECTIONS_OF_MULTIMODAL_MODELS.isdisjoint(part.config):
        raise HubconvError(
            f"{part.weights.label} holds {some_of(left_out)}, which a language model in llama.cpp "
            "has no place for.",
            "Choose a target other than GGUF.",
        )
    further = take_prediction_layers(own, architecture)
    tensors = body_tensors(own.body, architecture)
    predicting, count = prediction_tensors(further, tensors, architecture)
    embedding = tensors[EMBEDDING]
    files = _with_tokenizer(model, part)
    if part.family.comfyui_text_encoder and files.keys().isdisjoint(TOKENIZER_FILES):
        raise no_tokenizer(AS_TEXT_ENCODER)
    tokenizer = GgufTokenizer(files, architecture.settings.values, kind.tokenizer_rules, embedding.shape[0])
    head = head_of(model, part, architecture, own.head, embedding, tokenizer.ids)
    tensors |= head.tensors
    vocabulary = tokenizer.keys(head.templates)

    def checkpoint_of(chosen: Mapping[str, Tensor], prediction_layers: int) -> Checkpoint:
        described = architecture.with_prediction_layers(prediction_layers)
        return language_model_checkpoint(chosen, described, head.keys, vocabulary)

    notes = list(dict.fromkeys([*architecture.notes, *head.notes, *tokenizer.notes]))
    if predicting:
        notes.append(_DRAFTING_FROM_OWN_FILE if kind.predicts_in_own_file else _DRAFTING)
    if not predicting or not kind.predicts_in_own_file:
        return Backbone(checkpoint_of(tensors | predicting, count), notes, left_out)
    outside_blocks = {name: tensor for name, tensor in tensors.items() if not name.startswith("blk.")}
    draft = checkpoint_of(outside_blocks | predicting, count)
    return Backbone(checkpoint_of(tensors, 0), notes, left_out, draft)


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
