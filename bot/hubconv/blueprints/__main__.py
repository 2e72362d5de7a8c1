"""Reads a config and its tensors' shapes as JSON, and prints their blueprint. `asking` starts it."""

import gc
import json
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hubconv.garbage import collect_garbage_rarely
from hubconv_core.models.blueprint import Blueprint

_MAX_FURTHER_BYTES = 2_000_000_000


def _limit_memory() -> None:
    """Allows only so much beyond what torch took to load. Only Linux enforces such a limit."""
    if sys.platform == "linux":
        import resource

        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit = data_pages * resource.getpagesize() + _MAX_FURTHER_BYTES
        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        if ceiling == resource.RLIM_INFINITY or limit < ceiling:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))


def _drawing_function(config: Mapping[str, Any]) -> Callable[..., Blueprint | None]:
    """Imports only the library that the config is for."""
    if "_class_name" in config:
        from hubconv.blueprints.denoisers import exact_denoiser_blueprint

        return exact_denoiser_blueprint
    from hubconv.blueprints.exact import exact_blueprint

    return exact_blueprint


def main() -> None:
    # This must come before torch is imported, which makes most of the objects.
    collect_garbage_rarely()
    question = json.load(sys.stdin)
    draw = _drawing_function(question["config"])
    shapes = {name: tuple(shape) for name, shape in question["shapes"].items()}
    _limit_memory()
    # Some models print as they are built.
    with redirect_stdout(sys.stderr):
        blueprint = draw(question["config"], shapes)
    if blueprint is None:
        sys.exit("The library cannot build this model.")
    print(json.dumps(asdict(blueprint)))
    # This spares the last collection, as the process exits.
    gc.freeze()


main()
