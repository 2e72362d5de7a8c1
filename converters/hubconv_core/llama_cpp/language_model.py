"""A transformers language model as the tensors and keys of its GGUF. No weights are read."""

import re
from collections.abc import Mapping
from dataclasses import replace

from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import gguf
from hubconv_core.llama_cpp.architectures import ARCHITECTURES
from hubconv_core.llama_cpp.architectures.base import Architecture, check_length
from hubconv_core.llama_cpp.settings import Settings
from hubconv_core.llama_cpp.tensor_names import with_gguf_names
from hubconv_core.llama_cpp.tokenizer import tokenizer_keys
from hubconv_core.source.model import Part
from hubconv_core.tensor import Checkpoint, Tensor

_EMBEDDING = re.compile(r"((?:(?:model|language_model|text_model)\.)*)embed_tokens\.weight")
_HEAD = re.compile(r"((model|language_model)\.)*(lm_head\.\w+)")


def as_language_model(part: Part, files: Mapping[str, Blob]) -> tuple[Part, list[str]]:
    """With notes for the user."""
    outer = Settings(part.config)
    is_multimodal = "text_config" in outer.values
    architecture = _architecture(outer)
    tensors, others = _decoder_tensors(part.checkpoint.tensors)
    unexplained = [name for name in others if not name.startswith("mtp.")]
    if unexplained and not is_multimodal:
        raise HubconvError(
            f"{part.weights.label} holds {some_of(unexplained)}, which a language model in llama.cpp has no "
            "place for.",
            "Choose a target other than GGUF.",
        )
    tied = any(settings.values.get("tie_word_embeddings") for settings in (outer, architecture.settings))
    if "lm_head.weight" not in tensors and not tied:
        raise HubconvError(
            f"{part.weights.label} has no lm_head, and its embeddings are not tied, so it cannot predict "
            "tokens.",
            "Convert the model that was saved for text generation.",
        )
    checkpoint, notes = decoder_checkpoint(tensors, architecture, files)
    if others:
        left_out = dict.fromkeys(name.removeprefix("model.").partition(".")[0] for name in others)
        notes.append(f"Only the language model was converted, without {some_of(left_out, 6)}.")
    return replace(part, checkpoint=checkpoint), notes


def decoder_checkpoint(
    source: Mapping[str, Tensor], architecture: Architecture, files: Mapping[str, Blob] | None
) -> tuple[Checkpoint, list[str]]:
    """`files` hold the tokenizer, if the model has one."""
    keys = architecture.keys()
    named = with_gguf_names(source, architecture)
    _check_complete(named, architecture, keys.get("expert_count"))
    tensors = [*map(architecture.adapt, named.values()), *architecture.extra_tensors()]
    rows = keys["vocab_size"] = named["token_embd.weight"].shape[0]
    vocabulary, notes = (
        ({"tokenizer.ggml.model": "none"}, []) if files is None else tokenizer_keys(files, architecture, rows)
    )
    fields: dict[str, gguf.Value] = {
        "general.architecture": architecture.name,
        "general.type": "model",
        **{f"{architecture.name}.{key}": value for key, value in keys.items()},
        **vocabulary,
    }
    checkpoint = Checkpoint({tensor.name: tensor for tensor in tensors}, {}, gguf.fields_of(fields))
    return checkpoint, [*architecture.notes, *notes]


def _architecture(outer: Settings) -> Architecture:
    settings = outer.section("text_config") if "text_config" in outer.values else outer
    model_type = str(settings.values.get("model_type", outer.values.get("model_type")))
    if kind := ARCHITECTURES.get(model_type.removesuffix("_text")):
        return kind(settings)
    raise HubconvError(
        f"hubconv cannot write the model type {model_type[:100]} as GGUF. It writes: "
        f"{', '.join(ARCHITECTURES)}.",
        "For another, make an F16 GGUF with llama.cpp's converter; hubconv can quantize that.",
    )


def _decoder_tensors(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """Those of the language model, as if it had been saved alone, and the names of the rest."""
    prefix = next((found[1] for name in tensors if (found := _EMBEDDING.fullmatch(name))), "model.")
    inside, others = {}, []
    for name, tensor in tensors.items():
        if head := _HEAD.fullmatch(name):
            inside[head[3]] = tensor
        elif name.startswith(prefix) and not re.match(r"(mtp|vis(ion|ual)\w*)\.", name.removeprefix(prefix)):
            inside[f"model.{name.removeprefix(prefix)}"] = tensor
        else:
            others.append(name)
    return inside, others


def _check_complete(tensors: Mapping[str, Tensor], architecture: Architecture, experts: object) -> None:
    projections = [f"ffn_{role}{'_exps' if experts else ''}" for role in ("gate", "up", "down")]
    needed = [
        f"blk.{layer}.{role}.weight"
        for layer in range(architecture.layers)
        for role in ("attn_norm", *projections)
    ]
    if missing := [name for name in ("token_embd.weight", *needed) if name not in tensors]:
        raise HubconvError(
            f"The source has nothing for {some_of(missing)}, which config.json implies.", "Download it again."
        )
    check_length(tensors["token_embd.weight"], -1, architecture.width)
    for name in needed:
        if isinstance(experts, int) and "_exps" in name:
            check_length(tensors[name], 0, experts)
