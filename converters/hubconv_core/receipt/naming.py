"""What a model with LoRAs baked in is called, in folders, repos and files: `base-style`."""

import posixpath
import re
from collections.abc import Iterable

from hubconv_core.receipt.fingerprint import digest_of
from hubconv_core.receipt.records import SourceRecord

_MAX_SUFFIX_LENGTH = 40
# Trainers give every LoRA one of these names.
_STANDARD_STEMS = ("adapter_model", "pytorch_lora_weights")


def lora_suffix(source: SourceRecord, loras: Iterable[SourceRecord]) -> str:
    """Gives what follows the model's name, as in `-style`. It is empty if there are no LoRAs."""
    base = posixpath.basename(source.name)
    suffix = "".join(f"-{_label(lora, base)}" for lora in loras)
    if len(suffix) > _MAX_SUFFIX_LENGTH:
        return f"{suffix[: _MAX_SUFFIX_LENGTH - 7].rstrip('-.')}-{digest_of(suffix)[:6]}"
    return suffix


def _label(lora: SourceRecord, base: str) -> str:
    """Names a LoRA. A repo may hold many, so the chosen file or folder goes before the repo's name."""
    folder, file = posixpath.split(lora.file or "")
    stem = posixpath.splitext(file)[0]
    if stem in _STANDARD_STEMS:
        stem = ""
    name = posixpath.basename(stem or lora.component or folder or lora.name)
    name = re.sub(rf"^{re.escape(base)}[-_.]", "", name, flags=re.IGNORECASE)
    return re.sub(r"[^A-Za-z0-9_]{2,}|[^A-Za-z0-9_.]", "-", name).strip("-.") or "lora"
