"""The blueprints that hubconv ships, so that it knows transformers' and diffusers' models without torch.

Each library has a file, with a line for each model type or class: its name, a tab, and its blueprint as JSON.
`python -m tools.catalogue` writes them.
"""

import gzip
import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from hubconv_core.models.blueprint import Blueprint

CATALOGUE_FILE = Path(__file__).with_name("catalogue.tsv.gz")
DENOISERS_FILE = Path(__file__).with_name("denoisers.tsv.gz")


def catalogued(model_type: str) -> Blueprint | None:
    return _entry(CATALOGUE_FILE, model_type)


def catalogued_denoiser(config: Mapping[str, Any]) -> Blueprint | None:
    """Gives the blueprint of the diffusers class that a config names."""
    class_name = config.get("_class_name")
    return _entry(DENOISERS_FILE, class_name) if isinstance(class_name, str) else None


def catalogued_types(path: Path = CATALOGUE_FILE) -> list[str]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [line.partition("\t")[0] for line in file]


@lru_cache(maxsize=64)
def _entry(path: Path, name: str) -> Blueprint | None:
    wanted = f"{name}\t".encode(errors="replace")
    with gzip.open(path) as file:
        line = next((line for line in file if line.startswith(wanted)), None)
    return Blueprint.from_json(json.loads(line.removeprefix(wanted))) if line else None
