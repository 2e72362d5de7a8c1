"""Outages are waited out at every step. Mistakes are not."""

import threading
import time

import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

import hubconv
from hubconv.hub import patience
from hubconv.job.access import Access
from hubconv.job.given_files import open_given_file
from hubconv.uploading import xet as xet_route
from hubconv_core.phrases import Setting
from hubconv_core.units import parse_duration
from tests.hub import ALICE
from tests.support.files import cli, failing
from tests.support.programs import free_port, wait_until

REPO = "alice/model-FP8"
STEPS = [
    "GET /api/models/lab/model$",
    "lab/model/tree/",
    "lab/model/resolve/",
    "GET /cdn/",
    "whoami",
    "validate-yaml",
    "repos/create",
    "preupload",
    "objects/batch",
    "PUT /upload",
    "/commit/",
]
pytestmark = pytest.mark.usefixtures("scratch", "upstream")


@pytest.fixture(autouse=True)
def _quick_library_retries(monkeypatch):
    monkeypatch.setattr(_http, "time", type("Clock", (), {"sleep": staticmethod(lambda _: None)}))


def push(**options):
    return hubconv.convert("lab/model", "fp8", token=ALICE, **{"push": True} | options).outputs[0]


@pytest.mark.parametrize("kind", [503, "drop"])
@pytest.mark.parametrize("step", STEPS)
def test_an_outage_of_many_attempts_is_waited_out(hub, notices, step, kind):
    hub.go_down_at(step, kind, 0.3)
    assert push(patience="1m").status == "published"
    assert len([commit for commit in hub.repos[REPO].commits if commit.author]) == 1
    assert "Waiting for the Hub while" in notices()
    assert "The Hub answers again." in notices().rpartition("Waiting")[2]


@pytest.mark.parametrize("status", [429, 500, 520])
def test_the_notice_says_what_is_awaited_and_for_how_long(hub, notices, monkeypatch, status):
    monkeypatch.delenv("HUBCONV_PATIENCE")
    hub.fail("/commit/", status, times=9)
    push()
    cause = "its rate limit was reached" if status == 429 else f"HTTP {status}"
    assert notices().splitlines() == [
        f"Committing to {REPO}.",
        f"Waiting for the Hub while committing to {REPO} ({cause}), for up to 15 min more.",
        "The Hub answers again.",
    ]


def test_a_text_in_a_dataset_repo_is_waited_for(hub):
    hub.add("lab/texts", {"text.txt": b"Some words."})
    hub.go_down_at("datasets/.*/resolve/", "drop", 0.3)
    blob, _ = open_given_file(Setting("text"), "hf://datasets/lab/texts/text.txt", Access(patience=60))
    assert blob.read(0, blob.size) == b"Some words."


def test_a_token_that_was_pasted_as_the_source_is_in_no_notice(hub, notices):
    hub.fail("GET /api/models/", 503, times=4)
    with failing("not found"):
        hubconv.convert(f"lab/{ALICE}", "fp8", token=ALICE, patience=60)
    assert "looking up lab/***" in notices()


def test_a_pull_request_is_opened_once_after_an_outage(hub):
    hub.go_down_at("/commit/", "drop", 0.5)
    push(push=False, pr=True, patience=60)
    assert len(hub.repos["lab/model"].prs) == 1


def test_patience_ends_and_the_clean_up_does_not_wait_again(hub, notices):
    hub.go_down_at("PUT /upload", 503, 600)
    with failing("kept failing while uploading.*could not be removed"):
        push(patience="1s")
    assert notices().count("Waiting") == 1


def test_a_wait_that_the_hub_asks_for_must_fit_the_patience(hub):
    hub.fail("preupload", 429, headers={"Retry-After": "3600"})
    with failing("rate limit"):
        push(patience="15m")
    assert len(hub.matching("preupload")) == 1


@pytest.mark.parametrize(
    "step", ["lab/model/tree/", "GET /cdn/", "GET .*/tokenizer.json", "preupload", "/commit/"]
)
def test_cancel_ends_a_wait_in_any_thread(hub, step):
    cancel = threading.Event()
    hub.fail(step, 429, times=99, headers={"Retry-After": "600"})
    threading.Thread(target=lambda: (wait_until(lambda: hub.matching(step)), cancel.set())).start()
    with pytest.raises(hubconv.Cancelled):
        push(patience="1h", cancel=cancel)
    wait_until(lambda: not [each for each in threading.enumerate() if each.name == "hubconv-background"])


