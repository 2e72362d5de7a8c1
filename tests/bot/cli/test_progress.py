"""Progress is a bar on a terminal, and a line now and then in a log."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest

from hubconv import Progress
from hubconv.cli import progress
from hubconv.job.results import OPERATIONS
from tests.support.files import llama_folder

GB = 10**9


def lines_for(states_by_second, monkeypatch, capsys):
    show = progress.PlainLines()
    for second, state in states_by_second.items():
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda second=second: second))
        show(state)
    return capsys.readouterr().err.splitlines()


def test_a_long_job_gives_hours_then_minutes_then_seconds(monkeypatch, capsys):
    done_by_second = {0: 0, 5: GB // 4, 20: GB, 11_400: 570 * GB, 11_980: 599 * GB}
    states = {second: Progress("converting", done, 600 * GB) for second, done in done_by_second.items()}
    assert lines_for(states, monkeypatch, capsys) == [
        "Converting: 0 B of 600.00 GB",
        "Converting: 1.00 GB of 600.00 GB, 50.0 MB/s, 3.3 h left",
        "Converting: 570.00 GB of 600.00 GB, 50.0 MB/s, 10 min left",
        "Converting: 599.00 GB of 600.00 GB, 50.0 MB/s, 20 s left",
    ]


def test_measuring_gives_a_percentage(monkeypatch, capsys):
    states = {0: Progress("measuring", 0, 400, OPERATIONS), 60: Progress("measuring", 100, 400, OPERATIONS)}
    assert lines_for(states, monkeypatch, capsys) == ["Measuring: 0%", "Measuring: 25%, 3 min left"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="It needs a pseudo-terminal.")
def test_a_terminal_gets_a_bar_and_stdout_stays_clean():
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "hubconv", "convert", llama_folder("source"), "--to", "fp8", "--json"]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        # Linux reports the end of a terminal as an error.
        with suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
        os.close(screen)
        (output,) = json.load(process.stdout)["outputs"]
    assert process.returncode == 0
    assert output["target"] == "fp8"
    bar, report = shown.decode().rsplit("━", 1)
    assert "Converting " in bar
    assert "fp8 for transformers" in report
