"""The tables of a family file that say what ComfyUI must be told about a model, and what it cannot be.

A setting is a key of config.json. `scheduler.prediction_type` is a key in another component's config.
"""

from pydantic import JsonValue

from hubconv_core.models.entry import Entry

# Each setting with the values that it may have. TOML has no null, so the text "null" stands for it.
AllowedValues = dict[str, list[JsonValue]]
# An original module or tensor, and its other name. A fused one has the names of its pieces.
Renames = dict[str, str | tuple[str, ...]]


class Marker(Entry):
    """A tensor from which ComfyUI learns a setting."""

    when: dict[str, JsonValue]
    tensor: str
    # Most markers are empty. Others hold this number, or the value of this setting.
    value: float | None = None
    value_from: str | None = None


class Assumption(Entry):
    """Settings that ComfyUI takes for granted. With other values it would compute something else."""

    when: dict[str, JsonValue] = {}
    allowed: AllowedValues = {}
    # Groups of settings for which ComfyUI has only one value.
    equal: tuple[tuple[str, ...], ...] = ()
    # A list of block numbers, and the setting with the count of blocks that it must be spread over.
    evenly_spaced: dict[str, str] = {}
    # Components among the family's `absorbs` without which ComfyUI cannot run it.
    needs: tuple[str, ...] = ()


class Constant(Entry):
    """Tensors with fixed values, which ComfyUI loads and diffusers does not save."""

    tensors: tuple[str, ...]
    rows: tuple[tuple[float, ...], ...]


class Reshape(Entry):
    """Tensors that hold the same values in another shape in diffusers. One size may be -1, for the rest."""

    tensors: tuple[str, ...]
    original: tuple[int, ...]
    diffusers: tuple[int, ...]


class MetadataValue(Entry):
    """One value of the `config` metadata: a constant, a list of settings, or one that `values` translates."""

    when: dict[str, JsonValue] = {}
    value: JsonValue = None
    setting: str | None = None
    settings: tuple[str, ...] = ()
    values: dict[str, JsonValue] = {}
