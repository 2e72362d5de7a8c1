"""What a folder says about the layers that sentence-transformers runs after the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hubconv_core.blob import Blob
from hubconv_core.errors import InvalidFile
from hubconv_core.formats import json_file
from hubconv_core.models.placement import class_in

SENTENCE_LIBRARY = "sentence-transformers"
MODULES_FILE = "modules.json"
SETTINGS_FILE = "config_sentence_transformers.json"
_CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder")
# A cross-encoder may have no file of the library's, and only one of these keys in its config.
_CONFIG_KEYS = {"sentence_transformers", "sbert_ce_default_activation_function"}


@dataclass(frozen=True)
class SentenceModule:
    # Its class, such as `Pooling`.
    kind: str
    folder: str


def sentence_modules(files: Mapping[str, Blob]) -> list[SentenceModule]:
    if MODULES_FILE not in files:
        return []
    listed = json_file.read_list(files[MODULES_FILE])
    if not all(isinstance(each, dict) for each in listed):
        raise InvalidFile(f"{MODULES_FILE} is not a list of modules.", "Download it again.")
    return [
        SentenceModule(str(each.get("type")).rpartition(".")[2], str(each.get("path"))) for each in listed
    ]


def sentence_class(files: Mapping[str, Blob], config: Mapping[str, Any], card_library: str) -> str:
    """Names the class of sentence-transformers that loads the model. It is empty for any other model."""
    if SETTINGS_FILE in files and (stated := json_file.read_object(files[SETTINGS_FILE]).get("model_type")):
        return stated if stated in _CLASSES else ""
    if MODULES_FILE in files:
        return "SentenceTransformer"
    if card_library != SENTENCE_LIBRARY and not _CONFIG_KEYS & config.keys():
        return ""
    is_classifier = class_in(config).endswith("ForSequenceClassification")
    return "CrossEncoder" if is_classifier else "SentenceTransformer"
