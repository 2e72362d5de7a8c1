"""Each fault ends in the right result or in one clear error, and never in part of a model."""

import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import constants, get_session
from huggingface_hub.utils import _http

import hubconv
from tests.hub import ALICE, ALICE_READ_ONLY, BOB
from tests.support.files import cli, contents, failing, llama_folder

REPO = "alice/model-FP8"
pytestmark = pytest.mark.usefixtures("scratch", "upstream")


@pytest.fixture(autouse=True)
def _quick_library_retries(monkeypatch):
    monkeypatch.setattr(_http, "time", type("Clock", (), {"sleep": staticmethod(lambda _: None)}))


def publish(how="push", token=ALICE, **options):
    return hubconv.convert("lab/model", "fp8", token=token, **{how: True}, **options).outputs[0]


def landed(hub):
    histories = [repo.commits for repo in hub.repos.values()] + [
        pr.commits for pr in hub.repos["lab/model"].prs
    ]
    return [commit for history in histories for commit in history if commit.author]


def is_whole(hub, how):
    return (
        len(landed(hub)) == 1 and hubconv.verify(REPO if how == "push" else "hf://lab/model@refs/pr/1/fp8").ok
    )


@pytest.mark.parametrize("how", ["push", "pr"])
@pytest.mark.parametrize(
    ("pattern", "kind"),
    [
        ("whoami|discussions", 503),
        ("validate-yaml|discussions", 502),
        ("preupload", 429),
        ("objects/batch", 500),
        ("PUT /upload", "lose reply"),
        ("/commit/", 429),
        ("/commit/", 503),
        ("/commit/", "lose reply"),
    ],
)
def test_passing_faults(hub, how, pattern, kind):
    fault = hub.fail(pattern, kind)
    assert publish(how).status == "published"
    assert fault.fired
    assert is_whole(hub, how)


def test_a_lost_reply_to_creating_the_repo(hub):
    hub.fail("repos/create", "lose reply")
    publish()
    assert is_whole(hub, "push")


def test_retry_after_is_obeyed(hub):
    times = []
    hub.fail("/commit/", 429, headers={"Retry-After": "1"})
    hub.fail("validate-yaml", lambda _: times.append(time.monotonic()), times=9)
    publish()
    assert times[-1] - times[-2] >= 1


@pytest.mark.parametrize("how", ["push", "pr"])
def test_a_commit_that_lands_but_times_out(hub, how, monkeypatch):
    monkeypatch.setattr(get_session(), "timeout", 0.5)
    hub.fail("/commit/", "stall")
    assert publish(how).status == "published"
    assert len(hub.matching("/commit/")) == 1
    assert is_whole(hub, how)


def test_a_pull_request_that_appears_only_after_the_timeout_is_not_doubled(hub):
    hub.fail("/commit/", 504)
    hub.fail("discussions$", lambda _: hub.answer(replace(hub.matching("/commit/")[0])), skip=4)
    assert publish("pr").status == "published"
    assert is_whole(hub, "pr")


def test_another_commit_in_between_is_kept(hub):
    hub.fail("/commit/", lambda _: hub.repos[REPO].update({"notes.txt": b"theirs"}))
    publish()
    assert hub.repos[REPO].files["notes.txt"] == b"theirs"
    assert is_whole(hub, "push")


def test_two_jobs_at_once_both_end_on_the_card(hub):
    other = threading.Thread(
        target=hubconv.convert,
        args=("lab/model", "bf16"),
        kwargs={"push": True, "repo": REPO, "token": ALICE},
    )
    hub.fail("/commit/", lambda _: (other.start(), other.join()))
    publish()
    assert [o["target"] for o in json.loads(hub.repos[REPO].files["hubconv.json"])["outputs"]] == [
        "bf16",
        "fp8",
    ]
    assert hubconv.verify(REPO).ok


