"""A job that fails or is stopped says what reached the Hub, and leaves no empty repo unexplained."""

import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

import hubconv
from tests.hub import ALICE
from tests.support.files import failing
from tests.support.programs import wait_until
from tests.support.space import Gate

REPO = "alice/model-FP8"
pytestmark = pytest.mark.usefixtures("scratch", "upstream")


def push(to="fp8", **options):
    return hubconv.convert("lab/model", to, push=True, token=ALICE, **options)


def interrupted_at(gate, before_signal=lambda: None):
    """What the command line says when Ctrl-C comes while the Hub holds a request back."""
    command = [sys.executable, "-m", "hubconv", "convert", "lab/model", "--to", "fp8", "--push"]
    environment = {**os.environ, "HF_TOKEN": ALICE}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: gate.waiting)
        before_signal()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        return process.stderr.read()


@pytest.mark.parametrize("output", [None, "out"])
@pytest.mark.parametrize(("broken", "other"), [("FP8", "FP16"), ("FP16", "FP8")])
def test_a_failed_target_does_not_hide_the_published_one(hub, broken, other, output):
    hub.fail(f"model-{broken}/commit/", 400)
    with failing(f"committing to alice/model-{broken}") as caught:
        push("fp8,fp16", output=output)
    assert f"{other.lower()} was published to {hub.url}/alice/model-{other} (public)." in str(caught.value)
    assert hubconv.verify(f"alice/model-{other}").ok


def test_an_interrupted_commit_that_landed_is_reported_as_published(hub):
    gate = Gate(hub, "/commit/")
    said = interrupted_at(gate, lambda: hub.answer(replace(gate.waiting[0])))
    gate.open()
    assert f"fp8 was published to {hub.url}/{REPO} (public)." in said
    assert "Nothing" not in said


def test_an_interrupted_commit_that_may_yet_land_keeps_its_repo(hub):
    gate = Gate(hub, "/commit/")
    said = interrupted_at(gate)
    assert "has not appeared, but the Hub may still apply it" in said
    gate.open()
    wait_until(lambda: "hubconv.json" in hub.repos[REPO].files)
    assert push().outputs[0].status == "up to date"


def test_ctrl_c_during_a_first_push_removes_the_repo(hub):
    gate = Gate(hub, "PUT /upload")
    said = interrupted_at(gate)
    gate.open()
    assert f"The empty repo {REPO}, which this job made, was removed." in said
    assert REPO not in hub.repos


def cancelled_push(hub, meanwhile=lambda: None):
    cancel = threading.Event()
    hub.fail("GET .*/tokenizer.json", lambda _: (meanwhile(), cancel.set()))
    with pytest.raises(hubconv.Cancelled) as caught:
        push(cancel=cancel)
    return str(caught.value)


def test_cancel_removes_the_repo_that_the_job_made(hub):
    assert "was removed" in cancelled_push(hub)
    assert REPO not in hub.repos


def test_cancel_leaves_a_repo_that_was_there_before(hub):
    hub.add(REPO, {})
    assert cancelled_push(hub) == "Cancelled."
    assert REPO in hub.repos


def test_a_new_repo_that_someone_has_filled_stays(hub):
    cancelled_push(hub, lambda: hub.repos[REPO].update({"notes.txt": b"mine"}))
    assert hub.repos[REPO].files["notes.txt"] == b"mine"


def test_a_repo_that_cannot_be_removed_is_named(hub):
    hub.fail("repos/delete", 403)
    assert f"{hub.url}/{REPO}, which this job made, could not be removed" in cancelled_push(hub)


def test_a_failure_keeps_the_repo_only_for_the_sake_of_its_uploads(hub):
    hub.fail("GET /cdn/", 500, times=99, skip=2)
    with failing("was removed"):
        push()
    hub.faults.clear()
    hub.fail("/commit/", 400)
    with failing(f"empty public repo {hub.url}/{REPO} was left, so that running"):
        push()
    assert hub.repos[REPO].files.keys() == {".gitattributes"}
    assert push().outputs[0].status == "published"
