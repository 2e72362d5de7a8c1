"""What comes after a model's last block: a head that predicts tokens, a pooling, or a head that scores."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from gguf import Keys, PoolingType

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.llama_cpp.architecture import Architecture, Head
from hubconv_core.loaders.llama_cpp.changes import check_length
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig, unsupported
from hubconv_core.loaders.llama_cpp.sentence_layers import (
    dense_layers,
    module_settings,
    notes_on_input,
    pooling_keys,
)
from hubconv_core.loaders.llama_cpp.stated import ModelKeys
from hubconv_core.loaders.llama_cpp.tensor_names import no_place_for, with_gguf_names
from hubconv_core.models.placement import class_in
from hubconv_core.source.model import Model, Part
from hubconv_core.source.sentence_models import SentenceModule, sentence_modules
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import constant, some_rows, stacked

OUTPUT = "output.weight"
SCORES = "cls.output.weight"
_RERANKER = re.compile("re-?rank", re.IGNORECASE)
_EMBEDDER = re.compile("embed", re.IGNORECASE)
_ANSWERS = ["yes", "no"]
_MAX_LABELS = 100_000


@dataclass
class ModelHead:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    keys: ModelKeys = field(default_factory=dict)
    # Further chat templates, by name.
    templates: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def head_of(
    model: Model,
    part: Part,
    architecture: Architecture,
    saved: Mapping[str, Tensor],
    embedding: Tensor,
    token_ids: Mapping[str, int],
) -> ModelHead:
    """Gives the head that the source's class and side files call for. `saved` are its tensors."""
    names = {**architecture.head_names, **architecture.classifier_names}
    tensors = with_gguf_names(saved, names, architecture.kind)
    if class_in(part.config).endswith("ForSequenceClassification") and SCORES in tensors:
        return _classifier(tensors, ModelConfig(part.config), architecture)
    if SCORES in tensors:
        # Such a head scores each token, or each of several choices.
        raise no_place_for([name for name in saved if names[name] == SCORES], architecture.kind)
    modules = sentence_modules(model.side_files)
    answers = _answer_tokens(model, modules, architecture, token_ids)
    embeds = len(modules) > 1 and not answers
    if OUTPUT not in tensors and not embeds and architecture.head is not Head.NONE:
        _check_is_tied(part, architecture)
    head = ModelHead(_predicting_tensors(tensors, embedding, part, architecture))
    if answers:
        _rank_by_answers(head, tensors.get(OUTPUT, embedding), answers, architecture)
    elif embeds:
        head.keys = pooling_keys(modules, model.side_files)
        dense_tensors, dense_keys = dense_layers(modules, model, architecture)
        head.tensors |= dense_tensors
        head.keys |= dense_keys
        head.notes += notes_on_input(model.side_files)
    elif architecture.head is Head.NONE:
        head.keys = {Keys.LLM.POOLING_TYPE: int(PoolingType.MEAN)}
        head.notes.append(
            "The source states no pooling, so a text's embedding is the mean of its tokens', as in "
            "sentence-transformers. llama.cpp's `--pooling` chooses another."
        )
    elif _EMBEDDER.search(model.short_name):
        head.notes.append(
            "The source has no modules.json, so the file states no pooling. If it is an embedding model, run "
            "llama.cpp with the `--pooling` that its authors name, which for a decoder is usually `last`."
        )
    return head


def _is_tied(part: Part, architecture: Architecture) -> bool:
    return bool(
        part.config.get("tie_word_embeddings") or architecture.settings.values.get("tie_word_embeddings")
    )


def _check_is_tied(part: Part, architecture: Architecture) -> None:
    if not _is_tied(part, architecture):
        name = next(iter(architecture.head_names)).removesuffix(".weight")
        raise HubconvError(
            f"{part.weights.label} has no {name}, and its embeddings are not tied, so it cannot "
            "predict tokens.",
            "Convert the model that was saved for text generation.",
        )


