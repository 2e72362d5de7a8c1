"""How transformers prepares a model's pictures or sound, from the files that it would read."""

from collections.abc import Mapping, Sequence
from typing import Any

from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file

_PROCESSOR = "processor_config.json"
_PREPROCESSOR = "preprocessor_config.json"
PREPROCESSOR_FILES = (_PROCESSOR, _PREPROCESSOR)
_RESTORE = "Copy it from the release of the model, or of the one that it was tuned from."
_MAX_COUNT = 1 << 20
_CHANNELS = 3


class Preprocessor:
    def __init__(self, files: Mapping[str, Blob], section: str) -> None:
        """Reads that section of processor_config.json, or else the older file that holds it alone."""
        self._file = _PROCESSOR
        given = json_file.read_object(files[_PROCESSOR]).get(section) if _PROCESSOR in files else None
        if not isinstance(given, dict):
            if _PREPROCESSOR not in files:
                raise HubconvError(
                    f"The source has no {_PREPROCESSOR}, and no {section} in a {_PROCESSOR}.", _RESTORE
                )
            self._file = _PREPROCESSOR
            given = json_file.read_object(files[_PREPROCESSOR])
        self.values: dict[str, Any] = {key: value for key, value in given.items() if value is not None}

    def count(self, key: str, default: int) -> int:
        return self._checked_count(key, self.values.get(key, default))

    def longest_edge(self, key: str, default: int) -> int:
        size = self.values.get(key, {})
        return self._checked_count(key, size.get("longest_edge", default) if isinstance(size, dict) else None)

    def number(self, key: str, default: float) -> float:
        value = self.values.get(key, default)
        if not _is_number(value) or value < 1e-9:
            raise self.invalid(key)
        return float(value)

    def require(self, key: str, supported: object) -> None:
        """Refuses any other value for a setting that llama.cpp has built in."""
        if self.values.get(key, supported) != supported:
            raise HubconvError(
                f"llama.cpp cannot prepare inputs with the {key} = {str(self.values[key])[:100]} of "
                f"{self._file}.",
                "Choose a target other than GGUF.",
            )

    def mean_and_deviation(
        self, usual_mean: Sequence[float], usual_deviation: Sequence[float], *, normalizes: bool
    ) -> tuple[list[float], list[float]]:
        """Gives both for pixels from 0 to 1, which is how llama.cpp always scales them first.

        The arguments are the defaults of transformers' image processor.
        """
        if self.values.get("do_normalize", normalizes):
            mean = self._for_each_channel("image_mean", usual_mean)
            deviation = self._for_each_channel("image_std", usual_deviation)
        else:
            mean = [0.0] * _CHANNELS
            deviation = [1.0] * _CHANNELS
        if min(deviation) < 1e-9:
            raise self.invalid("image_std")
        factor = self.number("rescale_factor", 1 / 255) if self.values.get("do_rescale", True) else 1
        white = 255 * factor
        return [each / white for each in mean], [each / white for each in deviation]

    def invalid(self, key: str) -> HubconvError:
        return HubconvError(f"{self._file} has no valid {key}.", _RESTORE)

    def _checked_count(self, key: str, value: object) -> int:
        if type(value) is not int or not 0 < value <= _MAX_COUNT:
            raise self.invalid(key)
        return value

    def _for_each_channel(self, key: str, default: Sequence[float]) -> list[float]:
        given = self.values.get(key, default)
        values = given if isinstance(given, list | tuple) else [given] * _CHANNELS
        if len(values) != _CHANNELS or not all(map(_is_number, values)):
            raise self.invalid(key)
        return [float(value) for value in values]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e9
