"""Finds where each section of a blueprint lies among a checkpoint's tensor names."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hubconv_core.models.blueprint import Blueprint, Section, Slot, numbers_in, pattern_of, with_numbers
from hubconv_core.models.catalogue import catalogued
from hubconv_core.models.settings import TEXT_CONFIG, Settings, sub_config

_MAX_NAME_LENGTH = 300
# How far down a sub-model of another type is looked up.
_MAX_DEPTH = 2
# transformers and torch still read these endings.
_OLD_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}


@dataclass(eq=False, kw_only=True)
class Placed:
    """A section, and the tensors that were found for it."""

    section: Section
    blueprint: Blueprint
    settings: Settings
    # Its path in the loaded model, and the prefixes that transformers reads it under.
    module: str
    prefixes: tuple[str, ...]
    # Whether the model's class has it. The others are there to recognise a head that was left in the file.
    is_expected: bool
    is_tower: bool
    # False for a sub-model of a type that the catalogue lacks, such as one from timm, or of no stated type.
    is_known: bool = True
    prefix: str = ""
    # The checkpoint's names, under the pattern of their slot.
    names: dict[str, list[str]] = field(default_factory=dict)

    def loaded_names(self, pattern: str, name: str) -> list[str]:
        """Names the tensors of the loaded section that a saved one goes into."""
        numbers = numbers_in(name.removeprefix(self.prefix))
        return [with_numbers(each, numbers) for each in self.section.slots[pattern].loads_as or (pattern,)]


@dataclass(frozen=True, slots=True, eq=False)
class Place:
    placed: Placed
    pattern: str
    slot: Slot

    def loaded_paths(self, name: str) -> list[str]:
        """Gives the tensor's names in the loaded model, below any task wrapper."""
        module = f"{self.placed.module}." if self.placed.module else ""
        return [module + each for each in self.placed.loaded_names(self.pattern, name)]


class Placement:
    def __init__(
        self,
        blueprint: Blueprint,
        config: Mapping[str, Any],
        names: Iterable[str],
        class_name: str | None = None,
    ) -> None:
        """Places the names for the class that the config gives, or else for `class_name`."""
        self.blueprint = blueprint
        self.config = config
        self.class_name = class_name or class_in(config)
        self.sections = list(_sections(blueprint, config, self.class_name))
        left: dict[str, list[str]] = defaultdict(list)
        for name in names:
            left[_pattern_today(name)].append(name)
        for is_expected in (True, False):
            _claim([each for each in self.sections if each.is_expected is is_expected], left)
        self.unplaced = [name for names in left.values() for name in names]

    @property
    def knows_class(self) -> bool:
        return self.class_name in self.blueprint.classes

    @property
    def task(self) -> str:
        return self.blueprint.classes[self.class_name].task if self.knows_class else ""

    @property
    def undescribed_configs(self) -> list[str]:
        """Lists the config's sub-models that the catalogue lacks, since the type has none by default."""
        if self.blueprint.is_exact:
            return []
        described = {section.config.partition(".")[0] for section in self.blueprint.sections}
        stated = (key for key in self.config if "model_type" in sub_config(self.config, key))
        return [key for key in stated if key not in described]

    @property
    def main(self) -> Placed:
        """Gives the section with the most tensors, other than a tower."""
        return max(self.sections, key=lambda each: (not each.is_tower, sum(map(len, each.names.values()))))

    def place_of(self, name: str) -> Place | None:
        return self._places.get(name)

    def place_for(self, name: str) -> Place | None:
        """Finds the place for a name that the checkpoint may lack or spell otherwise."""
        pattern = _pattern_today(name)
        for placed in sorted(self.sections, key=lambda each: not each.is_expected):
            for prefix in filter(pattern.startswith, (*placed.prefixes, *filter(None, [placed.prefix]))):
                if slot := placed.section.slots.get(pattern.removeprefix(prefix)):
                    return Place(placed, pattern.removeprefix(prefix), slot)
        return None

    @cached_property
    def _places(self) -> dict[str, Place]:
        places = {}
        for placed in self.sections:
            for pattern, names in placed.names.items():
                places.update(dict.fromkeys(names, Place(placed, pattern, placed.section.slots[pattern])))
        return places


