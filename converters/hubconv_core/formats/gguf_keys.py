"""Reads a GGUF's small keys. They may be a stranger's, so one of another type counts as absent."""

from collections.abc import Mapping
from typing import Any

from gguf import GGUFValueType, Keys

from hubconv_core.formats import gguf

# A list with an entry for each layer is far shorter. A vocabulary is never decoded.
_MOST_BYTES = 50_000


class StoredKeys:
    """Takes keys as gguf-py spells them, with `{arch}` for the architecture."""

    def __init__(self, fields: Mapping[str, bytes]) -> None:
        self._fields = fields
        self.architecture = ""
        self.architecture = self.text(Keys.General.ARCHITECTURE)

    def text(self, key: str) -> str:
        stored = self._stored(key)
        return str(gguf.value_of(stored)) if stored[:1] == bytes([GGUFValueType.STRING]) else ""

    def value(self, key: str) -> Any:
        stored = self._stored(key)
        return gguf.value_of(stored) if 0 < len(stored) <= _MOST_BYTES else None

    def count(self, key: str, default: int = 0) -> int:
        value = self.value(key)
        return value if isinstance(value, int) and 0 <= value < 2**32 else default

    def for_each_layer(self, key: str, layers: int) -> list[int] | None:
        """Gives a count that is stated for all layers at once, or for each."""
        value = self.value(key)
        counts = value[:layers] if isinstance(value, list) else [value] * layers
        is_valid = len(counts) == layers and all(isinstance(each, int) and each >= 0 for each in counts)
        return counts if is_valid else None

    def _stored(self, key: str) -> bytes:
        return self._fields.get(key.replace("{arch}", self.architecture), b"")
