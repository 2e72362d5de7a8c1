"""Which of the files in a PEFT adapter's folder describe the model that it was trained into."""

import re
from collections.abc import Mapping

from hubconv_core.blob import Blob

VOCABULARY_FILES = re.compile(r"tokenizer\.json|vocab\.(json|txt)|merges\.txt|added_tokens\.json")
SETTINGS_FILES = re.compile(r"tokenizer_config\.json|special_tokens_map\.json")
TEMPLATE_FILES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja")
# The layers that sentence-transformers runs after the model, such as `2_Dense/`.
LAYER_FILES = re.compile(r"modules\.json|\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
_OTHERS = re.compile(
    r"[^/]+\.model|(generation|(video_)?preprocessor|processor|sentence_bert)_config\.json"
    r"|config_sentence_transformers\.json"
)


def files_for_model(files: Mapping[str, Blob], folder: str) -> dict[str, Blob]:
    """Picks the files in an adapter's folder that belong to the merged model."""
    prefix = f"{folder}/" if folder else ""
    inside = {path.removeprefix(prefix): blob for path, blob in files.items() if path.startswith(prefix)}
    kinds = (VOCABULARY_FILES, SETTINGS_FILES, TEMPLATE_FILES, LAYER_FILES, _OTHERS)
    return {path: blob for path, blob in inside.items() if any(kind.fullmatch(path) for kind in kinds)}
