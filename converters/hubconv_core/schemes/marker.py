"""ComfyUI's marker: the JSON that says how one layer is quantized.

The settings are those that `_load_quantized_module` reads in comfy/ops.py of v0.31.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hubconv_core.errors import HubconvError
from hubconv_core.tensor import Tensor

MAX_MARKER_BYTES = 10_000
_ROTATION_SETTINGS = ("convrot", "convrot_groupsize")
# Writers add notes of their own, which ComfyUI ignores. One that sounds like these would change the values.
_CHANGES_VALUES = re.compile(r"rot|hadamard|smooth|zero|transpos|permut|pack|nibble|swizzl", re.IGNORECASE)


class UnreadableLayer(HubconvError):
    """A layer is quantized, and what its values are cannot be told for sure."""

    def __init__(self, weight: Tensor, fault: str) -> None:
        super().__init__(f"Tensor {weight.name} {fault}.", "Convert the full-precision original.")


@dataclass(frozen=True, eq=False)
class Marker:
    # Where its text is stored.
    tensor: Tensor
    settings: Mapping[str, Any]

    @classmethod
    def parsed(cls, weight: Tensor, tensor: Tensor, text: bytes) -> "Marker":
        try:
            settings = json.loads(text)
        except (ValueError, RecursionError):
            settings = None
        if not isinstance(settings, dict):
            raise UnreadableLayer(weight, "has a damaged marker")
        if isinstance(settings.get("params"), dict):
            settings = {**settings["params"], **settings}
        for key, value in settings.items():
            if value and key not in _ROTATION_SETTINGS and _CHANGES_VALUES.search(key):
                raise UnreadableLayer(weight, f"has the setting {key[:100]}, which hubconv cannot apply")
        return cls(tensor, settings)

    @property
    def format(self) -> str | None:
        stated = self.settings.get("format")
        return None if stated is None else str(stated)[:100]
