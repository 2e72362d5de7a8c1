"""The transform from a transformers model to llama.cpp's language model and its companions."""

from collections.abc import Mapping
from dataclasses import replace

from hubconv_core.blob import Blob
from hubconv_core.loaders.llama_cpp.architectures import architecture_for, known_architecture
from hubconv_core.loaders.llama_cpp.checkpoint import language_model_checkpoint
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.pooling import pooling_keys
from hubconv_core.loaders.llama_cpp.tokenizer.keys import TOKENIZER_FILES
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model, Part, refuse_quantized
from hubconv_core.source.tokenizer_files import tokenizer_files
from hubconv_core.tables.containers import Container

# What `--component` calls the language model, where it has companions.
BACKBONE = "backbone"
_AS_TEXT_ENCODER = Phrase("For a text encoder in ComfyUI, add --for=comfyui.")


def is_only_a_text_encoder(part: Part) -> bool:
    """Tells whether it is a pipeline's text encoder that hubconv cannot write for llama.cpp, such as T5."""
    if not part.family.comfyui_text_encoder or "text_encoder" not in part.weights.folder:
        return False
    return part.is_transformers and known_architecture(ModelConfig(part.config)) is None


def as_llama_cpp_model(model: Model) -> Model:
    part = model.parts[0]
    if part.weights.container is Container.GGUF:
        # Its keys carry over unchanged, so any architecture can be requantized.
        checkpoint = replace(part.checkpoint, fields=part.weights.checkpoint.fields)
        return model.with_parts([replace(part, checkpoint=checkpoint)])
    refuse_quantized(part)
    config = ModelConfig(part.config)
    remedies = [_AS_TEXT_ENCODER] if part.family.comfyui_text_encoder else []
    kind = architecture_for(config, *remedies)
    chosen = model.chosen_gguf_component
    result = model.with_parts([])
    if chosen in (None, BACKBONE):
        architecture = kind.from_config(config)
        pooling = pooling_keys(model.side_files)
        tensors = architecture.own_tensors(_without_ignored_biases(part), needs_head=not pooling)
        checkpoint = language_model_checkpoint(tensors, architecture, _with_tokenizer(model, part), pooling)
        result = model.with_parts([replace(part, checkpoint=checkpoint)], *architecture.notes)
    companions = {
        companion.name: replace(part, checkpoint=companion.build(part, model))
        for companion in kind.companions
        if chosen in (None, companion.name)
    }
    return replace(result, companions=companions)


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
