"""The tokenizer and settings that were saved with a PEFT adapter, which win over its base's."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hubconv_core.blob import Blob, MemoryBlob
from hubconv_core.formats import json_file
from hubconv_core.source.adapter_files import (
    LAYER_FILES,
    SETTINGS_FILES,
    TEMPLATE_FILES,
    VOCABULARY_FILES,
    files_for_model,
)
from hubconv_core.source.model import Model
from hubconv_core.source.sentence_models import MODULES_FILE
from hubconv_core.source.tokenizer_files import MAX_TOKENIZER_BYTES
from hubconv_core.transforms.lora.whole_modules import with_text_settings

_MAX_TOKENIZER_VALUES = 4_000_000
# Some trainers save the model's config beside the adapter. Only these can differ from the base's.
_TRAINED_SETTINGS = ("id2label", "label2id", "problem_type", "pad_token_id", "bos_token_id", "eos_token_id")


def with_adapters_files(model: Model, files: Mapping[str, Blob], folder: str, adapter_name: str) -> Model:
    own = files_for_model(files, folder)
    tokenizer_config = _json(own, "tokenizer_config.json")
    # A file of the base's that the adapter lacks would otherwise be read in place of the adapter's.
    kinds = (VOCABULARY_FILES, SETTINGS_FILES, TEMPLATE_FILES)
    outdated = [kind for kind in kinds if any(map(kind.fullmatch, own))]
    if tokenizer_config.get("chat_template"):
        outdated.append(TEMPLATE_FILES)
    notes = [f"The tokenizer is the one that {adapter_name} was trained with."] if outdated else []
    part, *others = model.parts
    if MODULES_FILE in own:
        outdated.append(LAYER_FILES)
        others = []
    kept = {
        path: blob for path, blob in model.side_files.items() if not any(k.fullmatch(path) for k in outdated)
    }
    side_files = kept | own
    stated = _json(files, f"{folder}/config.json".lstrip("/"))
    config = {**part.config, **{key: stated[key] for key in _TRAINED_SETTINGS if key in stated}}
    end = _end_token(side_files, tokenizer_config)
    text_settings = _text_settings(config)
    if end is not None and "eos_token_id" in text_settings and end not in _ends(text_settings):
        config = with_text_settings(config, {"eos_token_id": end})
    generation = _json(side_files, "generation_config.json")
    if end is not None and generation and end not in _ends(generation):
        content = json_file.dump({**generation, "eos_token_id": [end, *_ends(generation)]})
        side_files["generation_config.json"] = MemoryBlob("generation_config.json", memoryview(content))
    return replace(model.with_parts([replace(part, config=config), *others], *notes), side_files=side_files)


def _json(files: Mapping[str, Blob], path: str) -> dict[str, Any]:
    if path not in files:
        return {}
    return json_file.read_object(files[path], MAX_TOKENIZER_BYTES, _MAX_TOKENIZER_VALUES)


def _text_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    text_config = config.get("text_config")
    return {**text_config, **config} if isinstance(text_config, dict) else config


def _ends(settings: Mapping[str, Any]) -> list[int]:
    stated = settings.get("eos_token_id")
    return [each for each in (stated if isinstance(stated, list) else [stated]) if type(each) is int]


def _end_token(files: Mapping[str, Blob], tokenizer_config: Mapping[str, Any]) -> int | None:
    """Gives the number of the token that ends a text for the adapter's tokenizer."""
    token = tokenizer_config.get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str):
        return None
    listed = tokenizer_config.get("added_tokens_decoder")
    if isinstance(listed, dict):
        added = [{**each, "id": int(number)} for number, each in listed.items() if _is_entry(number, each)]
    else:
        stated = _json(files, "tokenizer.json").get("added_tokens")
        added = stated if isinstance(stated, list) else []
    found = (each.get("id") for each in added if isinstance(each, dict) and each.get("content") == text)
    return next((number for number in found if type(number) is int), None)


def _is_entry(number: str, token: object) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,9}", number)) and isinstance(token, dict)