@pytest.mark.parametrize(
    ("pattern", "kind", "message"),
    [
        ("PUT /upload", 500, "kept failing while uploading model"),
        ("objects/batch", 403, "refused while uploading model"),
        ("/commit/", 503, "kept failing while committing"),
        ("/commit/", 429, "rate limit was reached while committing"),
        ("/commit/", 400, "refused while committing"),
        ("GET /cdn/", 500, "kept failing while reading"),
    ],
)
def test_lasting_faults(hub, scratch, pattern, kind, message):
    hub.fail(pattern, kind, times=999, skip=2 if "cdn" in pattern else 0)
    with failing(message) as caught:
        publish(max_shard_size=9000)
    assert ALICE not in str(caught.value)
    assert landed(hub) == []
    assert len(list(scratch.iterdir())) == ("/commit/" in pattern) == ("was kept in" in str(caught.value))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": ALICE_READ_ONLY}, "cannot create alice/model-FP8.*write access"),
        ({"token": ALICE_READ_ONLY, "repo": "acme/old"}, "cannot write to acme/old.*write access"),
        ({"token": ALICE_READ_ONLY, "how": "pr"}, "cannot open a pull request.*write access"),
        ({"token": BOB, "repo": "acme/new"}, "cannot create acme/new"),
        ({"token": BOB, "repo": "acme/old", "output": "out"}, "cannot write to acme/old"),
        ({"token": "hf_revoked"}, "did not accept the token"),
        ({"token": "hf_two\nlines"}, "stray characters"),
        ({"how": "pr", "repo": "acme/closed"}, "disabled.*use --push"),
    ],
    ids=range(8),
)
def test_missing_rights_are_found_before_any_work(hub, options, message):
    hub.add("acme/old", {})
    hub.add("acme/closed", {}, prs_disabled=True)
    with failing(message):
        publish(**options)
    assert hub.bytes_served("GET /cdn/") < 1000
    assert not Path("out").exists()


def test_a_card_that_the_hub_rejects_is_found_before_any_work(hub, upstream):
    upstream.update({"README.md": b"---\nlicense: other\nlicense_link: javascript://x\n---\n"})
    with failing("rejects the card's metadata"):
        publish()
    assert REPO not in hub.repos


def test_cancel_during_an_upload(hub, scratch):
    cancel = threading.Event()
    hub.fail("PUT /upload", lambda _: (cancel.set(), time.sleep(0.5)))
    with pytest.raises(hubconv.Cancelled):
        publish(cancel=cancel, max_shard_size=5000)
    time.sleep(0.7)
    assert (landed(hub), list(scratch.iterdir()), len(hub.matching("PUT /upload"))) == ([], [], 1)


def test_the_next_run_clears_the_scratch_files_of_a_killed_one(hub, scratch):
    command = [sys.executable, "-m", "hubconv", "convert", "lab/model", "--to", "fp8", "--push"]
    with subprocess.Popen(command, env={**os.environ, "HF_TOKEN": ALICE}) as process:
        hub.fail("PUT /upload", lambda _: process.kill())
    assert list(scratch.rglob("*.partial"))
    publish()
    assert not list(scratch.iterdir())
    assert is_whole(hub, "push")


@pytest.mark.slow
@pytest.mark.usefixtures("route")
class TestBothUploadRoutes:
    @pytest.fixture(autouse=True)
    def _signed_in(self, monkeypatch):
        monkeypatch.setenv("HF_TOKEN", ALICE)

    @pytest.mark.parametrize("how", ["push", "pr"])
    def test_shards_arrive_intact(self, hub, how, route):
        hub.add("lab/model", llama_folder("big", layers=3, width=2400))
        result = cli("convert", "lab/model", "--to", "fp8", f"--{how}", "--max-shard-size", "6MB", "--json")
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout)["outputs"][0]["url"].startswith(hub.url)
        assert bool(hub.matching("/xorbs/")) == (route == "xet") != bool(hub.matching("PUT /upload"))
        assert is_whole(hub, how)

    @pytest.mark.parametrize("pattern", ["xet-write-token|objects/batch", "/commit/", "whoami", "/resolve/"])
    def test_the_token_appears_nowhere(self, hub, pattern):
        hub.fail(pattern, 403, times=99)
        result = cli("convert", "lab/model", "--to", "fp8", "--push", "-o", "out", "--verbose")
        assert result.returncode == 1
        assert "Traceback" in result.stderr
        assert "hit a bug" not in result.stderr
        written = [*contents(".").values(), *contents(Path(constants.HF_HUB_CACHE).parent).values()]
        assert not [
            text
            for text in (result.stdout.encode(), result.stderr.encode(), *written)
            if ALICE.encode() in text
        ]
