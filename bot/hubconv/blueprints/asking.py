"""Asks the installed transformers or diffusers about a model that the catalogue lacks, or does not explain.

A stranger's config can make a model's constructor run for hours, fill the memory or fetch from the Hub. So
the library builds it in a process of its own, which is offline and limited in time and memory.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hubconv_core.models.blueprint import Blueprint
from hubconv_core.models.recognition import is_transformers
from hubconv_core.tensor import Spec

MAX_BLOCKS = 10_000
MAX_SECONDS = 120
_COUNTS_BLOCKS = re.compile(r"(layers?|depths?|experts|blocks|labels)$")
_DENOISER_FOLDERS = ("transformers", "unets", "controlnets")
# diffusers imports a repo's own code into this package.
_REPOS_CODE = "diffusers_modules."


def ask_transformers(config: Mapping[str, Any], tensors: Mapping[str, Spec]) -> Blueprint | None:
    """Gives the blueprint for exactly this config, or None if no installed transformers can build it."""
    library = find_spec("transformers") if is_transformers(config) else None
    if not library or not library.origin or not find_spec("torch") or _has_too_many_blocks(config):
        return None
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    if _is_in_source(config["model_type"], Path(library.origin).parent):
        return _in_another_process(config, shapes)
    # The calling program may have registered the type, which no other process would know.
    if "transformers" in sys.modules:
        from hubconv.blueprints.exact import exact_blueprint

        return exact_blueprint(config, shapes)
    return None


def ask_diffusers(config: Mapping[str, Any], tensors: Mapping[str, Spec]) -> Blueprint | None:
    """Gives the blueprint for exactly this config, or None if no installed diffusers can build it."""
    library = find_spec("diffusers")
    if not library or not library.origin or not find_spec("torch") or _has_too_many_blocks(config):
        return None
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    class_name = str(config["_class_name"])
    if _is_denoiser_in_source(class_name, Path(library.origin).parent):
        return _in_another_process(config, shapes)
    if kind := _defined_by_this_program(class_name):
        from hubconv.blueprints.denoisers import exact_denoiser_blueprint

        return exact_denoiser_blueprint(config, shapes, kind)
    return None


def _is_denoiser_in_source(class_name: str, library: Path) -> bool:
    """Looks for the class among what the denoisers' packages export, since importing them takes seconds."""
    files = (library / "models" / folder / "__init__.py" for folder in _DENOISER_FOLDERS)
    return any(class_name in re.findall(r"\b[A-Z]\w+", file.read_text()) for file in files if file.is_file())


def _defined_by_this_program(class_name: str) -> type | None:
    """Finds a model class that is neither diffusers' nor a repo's, and that no other process would know."""
    base = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", None)
    pending: list[type] = [base] if base else []
    while pending:
        kind = pending.pop()
        if kind.__name__ == class_name and not kind.__module__.startswith(("diffusers.", _REPOS_CODE)):
            return kind
        pending += kind.__subclasses__()
    return None


def _has_too_many_blocks(config: Mapping[str, Any]) -> bool:
    for key, value in config.items():
        if isinstance(value, dict) and _has_too_many_blocks(value):
            return True
        if isinstance(value, int) and value > MAX_BLOCKS and _COUNTS_BLOCKS.search(key):
            return True
    return False


def _is_in_source(model_type: str, library: Path) -> bool:
    """Looks for the type in the library's source, since importing it takes seconds."""
    quoted = f'"{model_type}"'.encode(errors="replace")
    return any(quoted in file.read_bytes() for file in library.glob("models/auto/*.py"))


def _in_another_process(config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Blueprint | None:
    # Without -P, a repo's own `torch.py` in the working folder would be imported.
    command = [sys.executable, "-P", "-m", "hubconv.blueprints"]
    try:
        finished = subprocess.run(
            command,
            input=json.dumps({"config": config, "shapes": shapes}).encode(),
            capture_output=True,
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
            timeout=MAX_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError:
        return None
    return Blueprint.from_json(json.loads(finished.stdout))
