"""LFM2-Audio has components with no folder: the four GGUF files of a release."""

from collections.abc import Mapping
from typing import Any

ROLES = ("backbone", "mmproj", "vocoder", "tokenizer")
DETOKENIZER_FOLDER = "audio_detokenizer"


def is_lfm2_audio(config: Mapping[str, Any]) -> bool:
    return config.get("architectures") == ["Lfm2AudioForConditionalGeneration"]
