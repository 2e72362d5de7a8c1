"""Asks the installed transformers about a model that the catalogue lacks, or does not explain."""

import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hubconv_core.models.blueprint import Blueprint
from hubconv_core.tensor import Spec


def ask_transformers(config: Mapping[str, Any], tensors: Mapping[str, Spec]) -> Blueprint | None:
    """Gives the blueprint for exactly this config, or None if no installed transformers can build it."""
    if not _may_know(config["model_type"]):
        return None
    from hubconv.blueprints.exact import exact_blueprint

    return exact_blueprint(config, tensors)


def _may_know(model_type: str) -> bool:
    """Looks for the type in the library's source, since importing it takes seconds."""
    library = find_spec("transformers")
    if not library or not library.origin or not find_spec("torch"):
        return False
    # A program that has imported it may have registered types of its own.
    if "transformers" in sys.modules:
        return True
    quoted = f'"{model_type}"'.encode(errors="replace")
    return any(quoted in file.read_bytes() for file in Path(library.origin).parent.glob("models/auto/*.py"))
