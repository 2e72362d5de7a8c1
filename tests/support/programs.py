"""Outside programs, and servers that tests start."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

ROOT = Path(__file__).resolve().parents[2]


def program(*names):
    """A user's machine may lack it. CI may not."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def hub_environment(hub, folder, **extra):
    """For a server that outlives one test's own settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder), "TMPDIR": str(folder), "HF_HUB_DISABLE_XET": "1"}
    return {**inherited, **own, "HF_HUB_DISABLE_TELEMETRY": "1", **extra}


@contextmanager
def web_server(command, port, **options):
    url = f"http://127.0.0.1:{port}"

    def answers():
        assert process.poll() is None, "the server ended"
        try:
            return httpx2.get(f"{url}/gradio_api/info").is_success
        except httpx2.TransportError:
            return False

    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            wait_until(answers, 120)
            yield url
        finally:
            process.kill()