def _predicting_tensors(
    tensors: Mapping[str, Tensor], embedding: Tensor, part: Part, architecture: Architecture
) -> dict[str, Tensor]:
    own = {name: tensor for name, tensor in tensors.items() if name.startswith("output.")}
    if architecture.head is Head.EMBEDDING and own and not _is_tied(part, architecture):
        raise unsupported("tie_word_embeddings = False")
    if architecture.head in (Head.NONE, Head.EMBEDDING):
        return {}
    if architecture.head is Head.OWN:
        own.setdefault(OUTPUT, replace(embedding, name=OUTPUT))
    return own


def _answer_tokens(
    model: Model, modules: Sequence[SentenceModule], architecture: Architecture, token_ids: Mapping[str, int]
) -> list[int]:
    """Gives the tokens for yes and no, if it is a decoder that reranks by answering with one of them."""
    if not architecture.rerank_template:
        return []
    if [module.kind for module in modules[1:]] == ["LogitScore"]:
        settings = ModelConfig(module_settings(modules[1], model.side_files))
        return [settings.count(key, least=0) for key in ("true_token_id", "false_token_id")]
    # Nothing else in the first releases of these rerankers tells them from a chat model.
    if len(modules) < 2 and _RERANKER.search(model.short_name) and token_ids.keys() >= set(_ANSWERS):
        return [token_ids[answer] for answer in _ANSWERS]
    return []


def _rank_by_answers(
    head: ModelHead, output: Tensor, answers: Sequence[int], architecture: Architecture
) -> None:
    if max(answers) >= output.shape[0]:
        raise HubconvError("The reranker's answers are not among its tokens.", "Download it again.")
    head.tensors[SCORES] = stacked(
        SCORES, [some_rows(SCORES, output, range(row, row + 1)) for row in answers]
    )
    head.keys = {Keys.LLM.POOLING_TYPE: int(PoolingType.RANK), Keys.Classifier.OUTPUT_LABELS: _ANSWERS}
    head.templates = {"rerank": architecture.rerank_template}
    head.notes.append("It was written as a reranker, whose score is the probability of the answer yes.")


def _classifier(tensors: Mapping[str, Tensor], config: ModelConfig, architecture: Architecture) -> ModelHead:
    for key, value in architecture.classifier_assumes.items():
        architecture.settings.require(key, value)
    head = ModelHead({name: tensor for name, tensor in tensors.items() if name.startswith("cls.")})
    if missing := [
        name
        for name in architecture.classifier_names.values()
        if name.endswith(".weight") and name not in tensors
    ]:
        raise HubconvError(f"The source has nothing for the classifier's {missing[0]}.", "Download it again.")
    scores = tensors[SCORES]
    check_length(scores, -1, architecture.width)
    stated = config.section("id2label").values
    labels = [
        str(stated.get(str(number), f"LABEL_{number}")) for number in range(min(scores.shape[0], _MAX_LABELS))
    ]
    check_length(scores, 0, len(labels))
    if architecture.rerank_template and len(labels) == 1:
        # llama.cpp takes the softmax of a decoder's scores. With a second score of 0, that is the sigmoid.
        head.tensors[SCORES] = stacked(SCORES, [scores, constant(SCORES, np.zeros((1, architecture.width)))])
        head.templates = {"rerank": architecture.rerank_template}
        labels = _ANSWERS
    head.keys = {Keys.LLM.POOLING_TYPE: int(PoolingType.RANK), Keys.Classifier.OUTPUT_LABELS: labels}
    if architecture.keys().get(Keys.Tokenizer.TOKEN_TYPE_COUNT, 1) != 1:
        head.notes.append(
            "The original marks the second text of a pair by its token type, and llama.cpp gives every token "
            "the first type. So its scores for pairs differ from the original's, and so may its order of "
            "texts that are about equally relevant or irrelevant."
        )
    return head
