"""What vLLM builds for each model class: which layers it fuses, which it can scale, and what it calls them.

The file has a line for each class: its name, a tab, and its entry as JSON. `python -m tools.vllm_models`
writes it, from vLLM's own code.
"""

import gzip
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any

from hubconv_core.models.blueprint import pattern_of

VLLM_VERSION = "0.36"
VLLM_MODELS_FILE = Path(__file__).with_name("vllm_models.tsv.gz")
# An expert's gate, up and down matrices, as most of vLLM's models and all of SGLang's call them.
EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj")
# Checkpoints of one model differ in these parts of a name.
_WRAPPERS = ("model", "language_model")
_INNER_WRAPPER = ".vision_model."
# vLLM makes a class for a pooling task out of its class for any other task (vllm/config/model.py).
_GENERATING_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "ChatModel", "LMHeadModel")
_POOLING_ENDINGS = (
    "ForTextEncoding",
    "EmbeddingModel",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForAudioClassification",
    "ForImageClassification",
    "ForVideoClassification",
    "ClassificationModel",
    "ForRewardModeling",
    "RewardModel",
    "Model",
)


class Cut(StrEnum):
    """How vLLM divides the rows of a weight that a checkpoint holds fused."""

    HALVES = "halves"
    QUERY_KEY_VALUE = "qkv"


@dataclass(frozen=True, kw_only=True)
class Layer:
    """What vLLM does with one of a checkpoint's matrices."""

    # False if vLLM builds the layer without the quantization config, so that it would not read a scale.
    takes_scales: bool = True
    # The first layer of those that vLLM joins into one matrix, and this one's place among them.
    fused_with: str = ""
    position: int = 0
    cut: Cut | None = None
    # Whether it holds experts, although its name does not say so.
    is_experts: bool = False
    # What `ignore` must match at the end of a name, if the checkpoint's own name will not do.
    ignored_as: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class VllmModel:
    # False if vLLM does not list the class, and only tries its generic backend for transformers' models.
    is_listed: bool = True
    model_type: str = ""
    # What a checkpoint with a task head saves the rest of the model under.
    base_prefix: str = ""
    # Under their `key_of`. It is empty if no tiny model of the class could be loaded.
    layers: Mapping[str, Layer] = field(default_factory=dict)
    # The neighbouring layers that the class says it joins. They stand in for what `layers` lacks.
    fused_layers: tuple[tuple[str, ...], ...] = ()
    # What `ignore` must match to keep a block's experts, under the block's key.
    experts_ignored_as: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Whether it also reads as a matrix each the experts that its checkpoints hold in 3-D tensors.
    reads_split_experts: bool = False
    # The targets in which vLLM did not load a tiny model with the right values.
    failing_targets: tuple[str, ...] = ()

    @property
    def was_loaded(self) -> bool:
        """Tells whether vLLM loaded a tiny model of the class, or its code was only read."""
        return bool(self.layers)

    def key_of(self, weight_name: str) -> str:
        """Gives `layers.#.mlp.up_proj` for `model.language_model.layers.3.mlp.up_proj.weight`."""
        module = weight_name.removesuffix(".weight").removeprefix(f"{self.base_prefix}.")
        words = (word for word in pattern_of(module).split(".") if word not in _WRAPPERS)
        return ".".join(words).replace(_INNER_WRAPPER, ".")

    def block_key_of(self, weight_name: str) -> str:
        """Gives `layers.#` for any weight in such a block."""
        return "".join(self.key_of(weight_name).partition("#")[:2])

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "VllmModel":
        values = {**stored, "failing_targets": tuple(stored.get("failing_targets", ()))}
        values["layers"] = {key: _layer(each) for key, each in stored.get("layers", {}).items()}
        experts = stored.get("experts_ignored_as", {})
        values["experts_ignored_as"] = {key: tuple(endings) for key, endings in experts.items()}
        values["fused_layers"] = tuple(map(tuple, stored.get("fused_layers", ())))
        return cls(**values)


def _layer(stored: Mapping[str, Any]) -> Layer:
    values = {**stored, "ignored_as": tuple(stored.get("ignored_as", ()))}
    if "cut" in stored:
        values["cut"] = Cut(stored["cut"])
    return Layer(**values)


def vllm_model(config: Mapping[str, Any]) -> VllmModel | None:
    """Gives the entry for the class that vLLM would build for a config, or None if it has none."""
    stated = config.get("architectures")
    names = [name for name in stated if isinstance(name, str)] if isinstance(stated, list) else []
    if names:
        return next(filter(None, map(vllm_class, names)), None)
    # vLLM then goes by the type.
    model_type = config.get("model_type")
    return next((each for each in entries().values() if model_type and each.model_type == model_type), None)


def vllm_class(class_name: str) -> VllmModel | None:
    """Gives the entry of the class, or of one for another task that vLLM would adapt."""
    return next(filter(None, map(entries().get, (class_name, *_for_other_tasks(class_name)))), None)


def _for_other_tasks(class_name: str) -> list[str]:
    ending = next(filter(class_name.endswith, _POOLING_ENDINGS), None)
    if ending is None or class_name.endswith(_GENERATING_ENDINGS):
        return []
    return [class_name.removesuffix(ending) + other for other in (*_GENERATING_ENDINGS, *_POOLING_ENDINGS)]


@cache
def entries() -> Mapping[str, VllmModel]:
    """Gives every entry, by the name of its class."""
    with gzip.open(VLLM_MODELS_FILE, "rt", encoding="utf-8") as file:
        lines = [line.split("\t") for line in file]
    return {name: VllmModel.from_json(json.loads(text)) for name, text in lines}
