"""`{name}` in a repo's ID or an output's path, which stands for the model's name."""

import re
from pathlib import Path

from hubconv_core.errors import UsageError
from hubconv_core.phrases import Phrase, Setting

_NAME = re.compile(r"\{\s*name\s*\}", re.IGNORECASE)
_ANY = re.compile(r"\{\s*([A-Za-z_][\w-]{0,40})?\s*\}")
_LONGEST_NAME = 80


def safe_name(source_name: str, suffix: str = "") -> str:
    """Gives a name that is valid for a folder and for a repo. `suffix` names any LoRAs, and is never cut."""
    name = re.sub(r"(?:[^A-Za-z0-9_]){2,}|[^A-Za-z0-9_.]", "-", source_name.rpartition("/")[2])
    return (name[: _LONGEST_NAME - len(suffix)].strip(".-") or "model") + suffix


def with_name(template: str, source_name: str, suffix: str = "") -> str:
    """Fills in `{name}`. A GGUF repo's own ending is dropped, or `{name}-GGUF` would have it twice."""
    name = safe_name(re.sub(r"[-_.]gguf$", "", source_name, flags=re.IGNORECASE), suffix)
    return _NAME.sub(name, template)


def check_placeholders(option: Setting, template: str) -> None:
    if unknown := _ANY.search(_NAME.sub("name", template)):
        raise UsageError(
            Phrase("{} has the placeholder {}, which hubconv does not know.", option, unknown[0]),
            "The only one is {name}, for the model's name.",
        )


def check_placeholders_in_path(option: Setting, path: Path) -> None:
    """Checks the part of a path that is yet to be made. A folder that exists may have braces in its name."""
    for place in (path, *path.parents):
        if _ANY.search(place.name) and not place.expanduser().exists():
            check_placeholders(option, place.name)
