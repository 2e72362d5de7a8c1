"""Draws one model type's blueprint, from each of its classes under many configs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import transformers

from benchmarks.census.judging import SCALED_TARGETS
from benchmarks.census.tiny_configs import Config, classes_of, full_size_configs, tiny_configs
from hubconv.blueprints.drafting import draft_section
from hubconv.blueprints.observation import Observation, Owned
from hubconv_core.models.blueprint import ALWAYS, Blueprint, ModelClass, Section, pattern_of
from hubconv_core.models.settings import evaluate, keys_in
from tools.catalogue.fitting import Fitted
from tools.catalogue.tasks import task_of
from tools.catalogue.variants import Prober, Variant, changed, flattened

# Many configs derive these if they are left out. Others have a fixed default, which is not recorded.
_DERIVED = {"head_dim": "hidden_size/num_attention_heads", "num_key_value_heads": "num_attention_heads"}
# With these, no derived size equals a common fixed default.
_ODD_SIZES = {"hidden_size": 144, "num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 24}


def blueprint_of(model_type: str) -> Blueprint | None:
    config = next(tiny_configs(model_type), None)
    return (
        _Assembly(model_type, _with_head_sizes(config, classes_of(model_type)[0])).blueprint()
        if config
        else None
    )


def _with_head_sizes(config: Config, class_name: str) -> Config:
    """States each head size that the model reads and its config lacks, so that it can be varied."""
    prober = Prober(class_name, config)
    settings = prober.first.settings
    for path in settings if "head_dim" in prober.reads else ():
        prefix = path.removesuffix("num_attention_heads")
        size = evaluate(_DERIVED["head_dim"], lambda key, prefix=prefix: settings.get(prefix + key))
        if prefix != path and size and settings.get(f"{prefix}head_dim") is None:
            stated = changed(config, f"{prefix}head_dim", size)
            variant = prober.variant(stated)
            if variant and variant.observation is prober.first.observation:
                config = stated
    return config


class _Assembly:
    def __init__(self, model_type: str, config: Config) -> None:
        self._model_type = model_type
        self._config = config
        self._sections: list[Section] = []
        self._classes: dict[str, ModelClass] = {}
        # The positions of the sections for each set of tensors that has been seen below a head.
        self._bodies: dict[frozenset[object], list[int]] = {}
        self._main = Prober(classes_of(model_type)[0], config)
        self._observations: list[Observation] = []

    def blueprint(self) -> Blueprint:
        main, *others = classes_of(self._model_type)
        self._add_class(main, self._main)
        for name in others:
            try:
                prober = Prober(name, self._config)
            except Exception:
                # The class needs other settings than the type's defaults.
                continue
            self._add_class(name, prober)
        with_experts = next((each for each in self._observations if each.expert_names), self._observations[0])
        return Blueprint(
            model_type=self._model_type,
            sections=tuple(self._sections),
            classes=self._classes,
            defaults=dict(self._defaults()),
            synonyms=dict(self._synonyms()),
            unused=tuple(sorted({pattern for each in self._observations for pattern in each.unused})),
            expert_names=with_experts.expert_names,
            has_transposed_experts=with_experts.has_transposed_experts,
            # The census cannot show this for a type that is refused at a tiny size for another reason.
            failing_targets=() if self._main.first.observation.may_be_quantized else SCALED_TARGETS,
        )

    def _add_class(self, name: str, prober: Prober) -> None:
        first = prober.first.observation
        body = frozenset(
            (owner, pattern_of(tensor))
            for owner, owned in first.owners.items()
            for tensor in owned.tensors
            if not owner.is_head
        )
        if body in self._bodies:
            only_its_own = (prober.reads - self._main.reads) | {"num_labels", "tie_word_embeddings"}
            sections = self._drafted([prober.first, *prober.variants(only_its_own)])
            self._add_prefixes(self._bodies[body], sections)
            sections = [with_fewer_claims(each) for each in sections]
        else:
            full_size = map(prober.variant, full_size_configs(self._model_type))
            sections = self._drafted([prober.first, *prober.variants(), *filter(None, full_size)])
            self._bodies[body] = [self._position_of(each) for each in sections if not each.is_head]
        heads = [self._position_of(each) for each in sections if each.is_head]
        self._classes[name] = ModelClass(
            sections=(*self._bodies[body], *heads),
            base_prefix=first.base_prefix,
            task=task_of(name, self._config),
        )

    def _drafted(self, variants: Sequence[Variant]) -> list[Section]:
        self._observations += [variant.observation for variant in variants]
        sections = []
        for owner in dict.fromkeys(owner for variant in variants for owner in variant.observation.owners):
            observed = [variant.observation.owners.get(owner, Owned()) for variant in variants]
            sections.append(draft_section(owner, observed, Fitted(variants)))
        return sections

    def _position_of(self, section: Section) -> int:
        if section not in self._sections:
            self._sections.append(section)
        return self._sections.index(section)

    def _add_prefixes(self, positions: Sequence[int], sections: Sequence[Section]) -> None:
        prefixes = {(each.config, each.module): each.prefixes for each in sections if not each.is_head}
        for position in positions:
            known = self._sections[position]
            merged = {*known.prefixes, *prefixes.get((known.config, known.module), ())}
            self._sections[position] = replace(known, prefixes=tuple(sorted(merged)))

    def _keys(self) -> list[str]:
        """Lists the settings that the sections depend on."""
        keys = set()
        for section in self._sections:
            sizes = [size for slot in section.slots.values() for size in slot.shape]
            sizes += [count for group in section.groups for count in group.counts]
            keys |= {key for size in sizes if size for key in keys_in(size)}
            keys |= {group.when.lstrip("!") for group in section.groups if group.when not in (None, ALWAYS)}
        return sorted(keys)

    def _defaults(self) -> Iterator[tuple[str, bool | str]]:
        for path in self._keys():
            parent, dot, key = path.rpartition(".")
            default = getattr(self._config_class(parent), key, None)
            if isinstance(default, bool) and default is self._main.first.settings.get(path):
                yield path, default
            elif key in _DERIVED and self._is_derived(parent + dot, key):
                yield path, "/".join(parent + dot + each for each in _DERIVED[key].split("/"))

    def _is_derived(self, prefix: str, key: str) -> bool:
        """Tells whether leaving the key out gives the same tensors as stating what `_DERIVED` says."""
        stated = self._config
        for name, size in _ODD_SIZES.items():
            if prefix + name in self._main.first.settings:
                stated = changed(stated, prefix + name, size)
        settings = flattened(stated)
        if settings[prefix + key] != evaluate(_DERIVED[key], lambda name: settings.get(prefix + name)):
            return False
        with_key = self._main.variant(stated)
        without = self._main.variant(_without(stated, prefix + key))
        return bool(with_key and without and with_key.observation is without.observation)

    def _synonyms(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        for path in self._keys():
            parent, _, key = path.rpartition(".")
            spellings = getattr(self._config_class(parent), "attribute_map", {})
            if others := tuple(sorted(other for other, own in spellings.items() if own == key)):
                yield path, others

    def _config_class(self, path: str) -> type | None:
        section = reduce(dict.__getitem__, filter(None, path.split(".")), self._config)
        model_type = section.get("model_type")
        if model_type not in transformers.CONFIG_MAPPING:
            return None
        return transformers.CONFIG_MAPPING[model_type]


def with_fewer_claims(head: Section) -> Section:
    """Keeps what holds for a head whatever the settings that it shares with its body."""
    slots = {}
    for name, slot in head.slots.items():
        shape = tuple(size if size == "num_labels" else None for size in slot.shape)
        slots[name] = replace(slot, shape=shape if any(shape) else ())
    groups = [
        replace(group, names=tuple(name for name in group.names if "bias" not in name))
        for group in head.groups
    ]
    return replace(head, slots=slots, groups=tuple(each for each in groups if each.names and not each.counts))


def _without(config: Config, path: str) -> Config:
    key, _, rest = path.partition(".")
    if rest:
        return {**config, key: _without(config[key], rest)}
    return {name: value for name, value in config.items() if name != key}
