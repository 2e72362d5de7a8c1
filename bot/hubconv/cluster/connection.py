"""A connection to a Ray cluster, for as long as a job or a batch runs."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.util import find_spec
from typing import Any

from hubconv.cluster import local
from hubconv_core.errors import OutsideFailure, missing_extra
from hubconv_core.phrases import Phrase

# How often a task is run again after its worker died.
RETRIES = 3
# The token must go to the same Hub as the caller's would.
_FORWARDED = ("HF_ENDPOINT", "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT", "HUBCONV_PATIENCE")
_FOR_EVERY_WORKER = {
    # The Hub client's retry warnings would put signed URLs in Ray's logs.
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def check_ray_is_installed() -> None:
    if not find_spec("ray"):
        raise missing_extra("ray", Phrase("--ray"))


@contextmanager
def connected_to(address: str) -> Iterator[dict[str, Any]]:
    """Connects, unless the caller has, and gives the tasks' `runtime_env`. Import Ray only inside."""
    for_workers = _FOR_EVERY_WORKER | {name: os.environ[name] for name in _FORWARDED if name in os.environ}
    options: dict[str, Any] = {}
    with ExitStack() as stack:
        # Ray prints its own warnings on stdout, which is for the result alone.
        stack.enter_context(redirect_stdout(sys.stderr))
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            yield {"env_vars": for_workers}
            return
        if address.strip().lower() == "local":
            address = "local"
            options = local.INIT_OPTIONS
            # Jobs need the real home, for `~` and the Hub cache.
            for_workers[local.HOME_VARIABLE] = os.path.expanduser("~")
            stack.enter_context(local.loopback_only())
        import ray

        try:
            ray.init(address, runtime_env={"env_vars": for_workers}, logging_level=logging.ERROR, **options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise OutsideFailure(
                f"Cannot reach a Ray cluster at {address} ({str(error)[:200]}).",
                "Check the address, or start one with `ray start --head`.",
            ) from error
        stack.callback(ray.shutdown)
        yield {}


def unfinished(error: Exception) -> str:
    """Words an error of Ray's own, whose text is a page of diagnostics."""
    return (
        f"Ray could not finish it ({type(error).__name__}). Check that every node has this version of "
        "hubconv, and enough memory."
    )
