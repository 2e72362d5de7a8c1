"""Reads from config.json what a blueprint's formulas and conditions ask for."""

import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cached_property
from typing import Any

from hubconv_core.models.blueprint import ALWAYS, Blueprint, Formula

_FACTOR = re.compile(r"([*/]?)([\w.]+)")
TEXT_CONFIG = "text_config"
TIE_FLAG = "tie_word_embeddings"


def evaluate(formula: str, value_of: Callable[[str], object]) -> int | None:
    """Works a formula out, or gives None if it needs a size that is not stated."""
    result = Fraction(1)
    for operator, word in _FACTOR.findall(formula):
        factor = int(word) if word.isdigit() else value_of(word)
        if type(factor) is not int or factor <= 0:
            return None
        result = result / factor if operator == "/" else result * factor
    return int(result) if result.denominator == 1 else None


def keys_in(formula: str) -> list[str]:
    return [word for _, word in _FACTOR.findall(formula) if not word.isdigit()]


def sub_config(config: Mapping[str, Any], path: str) -> Mapping[str, Any]:
    """Gives the part of a config at a dotted path. It is empty if there is none."""
    found: object = config
    for key in filter(None, path.split(".")):
        found = found.get(key) if isinstance(found, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def setting_at(config: Mapping[str, Any], path: str) -> Any:
    parent, _, key = path.rpartition(".")
    return sub_config(config, parent).get(key)


def with_setting(config: Mapping[str, Any], path: str, value: object) -> dict[str, Any]:
    """Sets a dotted key, unless the part of the config that would hold it is absent."""
    key, _, rest = path.partition(".")
    if not rest:
        return {**config, key: value}
    if not isinstance(config.get(key), Mapping):
        return dict(config)
    return {**config, key: with_setting(config[key], rest, value)}


class Settings:
    """A size that config.json leaves out counts as unknown: older configs state many under other keys."""

    def __init__(self, blueprint: Blueprint, config: Mapping[str, Any]) -> None:
        self._blueprint = blueprint
        self._config = config
        self._sizes: dict[Formula, int | None] = {None: None}

    def size(self, formula: Formula) -> int | None:
        if formula not in self._sizes:
            self._sizes[formula] = evaluate(str(formula), self._value)
        return self._sizes[formula]

    def holds(self, condition: str | None) -> bool | None:
        """Tells whether a group's condition holds, or gives None if the config does not say."""
        if condition is None:
            return None
        if condition == ALWAYS:
            return True
        path = condition.removeprefix("!")
        if not path.endswith(TIE_FLAG) and self._has_several_unusual_flags:
            return None
        value = self._ties_embeddings(path) if path.endswith(TIE_FLAG) else self._value(path)
        if not isinstance(value, bool):
            return None
        return not value if condition.startswith("!") else value

    @cached_property
    def _has_several_unusual_flags(self) -> bool:
        """Tells whether flags may act together. The catalogue saw them changed only one at a time."""
        flags = {path: usual for path, usual in self._blueprint.defaults.items() if isinstance(usual, bool)}
        unusual = [path for path, usual in flags.items() if self._value(path) not in (usual, None)]
        return len([path for path in unusual if not path.endswith(TIE_FLAG)]) > 1

    def _ties_embeddings(self, path: str) -> object:
        """Reads a flag that a model and its sub-models each may state. Any of them ties the embeddings."""
        sub_configs = [
            each for each in self._config.values() if isinstance(each, Mapping) and "model_type" in each
        ]
        stated = [each[TIE_FLAG] for each in (self._config, *sub_configs) if TIE_FLAG in each]
        if stated:
            return any(stated)
        return None if sub_configs else self._value(path)

    def _value(self, path: str) -> object:
        parent, _, key = path.rpartition(".")
        section = sub_config(self._config, parent)
        # Qwen2-VL's first configs have the language model's settings at the top.
        if parent == TEXT_CONFIG and parent not in self._config and "num_hidden_layers" in self._config:
            section = self._config
        if not section or _differs_by_layer(section, key):
            return None
        if key == "num_labels" and isinstance(section.get("id2label"), Mapping):
            return len(section["id2label"])
        spellings = (key, *self._blueprint.synonyms.get(path, ()))
        stated = [section[each] for each in spellings if section.get(each) is not None]
        if stated:
            return stated[0] if all(each == stated[0] for each in stated) else None
        default = self._blueprint.defaults.get(path)
        return self.size(default) if isinstance(default, str) else default


def _differs_by_layer(section: Mapping[str, Any], key: str) -> bool:
    overrides = sub_config(section, "per_layer_config").values()
    return any(isinstance(each, Mapping) and key in each for each in overrides)
