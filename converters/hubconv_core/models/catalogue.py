"""The blueprints that hubconv ships, so that it knows transformers' models without torch.

The file has a line for each model type: its name, a tab, and its blueprint as JSON.
`python -m tools.catalogue` writes it.
"""

import gzip
import json
from functools import lru_cache
from pathlib import Path

from hubconv_core.models.blueprint import Blueprint

CATALOGUE_FILE = Path(__file__).with_name("catalogue.tsv.gz")


@lru_cache(maxsize=64)
def catalogued(model_type: str) -> Blueprint | None:
    wanted = f"{model_type}\t".encode(errors="replace")
    with gzip.open(CATALOGUE_FILE) as file:
        line = next((line for line in file if line.startswith(wanted)), None)
    return Blueprint.from_json(json.loads(line.removeprefix(wanted))) if line else None


def catalogued_types() -> list[str]:
    with gzip.open(CATALOGUE_FILE, "rt", encoding="utf-8") as file:
        return [line.partition("\t")[0] for line in file]
