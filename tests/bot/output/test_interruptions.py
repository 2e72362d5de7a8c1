"""However a run ends, nothing looks finished that is not, and an older result survives."""

import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import hubconv
from hubconv.output.staging import Staging
from tests.support.files import cli, contents, failing, llama_folder, load_all, write
from tests.support.programs import program


@pytest.fixture
def stalled_run(hub):
    """A real process that is waiting for weights, over an older result in `out`."""
    hub.add("acme/model", llama_folder("source"))
    hubconv.convert("source", "fp16", output="out")
    reached = threading.Event()
    hub.fail("GET /cdn/", "stall", skip=2)
    hub.fail("GET .*/tokenizer.json", lambda _: reached.set())
    command = [
        sys.executable,
        "-m",
        "hubconv",
        "convert",
        "acme/model",
        "--to",
        "fp8",
        "-o",
        "out",
        "--overwrite",
    ]
    older = contents("out")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert reached.wait(60)
        yield process, older
        process.kill()
    hub.faults.clear()


@pytest.mark.parametrize("name", [name for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)])
def test_ctrl_c_exits_130_and_cleans_up(stalled_run, name):
    process, older = stalled_run
    process.send_signal(getattr(signal, name))
    assert process.wait(60) == 130
    assert "Traceback" not in process.stderr.read()
    assert contents("out") == older


def test_a_job_under_nohup_outlives_its_terminal(hub, upstream):
    command = [program("nohup"), sys.executable, "-m", "hubconv", "convert", "lab/model", "--to", "fp8"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        fault = hub.fail("GET .*/tokenizer.json", lambda _: process.send_signal(signal.SIGHUP))
    assert (process.returncode, fault.fired) == (0, 1)
    assert hubconv.verify("model-FP8").ok


def test_a_second_run_is_refused_and_a_rerun_clears_what_a_kill_left(stalled_run, hub):
    process, older = stalled_run
    with failing("Another hubconv is writing"):
        hubconv.convert("source", "fp8", output="out", overwrite=True)
    process.kill()
    process.wait()
    left = contents("out")
    assert all(left.pop(name) == content for name, content in older.items())
    assert left
    assert all(name.endswith((".partial", "/lock", "/journal")) for name in left)
    hub.faults.clear()
    hubconv.convert("acme/model", "fp8", output="out", overwrite=True)
    hubconv.convert("acme/model", "fp8", output="fresh")
    assert contents("out") == contents("fresh")


@pytest.mark.parametrize("moves", range(1, 15, 2))
def test_a_kill_while_files_move_into_place_is_undone_by_the_next_run(moves):
    hubconv.convert(llama_folder("source"), "fp16", output="out")
    older = contents("out")
    script = f"""
import os, hubconv
replace, left = os.replace, [{moves}]
def dying(source, destination):
    replace(source, destination)
    left[0] -= "hubconv-partial" in str(source) + str(destination)
    if not left[0]:
        os._exit(9)
os.replace = dying
hubconv.convert("source", "safetensors", output="out", overwrite=True, max_shard_size=9000)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert not Path("out/hubconv.json").exists() or hubconv.verify("out", "source").ok
    with Staging(Path("out").absolute()):
        pass
    assert {name: content for name, content in contents("out").items() if "/kept/" not in name} == older


def test_overwrite_removes_stale_shards_and_nothing_else():
    hubconv.convert(llama_folder("source"), "fp16", output="out", max_shard_size=9000)
    write("out/notes.txt", "mine")
    write("out/model-00009-of-00009.safetensors", "from some other tool")
    hubconv.convert("source", "fp8", output="out", overwrite=True)
    hubconv.convert("source", "fp8", output="fresh")
    assert contents("out") == {**contents("fresh"), "notes.txt": b"mine"}


def test_cancel_leaves_nothing():
    llama_folder("source")
    cancel = threading.Event()
    with pytest.raises(hubconv.Cancelled):
        hubconv.convert("source", "fp8", output="a/b", cancel=cancel, progress=lambda _: cancel.set())
    assert os.listdir() == ["source"]


def test_a_write_that_fails_leaves_nothing():
    resource = pytest.importorskip("resource")
    llama_folder("source", width=512)
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (700_000, 700_000))  # noqa: E731
    result = cli("convert", "source", "--to", "safetensors", preexec_fn=limit)
    assert (result.returncode, os.listdir()) == (1, ["source"])
    assert "File too large" in result.stderr


def test_a_source_that_changes_during_the_run_fails():
    assert load_all(llama_folder("source"))
    with failing("changed while it was being read"):
        hubconv.convert("source", "fp8", progress=lambda _: os.utime("source/model.safetensors", (1, 1)))
    assert os.listdir() == ["source"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILL_ROUNDS", 4))))
def test_a_kill_at_a_random_moment(seed):
    """The moment is a count of file operations, so that it is the same on every machine."""
    hubconv.convert(llama_folder("source", layers=4), "fp16", output="out")
    older = contents("out")
    hubconv.convert("source", "safetensors", output="fresh", max_shard_size=9000)
    script = f"""
import itertools, os, sys, hubconv
operations = itertools.count()
def watch(event, arguments):
    if event.startswith(("open", "os.")) and os.path.abspath("out") in str(arguments[0]):
        if next(operations) == {random.Random(seed).randrange(55)}:
            os._exit(9)
hubconv.convert("source", "safetensors", dry_run=True)
sys.addaudithook(watch)
hubconv.convert("source", "safetensors", output="out", overwrite=True, max_shard_size=9000)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    left = contents("out")
    fresh = contents("fresh")
    visible = {name: content for name, content in left.items() if not name.startswith(".")}
    assert visible.items() <= older.items() or visible.items() <= fresh.items()
    assert "hubconv.json" not in visible or visible in (older, fresh)
    assert visible == fresh or set(older.values()) <= set(left.values())
    hubconv.convert("source", "safetensors", output="out", overwrite=True, max_shard_size=9000)
    assert contents("out") == fresh
