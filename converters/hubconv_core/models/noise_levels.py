"""Tells Wan 2.2's two experts apart by the names that people give their files and folders."""

import re
from enum import StrEnum

_IN_A_NAME = re.compile(r"(high|low)[-_ ]?noise", re.IGNORECASE)


class NoiseLevel(StrEnum):
    HIGH = "high"
    LOW = "low"

    @property
    def folder(self) -> str:
        """Gives the expert's folder in a diffusers pipeline."""
        return "transformer" if self is NoiseLevel.HIGH else "transformer_2"

    @property
    def names(self) -> tuple[str, ...]:
        return self.value, f"{self}_noise", f"{self}_noise_model", self.folder


def noise_level_in(name: str) -> NoiseLevel | None:
    """Gives the level that a name such as `style_LowNoise.safetensors` states, if it states just one."""
    levels = {NoiseLevel(word.lower()) for word in _IN_A_NAME.findall(name)}
    return levels.pop() if len(levels) == 1 else None
