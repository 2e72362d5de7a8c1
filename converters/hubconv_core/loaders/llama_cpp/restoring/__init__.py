"""Turns a GGUF for llama.cpp back into the model that transformers would have saved.

Each model type that is written as the file's architecture is tried in turn. One fits only if its restored
config gives the file's keys again, and its restored tensors are those that transformers builds for it.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

from gguf import Keys

from hubconv_core.blob import Blob, MemoryBlob
from hubconv_core.errors import HubconvError, InvalidFile, some_of
from hubconv_core.loaders.llama_cpp.architecture import Architecture
from hubconv_core.loaders.llama_cpp.architectures import written_as
from hubconv_core.loaders.llama_cpp.restoring.config import restored_config
from hubconv_core.loaders.llama_cpp.restoring.sentence_files import dense_parts, sentence_files
from hubconv_core.loaders.llama_cpp.restoring.tensors import decoded, restored_tensors
from hubconv_core.loaders.llama_cpp.restoring.tokenizer import RestoredTokenizer
from hubconv_core.loaders.llama_cpp.stated import StoredModel
from hubconv_core.models.recognition import recognise
from hubconv_core.phrases import Phrase, as_flag
from hubconv_core.source.model import Model, Part
from hubconv_core.source.side_files import licences_of
from hubconv_core.tensor import Checkpoint

# Without their vision towers, these compute what the plain language models do.
_TEXT_ONLY = {"qwen2vl": "qwen2", "qwen3vl": "qwen3", "qwen3vlmoe": "qwen3moe"}
# llama.cpp's converter gives this architecture to the plain Mistral of a vision model too.
_ALSO_HOLDS = {"mistral3": "llama"}
_CONVERT_THE_ORIGINAL = Phrase("Convert the original model, or requantize this file with --to=gguf.")


def restored(model: Model) -> Model:
    try:
        return _restored(model)
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise InvalidFile(
            f"The keys of {model.primary_parts[0].weights.label} describe no model ({repr(error)[:200]}).",
            _CONVERT_THE_ORIGINAL,
        ) from error


def _restored(model: Model) -> Model:
    source = model.primary_parts[0]
    fields = source.weights.checkpoint.fields
    kind = source.weights.checkpoint.metadata.get(Keys.General.ARCHITECTURE, "")
    candidates = [*written_as(_TEXT_ONLY.get(kind, kind)), *written_as(_ALSO_HOLDS.get(kind, ""))]
    if not candidates:
        raise HubconvError(
            f"hubconv cannot turn a GGUF of the architecture {kind[:100] or 'that is not stated'} into a "
            "transformers model.",
            _CONVERT_THE_ORIGINAL,
        )
    source = replace(decoded(source), weights=replace(source.weights, name="model"))
    stored = StoredModel(Checkpoint(source.checkpoint.tensors, {}, fields), kind)
    tokenizer = RestoredTokenizer(fields, stored)
    part = _first_fit(source, stored, candidates, tokenizer.ids_for_config())
    files = tokenizer.files() | sentence_files(stored, part)
    notes = []
    if stored.get(Keys.LLM.NEXTN_PREDICT_LAYERS, 0):
        notes.append(
            "The layers for multi-token prediction were left out, since transformers does not load them."
        )
    if Keys.Rope.DIMENSION_SECTIONS in stored.keys:
        notes.append("The folder holds the language model alone, without a vision tower.")
    result = model.with_parts([part, *dense_parts(stored, part)], *notes)
    return replace(result, side_files=licences_of(model.side_files) | _in_memory(files))


def _first_fit(
    source: Part,
    stored: StoredModel,
    candidates: list[tuple[str, type[Architecture]]],
    token_ids: Mapping[str, object],
) -> Part:
    causes = []
    for model_type, kind in candidates:
        try:
            return _as_model_type(source, stored, model_type, kind, token_ids)
        except HubconvError as misfit:
            causes.append(f"As a {model_type}: {misfit.cause.worded(as_flag)}")
    raise HubconvError(
        f"{source.weights.label} fits no model that transformers builds. {' '.join(causes[:2])}",
        _CONVERT_THE_ORIGINAL,
    )


def _as_model_type(
    source: Part,
    stored: StoredModel,
    model_type: str,
    kind: type[Architecture],
    token_ids: Mapping[str, object],
) -> Part:
    config, architecture = restored_config(stored, model_type, kind, token_ids)
    tensors = restored_tensors(stored, architecture)
    checkpoint = Checkpoint(tensors, {"format": "pt"})
    part = replace(source, checkpoint=checkpoint, config=config, folder="", match=recognise(tensors, config))
    if part.differences.missing:
        raise HubconvError(f"It lacks {some_of(part.differences.missing)}.")
    if part.differences.misshapen:
        raise HubconvError(f"{part.differences.misshapen[0]}.")
    return part


def _in_memory(files: Mapping[str, bytes]) -> dict[str, Blob]:
    return {
        path: MemoryBlob(f"~{hashlib.sha256(content).hexdigest()}", memoryview(content))
        for path, content in files.items()
    }
