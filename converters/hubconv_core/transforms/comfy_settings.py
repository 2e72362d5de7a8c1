"""Carries a model's settings from its config to where ComfyUI looks, and refuses those that it would miss."""

import json
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file
from hubconv_core.models.denoiser_rules import AllowedValues, Assumption, Marker
from hubconv_core.phrases import Phrase, Setting
from hubconv_core.source.model import Part
from hubconv_core.source.tree import join
from hubconv_core.tensor import Checkpoint, Tensor
from hubconv_core.tensor_views import constant

CONFIG_FILES = ("config.json", "scheduler_config.json")
_UNSTATED = object()
_MAX_SHOWN = 100


class Settings:
    """A part's config. A key such as `scheduler.prediction_type` reads a sub-config or another component."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._of_component = cache(self._read_component)

    def get(self, key: str) -> Any:
        first, *others = key.split(".")
        value = self._part.config.get(first, _UNSTATED)
        if others and value is _UNSTATED:
            value = self._of_component(first)
        for word in others:
            value = value.get(word, _UNSTATED) if isinstance(value, dict) else _UNSTATED
        return value

    def states(self, key: str) -> bool:
        return self.get(key) is not _UNSTATED

    def have(self, values: Mapping[str, object]) -> bool:
        return all(self._comparable(key) == value for key, value in values.items())

    def outside(self, allowed: AllowedValues) -> Iterator[str]:
        """Describes each stated setting whose value is not allowed."""
        for key, values in allowed.items():
            if self.states(key) and self._comparable(key) not in values:
                expected = " or ".join(json.dumps(None if value == "null" else value) for value in values)
                yield f"{self._shown(key)} and not {expected}"

    def against(self, assumption: Assumption) -> Iterator[str]:
        """Describes each way in which they break the assumption."""
        yield from self.outside(assumption.allowed)
        for group in assumption.equal:
            stated = [key for key in group if self.states(key)]
            if any(self.get(key) != self.get(stated[0]) for key in stated):
                yield " while ".join(map(self._shown, stated))
        for key, count_key in assumption.evenly_spaced.items():
            if not _is_evenly_spaced(self.get(key), self.get(count_key)):
                yield f"{self._shown(key)}, which is not evenly spread over the blocks"

    def _shown(self, key: str) -> str:
        return f"{key} is {json.dumps(self.get(key))[:_MAX_SHOWN]}"

    def _comparable(self, key: str) -> object:
        value = self.get(key)
        return "null" if value is None else value

    def _read_component(self, name: str) -> Mapping[str, Any]:
        weights = self._part.weights
        # A single file in a pipeline's folder need not be the model that the pipeline describes.
        if not weights.config or not weights.folder:
            return {}
        for file_name in CONFIG_FILES:
            if blob := weights.tree.files.get(join(component_folder(self._part, name), file_name)):
                return json_file.read_object(blob)
        return {}


def _is_evenly_spaced(blocks: object, count: object) -> bool:
    if not isinstance(blocks, list) or not isinstance(count, int) or not blocks:
        return True
    step = count // len(blocks)
    return step * len(blocks) == count and blocks == [step * place for place in range(len(blocks))]


def component_folder(part: Part, name: str) -> str:
    """Gives the folder of another component of the part's pipeline."""
    return join(posixpath.dirname(part.weights.folder), name)


def check_settings(part: Part) -> list[str]:
    """Refuses a model that ComfyUI would run with other settings, and warns of sizes that it cannot tell."""
    settings = Settings(part)
    family = part.family
    for assumption in family.assumptions:
        # A model's own code may use diffusers' keys for other things, so such a rule must name its class.
        applies = part.is_diffusers or "_class_name" in assumption.when
        if applies and settings.have(assumption.when) and (others := list(settings.against(assumption))):
            raise HubconvError(
                f"ComfyUI would compute something else with {part.weights.label}, whose "
                f"{'; '.join(others)}. No file can tell it that.",
                Phrase("Convert it {}.", Setting("for", "diffusers" if part.is_diffusers else "native")),
            )
    if part.is_diffusers and (sizes := list(settings.outside(family.fixed_sizes))):
        return [f"ComfyUI builds {family.title} in fixed sizes, and will not run this: {'; '.join(sizes)}."]
    return []


def markers_for(part: Part) -> dict[str, Tensor]:
    """Gives the marker tensors that the part's config calls for, under their bare names."""
    settings = Settings(part)
    markers = (marker for marker in part.family.markers if settings.have(marker.when))
    return {marker.tensor: constant(marker.tensor, _value_of(marker, settings)) for marker in markers}


def markers_ruled_out(part: Part) -> set[str]:
    """Names the markers whose settings the part's config states, with other values."""
    settings = Settings(part)
    stated = {each.tensor for each in part.family.markers if all(map(settings.states, each.when))}
    return stated - markers_for(part).keys()


def _value_of(marker: Marker, settings: Settings) -> float | list[float]:
    if marker.value_from is None:
        return [] if marker.value is None else marker.value
    value = settings.get(marker.value_from)
    if isinstance(value, list) and all(isinstance(each, int | float) for each in value):
        return value
    if not isinstance(value, int | float):
        raise HubconvError(
            f"The config gives no number for {marker.value_from}.", "Restore the original one."
        )
    return value


def with_config_metadata(part: Part) -> Part:
    """Stores the settings that shapes do not tell in the `config` metadata, unless that is there already."""
    family = part.family
    values = {key: part.config[key] for key in family.comfyui_config if key in part.config}
    if "_class_name" in part.config:
        values |= _metadata_values(part)
    if not values:
        return part
    metadata = {"config": json.dumps({"transformer": values}), **part.checkpoint.metadata}
    return replace(part, checkpoint=Checkpoint(part.checkpoint.tensors, metadata))


def _metadata_values(part: Part) -> dict[str, Any]:
    settings = Settings(part)
    values = {}
    for key, rule in part.family.config_metadata.items():
        if not settings.have(rule.when):
            continue
        if rule.setting and settings.states(rule.setting):
            value = settings.get(rule.setting)
            # The keys of a TOML table are text, so true is looked up as "true".
            values[key] = rule.values.get(value if isinstance(value, str) else json.dumps(value), value)
        elif rule.settings and all(map(settings.states, rule.settings)):
            values[key] = [settings.get(each) for each in rule.settings]
        elif rule.value is not None:
            values[key] = rule.value
    return values
