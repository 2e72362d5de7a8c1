"""Tells which sources have an `mmproj`, the GGUF with which llama.cpp sees and hears beside a model."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any

# What `--component` calls the language model and that file.
BACKBONE = "backbone"
MMPROJ = "mmproj"
_MMPROJ_FILE = re.compile(r"(?<![a-z])mmproj(?![a-z]).*\.gguf$", re.IGNORECASE)


def has_tower(config: Mapping[str, Any]) -> bool:
    """Tells whether a transformers model takes pictures or sound."""
    return any(isinstance(config.get(section), dict) for section in ("vision_config", "audio_config"))


def is_mmproj_name(path: str) -> bool:
    return bool(_MMPROJ_FILE.search(posixpath.basename(path)))
