"""Tells the models that generate text from encoders, and from those that generate sound or pictures."""

import re
from collections.abc import Mapping
from typing import Any

from hubconv_core.models.placement import Placement, class_in

_TEXT_TASKS = ("text-generation", "image-chat", "text-to-text", "transcription")
_AUTO_CLASSES = {"AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM"}
_GENERATING_CLASS = re.compile(r"(ForCausalLM|(?<!With)LMHeadModel|ForConditionalGeneration)$")
# transformers names these like the others, although they generate speech, music or a robot's actions.
_GENERATES_NO_TEXT = re.compile(r"TTS|^(Clvp|Csm|Dia(?=For)|HiggsAudio|Musicgen|PI0)")


def generates_text(config: Mapping[str, Any], placement: Placement | None) -> bool:
    name = placement.class_name if placement else class_in(config)
    if placement and not name:
        # A config that names no class is taken for the most typical one of its type.
        name = next(iter(placement.blueprint.classes))
    known = placement.blueprint.classes.get(name) if placement else None
    if _GENERATES_NO_TEXT.search(name):
        return False
    if _GENERATING_CLASS.search(name):
        return True
    if known:
        return known.task in _TEXT_TASKS
    own_code = config.get("auto_map")
    if not isinstance(own_code, dict):
        return False
    return any(str(own_code.get(auto_class)).endswith(f".{name}") for auto_class in _AUTO_CLASSES)
