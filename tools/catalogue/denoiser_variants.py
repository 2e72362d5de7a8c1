"""Builds a denoiser again under other settings, to see which tensors depend on which."""

import random
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import diffusers

from benchmarks.census.denoiser_configs import (
    DEPTH,
    Config,
    annotation_of,
    class_named,
    default_config,
    tiny_config,
)
from benchmarks.census.special_denoisers import COMBINATIONS
from hubconv.blueprints.denoisers import observe_denoiser, without_weights
from hubconv.blueprints.observation import Observation
from tools.catalogue.variants import Variant

_NO_EFFECT = re.compile(
    r".*(dropout|eps|theta|shift|flip_sin_to_cos|upcast_attention|interpolation_scale|scale_factor|padding).*"
    r"|(?!concat_).*_mask"
)
_STILL_MATTERS = re.compile(r"concat_padding_mask|.*scale_shift.*")
_MIXTURES = 12
_CHANGES_IN_A_MIXTURE = 5


class DenoiserProber:
    def __init__(self, class_name: str) -> None:
        self._class_name = class_name
        self._config = tiny_config(class_name)
        self._observations: dict[str, Observation] = {}
        self.first = Variant(self._config, None, self._observe(self._config))

    def variants(self) -> list[Variant]:
        """Lists each single change that builds, then changes of several settings, and the full-size model."""
        singles = list(self._single_changes())
        several = [*COMBINATIONS.get(self._class_name, ()), *self.mixtures(singles, seed=0)]
        configs = [*(self._config | changes for changes in several), default_config(self._class_name)]
        return [self.first, *singles, *filter(None, map(self.variant, configs))]

    def variant(self, config: Config, changed: str | None = None) -> Variant | None:
        try:
            return Variant(config, changed, self._observe(config))
        except Exception:
            return None

    def mixtures(self, singles: list[Variant], seed: int) -> Iterator[Config]:
        """Yields changes to make together, since many a setting acts only once another has added a layer."""
        singles = [each for each in singles if not has_no_blocks(each)]
        changes = [(each.changed, each.settings[each.changed]) for each in singles]
        effective = [
            change
            for change, each in zip(changes, singles, strict=True)
            if each.observation is not self.first.observation
        ]
        switches = [(key, value) for key, value in changes if type(self._config[key]) is not int]
        yield {key: value for key, value in changes if isinstance(self._config[key], bool)}
        yield {key: value for key, value in reversed(effective) if self._config[key] is None}
        chance = random.Random(seed)
        for _ in range(_MIXTURES):
            mixture: Config = {}
            for pool in (effective, switches):
                mixture.update(chance.sample(pool, min(len(pool), _CHANGES_IN_A_MIXTURE)))
            yield mixture

    def _single_changes(self) -> Iterator[Variant]:
        for key, value in self._config.items():
            if _NO_EFFECT.fullmatch(key) and not _STILL_MATTERS.fullmatch(key):
                continue
            for other in self._other_values(key, value):
                if not (variant := self.variant(self._config | {key: other}, key)):
                    continue
                yield variant
                # A size that changes nothing when it is doubled needs no further look.
                is_doubled = type(value) is int and value > 0 and other == 2 * value
                if is_doubled and variant.observation is self.first.observation:
                    break

    def _observe(self, config: Config) -> Observation:
        model = without_weights(class_named(self._class_name), config)
        key = repr([(name, each.shape) for name, each in model.state_dict().items()])
        if key not in self._observations:
            self._observations[key] = observe_denoiser(model)
        return self._observations[key]

    def _other_values(self, key: str, value: object) -> list[object]:
        annotation = annotation_of(self._class_name, key)
        if isinstance(value, bool):
            return [not value]
        absent = [None] if value is not None and re.search("None|Optional", annotation) else []
        if isinstance(value, int) and DEPTH.fullmatch(key):
            return [2 * value, value + 1, 1, 0, *absent]
        if isinstance(value, int):
            return [2 * value, value + 1, *absent] if value > 0 else [1, 2, *absent]
        if isinstance(value, float):
            return [value / 2, *absent] if re.search("ratio|factor|mult", key) else absent
        if isinstance(value, str):
            return [*(word for word in _words(key, annotation) if word != value), *absent]
        if value is None:
            return _values_of_type(key, annotation)
        if isinstance(value, list):
            return [*_other_lists(key, value), *absent]
        return absent


def has_no_blocks(variant: Variant) -> bool:
    """Tells whether the variant's one change was to leave a whole kind of block out."""
    key = variant.changed
    return bool(key and DEPTH.fullmatch(key) and variant.settings[key] == 0)


def _values_of_type(key: str, annotation: str) -> list[object]:
    if "bool" in annotation:
        return [True, False]
    if re.search("str|Literal", annotation):
        return list(_words(key, annotation))
    if re.match(r"(typing\.Optional\[)?(typing\.)?(list|tuple)", annotation, re.IGNORECASE):
        return [[0], [1], [16, 16], [8, 12, 12]]
    return [48, 1]


def _other_lists(key: str, value: list) -> list[object]:
    if value and all(isinstance(each, str) for each in value):
        words = dict.fromkeys([*value, *_words(key.removesuffix("s"), "")])
        return [value[1:], *([word] * len(value) for word in words)]
    if all(isinstance(each, int) for each in value):
        return [[2 * each for each in value], [1] * len(value), [*value, *value[-1:]], [0], [1], []]
    return []


def _words(key: str, annotation: str) -> list[str]:
    """Lists the strings that the annotation allows, or that diffusers' source compares with this setting."""
    if "Literal" in annotation:
        return re.findall(r"'([^']+)'", annotation)
    stem = "qk_norm" if "qk_norm" in key else key
    named = re.compile(rf"\b{re.escape(stem)}\b")
    lines = [line for line in _comparisons() if named.search(line)]
    return list(dict.fromkeys(word for line in lines for word in re.findall(r'"([\w-]+)"', line)))


@cache
def _comparisons() -> list[str]:
    folder = Path(diffusers.__file__).parent / "models"
    files = [file for file in sorted(folder.rglob("*.py")) if file.parent.name != "autoencoders"]
    lines = [line for file in files for line in file.read_text().splitlines()]
    return [line for line in lines if re.search(r'(==|!=| in) [(\[{]?"', line)]
