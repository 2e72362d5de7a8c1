"""The command line's contract: streams, JSON and exit statuses."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import hubconv
from hubconv_core.tables.targets import TARGETS
from tests.support.files import blocks, cli, llama_folder, randn, save, write


def test_json_is_alone_on_stdout_and_true():
    llama_folder("source")
    plan, run = (cli("convert", "source", "--to", "FP8", "--json", *extra) for extra in (["--dry-run"], []))
    (planned,), (output,) = (json.loads(result.stdout)["outputs"] for result in (plan, run))
    assert (output["target"], output["loader"], output["url"]) == ("fp8", "transformers", None)
    assert [file["bytes"] for file in planned["files"]] == [file["bytes"] for file in output["files"]]
    for file in output["files"]:
        assert hashlib.sha256(Path(output["path"], file["path"]).read_bytes()).hexdigest() == file["sha256"]
    assert "/s, 0 s left" in run.stderr
    assert "\x1b" not in run.stderr


def test_a_dry_run_prints_the_plan():
    plan = cli("convert", llama_folder("source"), "--to", "fp8", "--dry-run").stdout
    for expected in (
        "Family: Language",
        "for transformers",
        "Convert to F8_E4M3",
        "Keep: embedding",
        "To fetch",
    ):
        assert expected in plan
    assert os.listdir() == ["source"]


def test_exit_statuses_and_errors():
    llama_folder("source")
    assert cli("convert", "source", "--to", "fp7").returncode == 2
    assert cli("convert", "source").returncode == 2
    failed, verbose = (cli("convert", "./nowhere", "--to", "fp8", *extra) for extra in ([], ["--verbose"]))
    assert (failed.returncode, failed.stdout, len(failed.stderr.splitlines())) == (1, "", 1)
    assert "Traceback" in verbose.stderr
    assert cli("convert", "source", "--to", "bf16", "-o", "out").returncode == 0
    assert cli("verify", "out", "--against", "source").returncode == 0
    write("out/LICENSE", "Other terms.")
    damaged = cli("verify", "out", "--json")
    assert (damaged.returncode, json.loads(damaged.stdout)["ok"]) == (1, False)


def test_inspect_shows_control_characters_as_text():
    save("x.safetensors", {**blocks(), "\x1b[2Jname": randn(2)})
    shown = cli("inspect", "x.safetensors", "--tensors").stdout
    assert "\\x1b[2Jname" in shown
    assert "8,263 parameters in 5 tensors" in shown


def test_a_terminal_gets_a_progress_bar():
    pty = pytest.importorskip("pty")
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "hubconv", "convert", llama_folder("source"), "--to", "safetensors"]
    subprocess.run(command, stderr=writer, check=True, env={**os.environ, "TERM": "xterm", "COLUMNS": "100"})
    assert "━".encode() in os.read(reader, 1 << 16)


def imported_by(*arguments):
    result = cli(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    return result.stdout, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_lists_the_targets_and_imports_nothing_heavy():
    text, modules = imported_by("convert", "--help")
    assert all(name in text for name in TARGETS)
    assert "typer" in modules
    assert not modules & {"numpy", "numba", "huggingface_hub"}


def test_a_conversion_imports_nothing_that_it_does_not_need():
    hubconv.convert(llama_folder("source"), "fp8", output="compiling-the-kernels")
    _, modules = imported_by("convert", "source", "--to", "fp8")
    assert "numba" in modules
    assert not modules & {"torch", "gguf", "huggingface_hub", "scipy.linalg"}
