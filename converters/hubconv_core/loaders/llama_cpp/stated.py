"""Settings of config.json that a key of the GGUF states as they are, so that they can be read both ways."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from gguf import Keys

from hubconv_core.errors import HubconvError
from hubconv_core.formats.gguf import Value, value_of
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.tensor import Checkpoint

# Under the templates of `gguf.Keys`, in which `{arch}` stands for the architecture's name.
ModelKeys = dict[str, Value]
# The contents of a config.json.
Settings = dict[str, Any]


@dataclass(frozen=True)
class Setting(ABC):
    name: str
    _: KW_ONLY
    # Whether a config may leave it out, and its GGUF then has no such key.
    is_optional: bool = False
    # What llama.cpp assumes if a GGUF lacks the key.
    absent: Value | None = None

    @abstractmethod
    def read(self, settings: ModelConfig) -> Value: ...


@dataclass(frozen=True)
class Count(Setting):
    least: int = 1

    def read(self, settings: ModelConfig) -> Value:
        return settings.count(self.name, least=self.least)


class Number(Setting):
    def read(self, settings: ModelConfig) -> Value:
        return settings.number(self.name)


class Flag(Setting):
    def read(self, settings: ModelConfig) -> Value:
        return bool(settings.values.get(self.name))


class StoredModel:
    """The keys and tensors of a language model's GGUF, from which its config is restored."""

    def __init__(self, checkpoint: Checkpoint, kind: str) -> None:
        self.tensors = checkpoint.tensors
        self._read: set[str] = set()
        # The keys that the config is made from, and that hubconv would state in another way.
        self.restated = {Keys.LLM.BLOCK_COUNT, Keys.Attention.SLIDING_WINDOW_PATTERN}
        self.keys: dict[str, Any] = {
            "{arch}" + key.removeprefix(kind): value_of(stored)
            for key, stored in checkpoint.fields.items()
            if key.startswith(f"{kind}.")
        }
        if stored := checkpoint.fields.get(Keys.Tokenizer.TOKEN_TYPE_COUNT):
            self.keys[Keys.Tokenizer.TOKEN_TYPE_COUNT] = value_of(stored)

    def get(self, key: str, default: object = None) -> Any:
        """Gives a key's value. Without a default, the GGUF must have it."""
        self._read.add(key)
        value = self.keys.get(key, default)
        if value is None:
            raise HubconvError(
                f"The GGUF has no key {key.removeprefix('{arch}.')}.", "Convert the original model."
            )
        return value

    def was_read(self, key: str) -> bool:
        return key in self._read

    def forget_reads(self) -> None:
        self._read.clear()

    def largest(self, key: str, default: object = None) -> Any:
        """Gives the value of a key that may be listed for each layer, with 0 where it does not apply."""
        value = self.get(key, default)
        return max(value) if isinstance(value, list) else value

    def for_each_layer(self, key: str, layers: int) -> list[Any]:
        value = self.get(key)
        return value[:layers] if isinstance(value, list) else [value] * layers

    def has(self, ending: str) -> bool:
        """Tells whether there is a tensor of this name, by itself or in a block."""
        return any(name == ending or name.endswith(f".{ending}") for name in self.tensors)

    def settings(self, stated: Mapping[str, Setting]) -> Settings:
        restored: Settings = {}
        for key, setting in stated.items():
            is_left_out = setting.is_optional and setting.absent is None and key not in self.keys
            restored[setting.name] = None if is_left_out else self.largest(key, setting.absent)
        return restored
