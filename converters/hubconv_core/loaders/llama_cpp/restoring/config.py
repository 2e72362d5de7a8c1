"""The config.json of a model, from the keys of its GGUF."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import Keys, PoolingType

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.loaders.llama_cpp.architecture import Architecture, Head
from hubconv_core.loaders.llama_cpp.checkpoint import EMBEDDING
from hubconv_core.loaders.llama_cpp.heads import OUTPUT, SCORES
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.stated import Settings, StoredModel
from hubconv_core.models.catalogue import catalogued
from hubconv_core.tables.schemes import BF16, FP16, FP32

# A file may have these with any value. They describe what is restored elsewhere, or llama.cpp's converter
# writes them for architectures that do not read them.
_WITHOUT_EFFECT = {
    Keys.LLM.VOCAB_SIZE,
    Keys.LLM.POOLING_TYPE,
    Keys.LLM.EMBEDDING_LENGTH_OUT,
    Keys.Classifier.OUTPUT_LABELS,
    *(f"{{arch}}.dense_{number}_feat_{side}" for number in (2, 3) for side in ("in", "out")),
    Keys.LLM.NUM_DEEPSTACK_LAYERS,
    Keys.Rope.DIMENSION_SECTIONS,
}
_PREDICTING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def restored_config(
    stored: StoredModel, model_type: str, kind: type[Architecture], token_ids: Mapping[str, object]
) -> tuple[Settings, Architecture]:
    """Gives the config for a model of this type, and raises if that would not be written as the same GGUF."""
    stored.forget_reads()
    settings = {**token_ids, **kind.restored_settings(stored)}
    settings["vocab_size"] = stored.tensors[EMBEDDING].shape[0]
    settings["tie_word_embeddings"] = OUTPUT not in stored.tensors
    if is_classifier(stored):
        settings |= {**kind.classifier_assumes, **_labels(stored)}
    if catalogued(f"{model_type}_text"):
        model_type = f"{model_type}_text"
    config = {
        "architectures": [_class_name(stored, model_type, kind)],
        "model_type": model_type,
        "dtype": _dtype(stored),
        **_under_own_names(settings, kind),
    }
    architecture = kind(ModelConfig(config))
    _check_gives_same_keys(stored, architecture)
    return config, architecture


def is_classifier(stored: StoredModel) -> bool:
    return (
        SCORES in stored.tensors
        and stored.keys.get(Keys.LLM.POOLING_TYPE, PoolingType.RANK) == PoolingType.RANK
    )


def _labels(stored: StoredModel) -> Settings:
    count = stored.tensors[SCORES].count // stored.tensors[EMBEDDING].shape[-1]
    labels = stored.keys.get(Keys.Classifier.OUTPUT_LABELS) or [f"LABEL_{number}" for number in range(count)]
    return {"id2label": {str(number): label for number, label in enumerate(labels)}}


def _class_name(stored: StoredModel, model_type: str, kind: type[Architecture]) -> str:
    endings: tuple[str, ...] = _PREDICTING_CLASSES
    if is_classifier(stored):
        endings = ("ForSequenceClassification",)
    elif kind.head is Head.NONE:
        endings = ("EncoderModel", "Model")
    blueprint = catalogued(model_type)
    classes = sorted(blueprint.classes if blueprint else (), key=len)
    for ending in endings:
        for name in classes:
            if name.endswith(ending):
                return name
    raise HubconvError(f"transformers has no such class for {model_type}.")


def _dtype(stored: StoredModel) -> str | None:
    """Gives the type of the largest tensor, which for a quantized one is what it is decoded to."""
    largest = max(stored.tensors.values(), key=lambda tensor: tensor.count)
    return next((each for each in (FP32, FP16) if each.dtype == largest.dtype), BF16).torch_name


def _under_own_names(settings: Settings, kind: type[Architecture]) -> Settings:
    own = kind.own_setting_names
    config = {key: value for key, value in settings.items() if key not in own}
    config |= {names[0]: settings[usual] for usual, names in own.items() if names and usual in settings}
    return {key: shortened(value) for key, value in config.items()}


def shortened(value: Any) -> Any:
    """Drops the digits that a setting gained as a float of 32 bits."""
    if isinstance(value, dict):
        return {key: shortened(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(shortened, value))
    is_stored_float = isinstance(value, float) and np.float32(value).item() == value
    return float(str(np.float32(value))) if is_stored_float else value


def _check_gives_same_keys(stored: StoredModel, architecture: Architecture) -> None:
    written = architecture.keys()
    passed_over = {*_WITHOUT_EFFECT, *stored.restated, *architecture.ignored_keys}

    def is_explained(key: str) -> bool:
        if key in written:
            return _is_same(stored.keys[key], written[key], architecture.layers)
        return stored.was_read(key)

    if odd := [key for key in stored.keys if key not in passed_over and not is_explained(key)]:
        stated = (f"{key.removeprefix('{arch}.')[:100]} = {str(stored.keys[key])[:100]}" for key in odd)
        raise HubconvError(f"It has {some_of(stated, 8)}, which that config cannot state.")


def _is_same(stored: object, written: object, layers: int) -> bool:
    """Compares two values, of which either may be listed for each layer."""
    if isinstance(stored, str) or isinstance(written, str):
        return stored == written
    first, second = (np.atleast_1d(np.asarray(each, np.float64))[:layers] for each in (stored, written))
    return bool(np.allclose(first, second, rtol=1e-5, atol=0))
