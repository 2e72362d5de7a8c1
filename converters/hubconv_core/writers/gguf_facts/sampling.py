"""The author's sampling settings, from generation_config.json. llama.cpp takes them as its defaults."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from gguf import Keys

from hubconv_core.blob import Blob
from hubconv_core.errors import some_of
from hubconv_core.formats import gguf, json_file

SAMPLING_PREFIX = "general.sampling."
_FILE = "generation_config.json"
_SAMPLER_NAMES = re.compile(r"[\w;-]{1,200}", re.ASCII)
_LARGEST = 2**31 - 1


@dataclass(frozen=True)
class _Setting:
    key: str
    least: float = 0
    most: float = _LARGEST
    is_whole: bool = False

    def stored(self, value: object) -> gguf.Value | None:
        """Gives the value as the file holds it, or None if llama.cpp could not sample with it."""
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not self.least <= value <= self.most
        ):
            return None
        if self.is_whole:
            return np.int32(value) if value == int(value) else None
        return float(value)


# llama.cpp divides by it.
_PENALTY = _Setting(Keys.General.SAMPLING_PENALTY_REPEAT, least=1e-6)
# By their names in the file, as gguf-py's metadata.py reads it. Of two with one key, the later wins.
_SETTINGS = {
    "top_k": _Setting(Keys.General.SAMPLING_TOP_K, least=-1, is_whole=True),
    "top_p": _Setting(Keys.General.SAMPLING_TOP_P, most=1),
    "min_p": _Setting(Keys.General.SAMPLING_MIN_P, most=1),
    "xtc_probability": _Setting(Keys.General.SAMPLING_XTC_PROBABILITY, most=1),
    "xtc_threshold": _Setting(Keys.General.SAMPLING_XTC_THRESHOLD, most=1),
    "temperature": _Setting(Keys.General.SAMPLING_TEMP),
    "penalty_last_n": _Setting(Keys.General.SAMPLING_PENALTY_LAST_N, least=-1, most=2**24, is_whole=True),
    "repetition_penalty": _PENALTY,
    "penalty_repeat": _PENALTY,
    "mirostat": _Setting(Keys.General.SAMPLING_MIROSTAT, most=2, is_whole=True),
    "mirostat_tau": _Setting(Keys.General.SAMPLING_MIROSTAT_TAU),
    "mirostat_eta": _Setting(Keys.General.SAMPLING_MIROSTAT_ETA),
}


@dataclass(frozen=True)
class Sampling:
    fields: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


# Every type of a model asks, and the file may be on the Hub.
_ALREADY_READ: WeakKeyDictionary[Blob, Sampling] = WeakKeyDictionary()


def sampling_of(files: Mapping[str, Blob]) -> Sampling:
    if (blob := files.get(_FILE)) is None:
        return Sampling()
    if blob not in _ALREADY_READ:
        _ALREADY_READ[blob] = _from_config(json_file.read_object(blob))
    return _ALREADY_READ[blob]


def _from_config(config: Mapping[str, object]) -> Sampling:
    values: dict[str, gguf.Value] = {}
    unusable = []
    sequence = config.get("sequence")
    if isinstance(sequence, str) and _SAMPLER_NAMES.fullmatch(sequence):
        values[Keys.General.SAMPLING_SEQUENCE] = sequence
    elif sequence is not None:
        unusable.append("sequence")
    for name, setting in _SETTINGS.items():
        if (value := setting.stored(config.get(name))) is not None:
            values[setting.key] = value
        elif config.get(name) is not None:
            unusable.append(name)
    notes = [
        f"llama.cpp could not use {some_of(unusable, 13)} as {_FILE} has it, so it keeps its own default."
    ]
    return Sampling(gguf.fields_of(values), notes if unusable else [])
