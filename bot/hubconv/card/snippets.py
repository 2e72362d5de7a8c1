"""Pieces of the code in a card. What comes from a repo is quoted here."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from hubconv.card import markdown
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import join

_CLASS_NAME = re.compile(r"[A-Z][A-Za-z0-9_]{0,99}")


@dataclass(frozen=True)
class Location:
    """Where a card will be: in a folder of a repo, or on disk."""

    repo: str | None = None
    folder: str = ""


def model_id_line(location: Location) -> str:
    if location.repo:
        return f"model_id = {literal(location.repo)}"
    return 'model_id = "."  # this folder, or its repo ID'


def literal(value: str) -> str:
    return json.dumps(value)


def class_name(record: OutputRecord) -> str:
    name = record.hints.get("class", "")
    return name if _CLASS_NAME.fullmatch(name) and "custom_code" not in record.hints else "AutoModel"


def pipeline_name(record: OutputRecord) -> str:
    """`DiffusionPipeline` ignores a given component that is optional, as Wan's denoisers are."""
    name = record.hints.get("pipeline", "")
    return name if _CLASS_NAME.fullmatch(name) and name.endswith("Pipeline") else "DiffusionPipeline"


def subfolder_argument(folder: str) -> str:
    return f", subfolder={literal(folder)}" if folder else ""


def shell(*commands: Sequence[str]) -> str:
    return markdown.block("sh", "\n".join(shlex.join(map(markdown.printable, words)) for words in commands))


def fetching(record: OutputRecord, location: Location, folder: str) -> str:
    paths = [join(location.folder, file.path) for file in record.weight_files]
    words = (
        ["hf", "download", location.repo, *paths, "--local-dir"] if location.repo else ["cp", "--", *paths]
    )
    return shell([*words, folder])
