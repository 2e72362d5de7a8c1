"""A language model's config.json, with each value checked as it is taken."""

from collections.abc import Mapping, Sequence
from typing import Any

from hubconv_core.errors import HubconvError

MAX_LAYERS = 512
_MAX_COUNT = 1 << 30


class ModelConfig:
    def __init__(self, values: object) -> None:
        given = values if isinstance(values, Mapping) else {}
        self.values: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        # With its nulls, which turn a setting off, so that no default takes its place.
        self.given: Mapping[str, Any] = given

    def over(self, defaults: Mapping[str, Any]) -> "ModelConfig":
        return ModelConfig({**defaults, **self.given})

    def under_usual_names(self, own_names: Mapping[str, Sequence[str]]) -> "ModelConfig":
        """Gives each usual name the value of the first of the model's own names for it that is stated."""
        given = self.given
        renamed = {key: value for key, value in given.items() if key not in own_names}
        for usual, names in own_names.items():
            if stated := [name for name in names if name in given]:
                renamed[usual] = given[stated[0]]
        return ModelConfig(renamed)

    def section(self, key: str) -> "ModelConfig":
        return ModelConfig(self.values.get(key))

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_COUNT) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise invalid(key)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < 1e30:
            raise invalid(key)
        return float(value)

    def counts(self, key: str, default: Sequence[int] | None = None, *, most: int = _MAX_COUNT) -> list[int]:
        values = self.values.get(key, default)
        if not isinstance(values, list) or any(type(n) is not int or not 0 <= n <= most for n in values):
            raise invalid(key)
        return values

    def require(self, key: str, *supported: object) -> None:
        """Refuses any other value for a setting that GGUF cannot state, since llama.cpp would ignore it."""
        if key in self.values and self.values[key] not in supported:
            raise unsupported(f"{key} = {str(self.values[key])[:100]}")


def invalid(key: str) -> HubconvError:
    return HubconvError(f"config.json has no valid {key}.", "Restore it from the model's release.")


def unsupported(setting: str) -> HubconvError:
    return HubconvError(
        f"llama.cpp cannot compute this architecture with {setting}.", "Choose a target other than GGUF."
    )
