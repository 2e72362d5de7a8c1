"""Builds a model again with each setting changed in turn, to see which tensors depend on which."""

import copy
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from typing import Any

import transformers

from benchmarks.census.tiny_configs import DEPTH, Config, new_model, with_depth
from hubconv.blueprints.observation import Observation
from hubconv.blueprints.observing import observe

Flat = dict[str, Any]
_NO_EFFECT = re.compile(
    r"_.*|.*token_(id|index)|.*(dropout|drop_?path|initializer|eps).*|model_type|architectures|dtype|label2id"
    r"|transformers_version|output_(attentions|hidden_states)|return_dict|use_cache|problem_type|rope_parameters"
    r"|chunk_size_feed_forward|per_layer_config|vocabulary_map"
)
_COUNTS = re.compile("expert|layer|rank|dense|shared")
# A module may look for these although the config's class does not declare them.
_UNDECLARED = {"head_dim": 24, "num_key_value_heads": 1}


@dataclass(frozen=True)
class Variant:
    settings: Flat
    # The one key that differs from the first variant's, if only one does.
    changed: str | None
    observation: Observation


def flattened(config: Config, prefix: str = "") -> Flat:
    flat = {}
    for key, value in config.items():
        if key == "id2label":
            flat[f"{prefix}num_labels"] = len(value or ())
        elif not isinstance(key, str) or _NO_EFFECT.fullmatch(key):
            continue
        elif isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def changed(config: Config, path: str, value: object) -> Config:
    key, _, rest = path.partition(".")
    if rest:
        return {**config, key: changed(config[key], rest, value)}
    if key == "num_labels":
        return {**config, "id2label": {number: str(number) for number in range(value)}, "label2id": None}
    if DEPTH.fullmatch(key) and type(config.get(key)) is type(value) is int and config[key] and value:
        return with_depth(config, key, value)
    return {**config, key: value}


class Prober:
    """Observes one class under many configs. It skips the builds that could only repeat an earlier one."""

    def __init__(self, class_name: str, config: Config) -> None:
        self._class_name = class_name
        self._config = config
        self._observations: dict[str, Observation] = {}
        with _recording_reads() as self.reads:
            new_model(class_name, config)
        self.first = Variant(flattened(config), None, self._observe(config))
        self._first_values = self._values_read(config)

    def variants(self, keys: set[str] | None = None) -> Iterator[Variant]:
        """Yields each change that builds. With `keys`, only settings of those names are changed."""
        for path, value in self._settings():
            if keys is not None and path.rpartition(".")[2] not in keys:
                continue
            for number, other in enumerate(self._other_values(path, value)):
                config = changed(self._config, path, other)
                if not (variant := self.variant(config, path)):
                    continue
                yield variant
                # A width that changes nothing when it is doubled needs no further look.
                is_doubled_width = type(value) is int and value and not number and not _COUNTS.search(path)
                if is_doubled_width and variant.observation is self.first.observation:
                    break

    def variant(self, config: Config, path: str | None = None) -> Variant | None:
        try:
            is_same = path and self._values_read(config) == self._first_values
            observation = self.first.observation if is_same else self._observe(config)
        except Exception:
            return None
        return Variant(flattened(config), path, observation)

    def _observe(self, config: Config) -> Observation:
        model = new_model(self._class_name, config)
        key = repr(
            [(name, each.shape) for name, each in model.state_dict().items()] + [model.all_tied_weights_keys]
        )
        if key not in self._observations:
            self._observations[key] = observe(model)
        return self._observations[key]

    def _values_read(self, config: Config) -> Flat:
        built = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
        values = flattened(built.to_dict())
        return {path: value for path, value in values.items() if path.rpartition(".")[2] in self.reads}

    def _settings(self) -> Iterator[tuple[str, object]]:
        yield from self.first.settings.items()
        for path in self.first.settings:
            parent = path.removesuffix("num_attention_heads")
            for key in _UNDECLARED.keys() & self.reads if parent != path else ():
                if parent + key not in self.first.settings:
                    yield parent + key, None

    def _other_values(self, path: str, value: object) -> list[object]:
        key = path.rpartition(".")[2]
        if isinstance(value, bool):
            return [not value]
        if isinstance(value, int) and value > 0 and (DEPTH.fullmatch(key) or key == "num_labels"):
            return [2 * value, value + 1, 1]
        if isinstance(value, int):
            equals = {each for each in self._neighbours(path) if each != value} if "embed" in key else set()
            return [2 * value, value + 1, 3 * value, None, 0, *equals] if value > 0 else [1, 2]
        if isinstance(value, float):
            return [value / 2] if re.search("ratio|factor|mult|expan|coeff|pct|scale", key) else []
        if isinstance(value, str):
            return [word for word in self._words(path) if word != value]
        if value is None:
            return [_UNDECLARED.get(key, 48), [0], [1], True, *self._words(path)]
        if value and all(isinstance(each, str) for each in value):
            words = dict.fromkeys([*value, *self._words(path)])
            return [[word, *value[1:]] for word in words] + [[word] * len(value) for word in words]
        if all(isinstance(each, int | float) for each in value):
            return [[2 * each for each in value], [0], [1], [], [1] * len(value)]
        return []

    def _neighbours(self, path: str) -> Iterator[int]:
        """Yields the main width beside a setting. Many a projection is there only if the two differ."""
        for key in ("hidden_size", "d_model"):
            width = self.first.settings.get(path[: path.rfind(".") + 1] + key)
            if isinstance(width, int):
                yield width

    def _words(self, path: str) -> list[str]:
        """Lists the strings that the model's source compares with this setting."""
        *parents, key = path.split(".")
        section = reduce(dict.__getitem__, parents, self._config)
        model_type = section.get("model_type")
        model_type = model_type if model_type in transformers.CONFIG_MAPPING else self._config["model_type"]
        stem = "(layer|block)_type" if re.search("(layers?|block)_type", key) else re.escape(key)
        lines = [line for line in _comparisons(model_type) if re.search(stem, line)]
        return list(dict.fromkeys(word for line in lines for word in re.findall(r'"([\w-]+)"', line)))[:8]


@cache
def _comparisons(model_type: str) -> list[str]:
    folder = Path(inspect.getfile(transformers.CONFIG_MAPPING[model_type])).parent
    lines = [line for file in sorted(folder.glob("modeling_*.py")) for line in file.read_text().splitlines()]
    return [line for line in lines if re.search(r'(==|!=| in) [(\[]?"', line)]


@contextmanager
def _recording_reads() -> Iterator[set[str]]:
    """Collects the names of the settings that modules read, on any config."""
    reads = {"num_labels", "tie_word_embeddings"}
    kind = transformers.PreTrainedConfig
    original = kind.__getattribute__

    def recording(config: transformers.PreTrainedConfig, key: str) -> object:
        caller = inspect.currentframe().f_back.f_code
        is_building_config = caller.co_name == "__post_init__" or "validate" in caller.co_name
        if not is_building_config and "huggingface_hub" not in caller.co_filename:
            reads.update((key, type(config).attribute_map.get(key, key)))
        return original(config, key)

    kind.__getattribute__ = recording
    try:
        yield reads
    finally:
        kind.__getattribute__ = original