def class_in(config: Mapping[str, Any]) -> str:
    classes = config.get("architectures")
    return str(classes[0])[:200] if isinstance(classes, list) and classes else ""


def _pattern_today(name: str) -> str:
    # A name's own `#` must not pass for a number.
    pattern = pattern_of(name.replace("#", "?"))
    if pattern.endswith((".weight", ".bias")):
        return pattern
    for old, new in _OLD_ENDINGS.items():
        if pattern.endswith(old):
            return pattern.removesuffix(old) + new
    return pattern


def _sections(
    blueprint: Blueprint, config: Mapping[str, Any], class_name: str, depth: int = 0
) -> Iterator[Placed]:
    """Yields the blueprint's sections. A sub-model of another type than usual gets that type's."""
    settings = Settings(blueprint, config)
    known = blueprint.classes.get(class_name)
    positions = (known or next(iter(blueprint.classes.values()))).sections
    own = [blueprint.sections[position] for position in positions]
    replaced = {each.config for each in own if depth < _MAX_DEPTH and _has_another_blueprint(config, each)}
    for position, section in enumerate(blueprint.sections):
        if any(section.config.startswith(f"{path}.") for path in replaced):
            continue
        placed = Placed(
            section=section,
            blueprint=blueprint,
            settings=settings,
            module=section.module,
            prefixes=section.prefixes,
            is_expected=position in positions and bool(known or not section.is_head),
            is_tower=section.is_tower,
            is_known=_is_as_catalogued(config, section),
        )
        if section.config not in replaced:
            yield placed
        elif placed.is_expected:
            yield from _in_place_of(placed, sub_config(config, section.config), depth + 1)


def _is_as_catalogued(config: Mapping[str, Any], section: Section) -> bool:
    if not section.config:
        return True
    # Older configs give a sub-model no type, or its parent's.
    usual = (section.model_type, config.get("model_type"), None)
    is_stated = section.config == TEXT_CONFIG or bool(sub_config(config, section.config))
    return is_stated and sub_config(config, section.config).get("model_type") in usual


def _has_another_blueprint(config: Mapping[str, Any], section: Section) -> bool:
    stated = sub_config(config, section.config).get("model_type")
    return not _is_as_catalogued(config, section) and isinstance(stated, str) and bool(catalogued(stated))


def _in_place_of(usual: Placed, config: Mapping[str, Any], depth: int) -> Iterator[Placed]:
    blueprint = catalogued(config["model_type"])
    assert blueprint is not None
    for placed in _sections(blueprint, config, class_name="", depth=depth):
        placed.module = ".".join(filter(None, (usual.module, placed.module)))
        placed.prefixes = tuple(outer + inner for outer in usual.prefixes for inner in placed.prefixes)
        placed.is_tower = placed.is_tower or usual.is_tower
        yield placed


def _claim(sections: list[Placed], left: dict[str, list[str]]) -> None:
    """Gives each section the names under the prefix where it fits best. The best fit of all chooses first."""
    known = {pattern for placed in sections for pattern in placed.section.slots}
    splits = [(each[:at], each[at:]) for each in left for at in _starts(each) if each[at:] in known]
    while sections:
        splits = [(prefix, rest) for prefix, rest in splits if prefix + rest in left]
        fits = [(*_best_prefix(placed, splits), placed) for placed in sections]
        score, prefix, placed = max(fits, key=lambda fit: fit[0])
        if not score:
            return
        placed.prefix = prefix
        for pattern in placed.section.slots:
            if prefix + pattern in left:
                placed.names[pattern] = left.pop(prefix + pattern)
        sections.remove(placed)


def _starts(pattern: str) -> Iterator[int]:
    """Yields each position at which a prefix could end. No prefix holds the number of a block."""
    if len(pattern) > _MAX_NAME_LENGTH:
        return
    yield 0
    yield from (at + 1 for at, letter in enumerate(pattern.partition("#")[0]) if letter == ".")


def _best_prefix(placed: Placed, splits: Iterable[tuple[str, str]]) -> tuple[int, str]:
    votes = Counter(prefix for prefix, rest in splits if rest in placed.section.slots)
    # Two towers may have the same layers, and then only the prefix tells them apart.
    scores = [(count * 2 if prefix in placed.prefixes else count, prefix) for prefix, count in votes.items()]
    return max(scores, default=(0, ""))
