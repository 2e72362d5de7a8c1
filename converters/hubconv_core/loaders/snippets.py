"""Pieces of the code in a card. What comes from a repo is quoted here."""

import glob
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from hubconv_core import markdown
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
    name = record.hints.class_name
    return name if _CLASS_NAME.fullmatch(name) and not record.hints.custom_code else "AutoModel"


def pipeline_name(record: OutputRecord) -> str:
    """Prefers the pipeline's own class: `DiffusionPipeline` ignores a given component that is optional."""
    name = record.hints.pipeline
    return name if _CLASS_NAME.fullmatch(name) and name.endswith("Pipeline") else "DiffusionPipeline"


def subfolder_argument(folder: str) -> str:
    return f", subfolder={literal(folder)}" if folder else ""


def shell(*commands: Sequence[str]) -> str:
    return markdown.block("sh", "\n".join(shlex.join(map(markdown.printable, words)) for words in commands))


def python_block(lines: Sequence[str]) -> str:
    return markdown.block("python", "\n".join(lines))


def download_import(location: Location) -> list[str]:
    """Gives the import that `local_path` needs, if it needs one."""
    return ["from huggingface_hub import hf_hub_download"] if location.repo else []


def local_path(location: Location, path_expression: str) -> str:
    """Gives a Python expression for a file's path on disk, which downloads the file if it is in a repo."""
    if location.repo:
        return f"hf_hub_download({literal(location.repo)}, {path_expression})"
    return path_expression


def denoiser_folders(record: OutputRecord) -> list[str]:
    """Lists the converted folders of a pipeline whose names can stand in code."""
    return [name for name in record.hints.folders if name.isidentifier()]


def folder_for_command(location: Location, folder: str) -> tuple[list[list[str]], str]:
    """Gives what to pass a program that takes a repo or a path, and any commands that must run before it.

    Such a program reads no folder of a repo, so that is downloaded first. No name can pass for an option.
    """
    if not folder:
        return [], location.repo or "."
    path = f"./{folder}"
    if not location.repo:
        return [], path
    return [["hf", "download", location.repo, f"--include={glob.escape(folder)}/*", "--local-dir", "."]], path


def fetching(record: OutputRecord, location: Location, folder: str) -> str:
    """Gives the shell command that puts the weights into that folder."""
    paths = [join(location.folder, file.path) for file in record.weight_files]
    words = (
        ["hf", "download", location.repo, *paths, "--local-dir"] if location.repo else ["cp", "--", *paths]
    )
    return shell([*words, folder])