def test_a_failure_ends_the_waits_of_the_jobs_other_threads(hub):
    hub.fail("GET .*/tokenizer.json", 429, times=99, headers={"Retry-After": "600"})

    def crash(_progress):
        if hub.matching("tokenizer.json"):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        hubconv.convert("lab/model", "fp8", patience="1h", progress=crash)
    wait_until(lambda: not [each for each in threading.enumerate() if each.name == "hubconv-background"])


def test_mistakes_fail_at_once(hub, monkeypatch, notices):
    with failing("not found"):
        hubconv.convert("lab/modle", "fp8", patience="1h")
    hub.fail("GET /cdn/", 403, times=999)
    with failing("while reading model.safetensors"):
        hubconv.convert("lab/model", "fp8", patience="1h")
    for endpoint in (f"http://127.0.0.1:{free_port()}", "htp://127.0.0.1"):
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        with failing("Check the network and HF_ENDPOINT"):
            hubconv.convert("lab/model", "fp8", patience="1h")
    assert "while looking up" not in notices()


def test_a_hub_that_answered_before_is_waited_for_though_it_takes_no_connection(monkeypatch, notices):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    patience.note_that_the_hub_answered()
    with failing("connection to the Hub failed"):
        hubconv.convert("lab/model", "fp8", patience=1)
    assert "Waiting for the Hub while looking up lab/model (the connection failed)" in notices()


def test_a_servers_visitor_is_not_kept_waiting(hub, monkeypatch):
    monkeypatch.delenv("HUBCONV_PATIENCE")
    hub.fail("/tree/", 503, times=99)
    with failing("kept failing"):
        hubconv.inspect("lab/model", hub_only=True)


def test_expired_upload_links_are_renewed(hub):
    hub.part_bytes = 10_000
    hub.fail("PUT /upload/.*/3", lambda _: setattr(hub, "link_epoch", 1))
    push()
    assert hub.faults[0].fired and hubconv.verify(REPO).ok


@pytest.mark.usefixtures("xet")
class TestXet:
    @pytest.fixture(autouse=True)
    def _quick(self, monkeypatch):
        monkeypatch.setattr(patience, "FIRST_WAIT_SECONDS", 0.01)
        monkeypatch.setattr(patience, "LONGEST_WAIT_SECONDS", 0.2)
        monkeypatch.setattr(xet_route, "_SILENT_SECONDS", 0.2)

    @pytest.mark.parametrize("kind", [503, "drop"])
    @pytest.mark.parametrize("step", ["xet-write-token", "/xorbs/", "/shards"])
    def test_an_outage_is_waited_out_without_starting_again(self, hub, notices, step, kind):
        hub.go_down_at(step, kind, 1)
        push(patience="1m")
        assert "Waiting for the Hub while uploading model.safetensors (no data gets through)" in notices()
        assert hubconv.verify(REPO).ok

    def test_patience_ends(self, hub, monkeypatch):
        monkeypatch.setattr(xet_route, "_LEAST_STALL_SECONDS", 0)
        hub.fail("/xorbs/", lambda _: time.sleep(3), times=99)
        with failing("No data got through to the Hub while uploading model.safetensors"):
            push(patience=1)

    def test_cancel_ends_the_upload(self, hub):
        cancel = threading.Event()
        hub.fail("/xorbs/", lambda _: (cancel.set(), hub.fail("/xorbs/", 503, times=9999), time.sleep(0.5)))
        with pytest.raises(hubconv.Cancelled):
            push(patience="1h", cancel=cancel)
        wait_until(lambda: not [each for each in threading.enumerate() if each.name == "hubconv-background"])

    def test_a_refusal_is_not_waited_for(self, hub):
        hub.fail("xet-write-token", 403, times=99)
        with failing(r"refused while uploading model.safetensors \(HTTP 403\)"):
            push(patience="1h")


def test_the_command_line_prints_the_notice(hub):
    hub.fail("/tree/", 429, headers={"Retry-After": "3"})
    result = cli("convert", "lab/model", "--to", "fp8", "--dry-run", "--json", "--patience", "2 Hours")
    assert result.stderr.startswith("Waiting for the Hub while listing lab/model")
    assert "2 h" in result.stderr and result.stdout.startswith("{")


def test_durations_as_people_type_them(monkeypatch):
    assert [parse_duration(text) for text in ("0", "90", " 90S", "1.5 min", "2h")] == [0, 90, 90, 90, 7200]
    for text in ("soon", "-5", "5 days", "1h30m"):
        with failing("is not a duration", hubconv.UsageError):
            hubconv.convert("lab/model", "fp8", patience=text)
    monkeypatch.setenv("HUBCONV_PATIENCE", "long")
    with failing("HUBCONV_PATIENCE.*not a duration", hubconv.UsageError):
        hubconv.convert("lab/model", "fp8")
