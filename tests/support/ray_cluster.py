"""Fixtures for a Ray cluster that reaches nothing but loopback."""

import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.files import write
from tests.support.programs import free_port

# Every Python process loads this. It logs where the process connects, and stops any other host being asked.
WATCHER = """
import sys

def watch(event, arguments):
    if event == "open" and str(arguments[0]).endswith("ray_bootstrap_config.yaml"):
        note("config", arguments[0])
    elif event == "socket.getaddrinfo":
        allow(arguments[0])
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        allow(arguments[1][0])

def allow(host):
    note("host", host)
    if host not in {loopback!r}:
        raise OSError("Only loopback may be reached.")

def note(kind, value):
    with open({log!r}, "a") as log:
        print(kind, value, file=log)

for word in sys.orig_argv:
    if word.startswith("--node-ip-address="):
        note("node", word.partition("=")[2])
sys.addaudithook(watch)
"""
LOOPBACK = {"127.0.0.1", "::1", "localhost"}


@pytest.fixture
def ray_home(monkeypatch, tmp_path_factory):
    """Unless its home has this file, Ray probes cloud metadata addresses as it starts."""
    home = tmp_path_factory.mktemp("home")
    write(home / "ray_bootstrap_config.yaml", "{}")
    monkeypatch.setenv("HOME", str(home))
    return home


@pytest.fixture
def watched(monkeypatch, tmp_path_factory):
    """Gives what child processes have logged so far, of one kind."""
    log = write(tmp_path_factory.mktemp("watcher") / "log", "")
    write(log.with_name("sitecustomize.py"), WATCHER.format(log=str(log), loopback=LOOPBACK))
    monkeypatch.setenv("PYTHONPATH", str(log.parent), prepend=os.pathsep)

    def logged(kind):
        lines = log.read_text().splitlines()
        return {line.partition(" ")[2] for line in lines if line.startswith(kind)}

    yield logged
    assert logged("host") | logged("node") <= LOOPBACK


@pytest.fixture
def cluster(monkeypatch, ray_home, watched):
    # One node on loopback, which reports to nobody.
    for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
        monkeypatch.setenv(name, "0")
    # `ray start` would still report that reports are off.
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    port = free_port()
    # Not under tmp_path: Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options = f"--head --block --port={port} --num-cpus=2 --include-dashboard=false --temp-dir={folder}"
        command = [
            Path(sys.executable).with_name("ray"),
            "start",
            *options.split(),
            "--object-store-memory=100000000",
        ]
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            env={**os.environ, "PYTHONUNBUFFERED": "1"},
        ) as head:
            try:
                assert any("runtime started" in line for line in head.stdout)
                yield f"127.0.0.1:{port}", head.pid, Path(folder)
            finally:
                head.terminate()


def busy_workers(session, task):
    listing = subprocess.check_output(["ps", "-o", "pid=,args=", "-s", str(session)], text=True)
    return [int(line.split()[0]) for line in listing.splitlines() if f"ray::{task}" in line]
