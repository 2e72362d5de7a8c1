"""Turns the tensors by which a file tells ComfyUI its settings back into the settings of a config."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hubconv_core.blob import Blob, MemoryBlob
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import json_file
from hubconv_core.models.denoiser_rules import Marker
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Part
from hubconv_core.source.tree import join
from hubconv_core.transforms.comfy_settings import CONFIG_FILES, Settings, with_config_metadata


@dataclass
class ChangedSettings:
    """The denoiser's config, and the side files that change with it."""

    config: dict[str, Any]
    files: dict[str, Blob] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def settings_from_markers(
    source: Part, markers: Collection[str], base: Part, side_files: Mapping[str, Blob]
) -> ChangedSettings:
    """Sets what the source's `markers` say, in the config of the base's denoiser and in those beside it."""
    changed = ChangedSettings(dict(base.config))
    settings = Settings(base)
    for tensor in dict.fromkeys(rule.tensor for rule in base.family.markers):
        rules = [rule for rule in base.family.markers if rule.tensor == tensor]
        stated = next((rule for rule in rules if settings.have(rule.when)), None)
        if tensor in markers and not stated:
            _apply(rules[0], changed, side_files, source)
        elif stated and tensor not in markers:
            changed.notes.append(
                f"{source.weights.label} has no {tensor} marker. The base's {_worded(stated)} was kept."
            )
    changed.notes += _notes_on_metadata(source, base)
    return changed


def _apply(rule: Marker, changed: ChangedSettings, side_files: Mapping[str, Blob], source: Part) -> None:
    found = f"{source.weights.label} has the marker {rule.tensor}"
    if rule.value_from or any(key.endswith("_class_name") for key in rule.when):
        raise HubconvError(
            f"{found}, so it needs other components than the base has: {_worded(rule)}.",
            Phrase("Give --onto the pipeline that it was trained from."),
        )
    for key, value in rule.when.items():
        value = None if value == "null" else value
        folder, _, setting = key.rpartition(".")
        path = next((join(folder, name) for name in CONFIG_FILES if join(folder, name) in side_files), None)
        if not folder:
            changed.config[key] = value
            changed.notes.append(f"{found}, so its config has {key} = {json.dumps(value)}.")
        elif path:
            config = json_file.read_object(changed.files.get(path) or side_files[path])
            changed.files[path] = MemoryBlob(path, memoryview(json_file.dump({**config, setting: value})))
            changed.notes.append(f"{found}, so {path} has {setting} = {json.dumps(value)}.")
        else:
            changed.notes.append(f"{found}. Give the pipeline's {folder} {setting} = {json.dumps(value)}.")


def _worded(rule: Marker) -> str:
    return " and ".join(f"{key} = {json.dumps(value)}" for key, value in rule.when.items())


def _notes_on_metadata(source: Part, base: Part) -> Iterator[str]:
    """Compares the settings that ComfyUI reads from the file's metadata with those of the base."""
    without_metadata = replace(base, checkpoint=replace(base.checkpoint, metadata={}))
    expected = _in_metadata(with_config_metadata(without_metadata))
    found = _in_metadata(source) if expected else {}
    if different := [key for key in expected if key in found and found[key] != expected[key]]:
        yield (
            f"The config in {source.weights.label} differs from the base's in {some_of(different, 10)}. The "
            "base's was kept, so check that it is the right base."
        )


def _in_metadata(part: Part) -> Mapping[str, Any]:
    text = part.checkpoint.metadata.get("config", "{}").encode()
    settings = json_file.read_object(MemoryBlob("The config metadata", memoryview(text))).get("transformer")
    return settings if isinstance(settings, dict) else {}
