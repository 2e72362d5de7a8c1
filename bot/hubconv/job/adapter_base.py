"""Finds the model that a PEFT adapter was trained on."""

import re
from pathlib import Path

from hubconv.hub.address import is_url, parse_address
from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file
from hubconv_core.phrases import Phrase
from hubconv_core.source.tree import join
from hubconv_core.source.weight_sets import ADAPTER_CONFIG, WeightSet

_IN_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]?$")
_WHOLE_MODEL_FILES = ("tokenizer*", "*processor_config.json")


def stated_base(adapter: WeightSet) -> str | None:
    """Gives the base as the adapter's config names it, with its revision."""
    settings = json_file.read_object(adapter.tree.files[join(adapter.folder, ADAPTER_CONFIG)])
    name = settings.get("base_model_name_or_path")
    revision = settings.get("revision")
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name) > 1000:
        return None
    if isinstance(revision, str) and not Path(name).is_absolute() and not name.startswith("."):
        return f"{name.strip()}@{revision[:200]}"
    return name.strip()


def is_usable_folder(folder: Path) -> bool:
    """Tells whether a folder that a local adapter names can be taken for its base.

    A relative path counts from wherever the trainer ran. So a folder of that name here is taken only if it is
    a whole model, with its tokenizer or processor.
    """
    is_whole = any(any(folder.glob(pattern)) for pattern in _WHOLE_MODEL_FILES)
    return (folder / "config.json").is_file() and (folder.is_absolute() or is_whole)


def hub_base(stated: str) -> str | None:
    """Gives the base's repo ID. A trainer may have named it by its folder in the Hub's cache."""
    if cached := _IN_HUB_CACHE.search(stated):
        return f"{cached[1]}/{cached[2]}@{cached[3]}"
    return stated if not is_url(stated) and parse_address(stated) else None


class BaseNotFound(HubconvError):
    def __init__(self, adapter_name: str, stated: str, reason: Phrase | None = None) -> None:
        problem = reason or "That is neither a repo ID nor a folder here with a whole model."
        super().__init__(
            Phrase("{} is an adapter for {}. {}", adapter_name, stated[:200], problem),
            Phrase("Give the base model to --onto, or convert the base and give the adapter to --lora."),
            Phrase("To convert only the adapter's own tensors, use --for=native."),
        )
