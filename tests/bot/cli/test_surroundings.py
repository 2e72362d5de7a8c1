"""Conversion works with no place for a kernel cache, with a damaged one, and with broken output streams."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hubconv
import hubconv_core
from tests.support.files import cli, contents, llama_folder, write

COMMAND = [sys.executable, "-m", "hubconv", "convert", "source", "--to", "fp8", "-o", "out"]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="It needs a shell and /dev/full."),
]


@pytest.fixture(autouse=True)
def expected():
    hubconv.convert(llama_folder("source"), "fp8", output="expected")
    return contents("expected")


def convert_with(**environment):
    shutil.rmtree("out", ignore_errors=True)
    result = cli(*COMMAND[3:], env={**os.environ, **environment})
    assert result.returncode == 0, result.stderr
    return result


def test_an_install_and_a_home_that_cannot_be_written_to(expected, monkeypatch):
    # Files stand where the folders would go, since permissions do not stop root.
    package = Path(hubconv_core.__file__).parent
    shutil.copytree(package, "install/hubconv_core", ignore=shutil.ignore_patterns("__pycache__"))
    write("install/hubconv_core/kernels/__pycache__", "")
    home = str(write("home", "").absolute())
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    result = convert_with(PYTHONPATH="install", HOME=home, XDG_CACHE_HOME=home, PYTHONVERBOSE="1")
    assert "install/hubconv_core/kernels/caching.py" in result.stderr
    assert contents("out") == expected
    assert not list(Path().rglob("*.nbi"))


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def test_a_damaged_kernel_cache_is_mended(expected):
    settings = {"NUMBA_CACHE_DIR": "cache", "NUMBA_DEBUG_CACHE": "1"}
    convert_with(**settings)
    for pattern, damage in (("*.nbi", lambda data: data[:30]), ("*.nbc", flip_a_bit)):
        for path in Path("cache").rglob(pattern):
            path.write_bytes(damage(path.read_bytes()))
        assert "data saved" in convert_with(**settings).stdout
        assert contents("out") == expected
    assert "data saved" not in convert_with(**settings).stdout


def in_shell(redirection):
    return subprocess.run(
        ["bash", "-c", f'"$@" --json {redirection}', "-", *COMMAND], capture_output=True, text=True
    )


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_broken_stderr_costs_nothing(expected, redirection):
    result = in_shell(redirection)
    assert (result.returncode, contents("out")) == (0, expected)
    assert json.loads(result.stdout)["outputs"][0]["status"] == "converted"


def test_all_streams_closed(expected):
    assert (in_shell("<&- >&- 2>&-").returncode, contents("out")) == (0, expected)


def test_a_reader_that_has_gone(expected):
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([*COMMAND, "--json"], stdout=writer, stderr=writer).returncode == 0
    os.close(writer)
    assert contents("out") == expected


def test_a_full_stdout_fails_but_keeps_the_output(expected):
    result = in_shell(">/dev/full")
    assert (result.returncode, contents("out")) == (1, expected)
    assert "could not be printed (No space left on device)" in result.stderr
    assert "Traceback" not in result.stderr
