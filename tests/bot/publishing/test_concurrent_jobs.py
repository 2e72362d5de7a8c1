"""Jobs that publish at once all land, and end with one open pull request."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import hubconv
from hubconv.publishing import publication
from tests.hub import ALICE, BOB
from tests.support.files import failing
from tests.support.llama_cpp import save_model

pytestmark = pytest.mark.usefixtures("scratch")


@pytest.fixture
def tiny(hub):
    save_model("tiny", "llama")
    return hub.add("lab/tiny", Path("tiny"))


def propose(to="gguf:q8_0", token=ALICE):
    return hubconv.convert("lab/tiny", to, pr=True, token=token).outputs[0]


def at_once(hub, jobs):
    """No commit is answered until every job has sent its first."""
    barrier = threading.Barrier(len(jobs))
    hub.fail("/commit/", lambda _: barrier.wait(90), times=len(jobs))
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(lambda job: job(), jobs))


def open_numbers(repo):
    return [number for number, pr in enumerate(repo.prs, 1) if pr.status == "open"]


def test_a_second_type_is_added_to_the_title_and_description(tiny):
    propose("gguf:q8_0")
    propose("gguf:q4_0")
    (pr,) = tiny.prs
    assert pr.title.startswith("Add gguf:q8_0, gguf:q4_0 weights")
    assert all(name in pr.description for name in ("tiny-Q8_0.gguf", "tiny-Q4_0.gguf"))
    pr.title = "Renamed by the owner"
    propose("gguf:q5_0")
    assert (pr.title, "tiny-Q5_0.gguf" in pr.description) == ("Renamed by the owner", True)


@pytest.mark.parametrize("second_token", [ALICE, BOB], ids=["one user", "two users"])
def test_identical_pull_requests(hub, tiny, second_token):
    results = at_once(hub, [propose, lambda: propose(token=second_token)])
    assert (len(tiny.prs), open_numbers(tiny)) == (2, [1])
    assert {result.url for result in results} == {f"{hub.url}/lab/tiny/discussions/1"}


def test_pull_requests_for_different_types_become_one(hub, tiny):
    at_once(hub, [lambda: propose("gguf:q8_0"), lambda: propose("gguf:q4_0")])
    assert open_numbers(tiny) == [1]
    verified = hubconv.verify("hf://lab/tiny@refs/pr/1/gguf-llama.cpp")
    assert (verified.problems, verified.files) == ([], 2)


def land_the_first_commit(hub):
    return hub.answer(replace(hub.matching("/commit/")[0]))


def test_a_timed_out_commit_is_awaited_for_over_half_a_minute(hub, tiny, monkeypatch):
    monkeypatch.setattr("hubconv.hub.patience.FIRST_WAIT_SECONDS", 0.5)
    waited = []

    class Clock(threading.Event):
        def wait(self, timeout=None):
            waited.append(timeout)
            if sum(waited) > 30 and not tiny.prs:
                land_the_first_commit(hub)
            return False

    hub.fail("/commit/", 504)
    (output,) = hubconv.convert("lab/tiny", "gguf", pr=True, token=ALICE, cancel=Clock()).outputs
    assert (output.status, len(tiny.prs), len(hub.matching("/commit/"))) == ("published", 1, 1)


def test_a_commit_that_lands_just_before_its_repeat_leaves_one_open(hub, tiny):
    hub.fail("/commit/", 504)
    hub.fail("/commit/", lambda _: land_the_first_commit(hub))
    assert propose().url.endswith("/1")
    assert (len(tiny.prs), open_numbers(tiny)) == (2, [1])


def test_one_that_lands_after_the_job_has_ended_is_closed_by_the_next_run(hub, tiny):
    hub.fail("/commit/", 504)
    propose()
    land_the_first_commit(hub)
    assert "Pull request 2 repeated this one, and was closed." in propose().notes
    assert open_numbers(tiny) == [1]


def test_a_duplicate_that_someone_added_a_file_to_stays_open(hub, tiny):
    propose()
    land_the_first_commit(hub)
    tiny.prs[1].commits[-1].files["notes.txt"] = b"by hand"
    propose()
    assert open_numbers(tiny) == [1, 2]


@pytest.mark.slow
def test_fifteen_pushes_to_one_repo(hub, tiny):
    names = [f"copy{number}.gguf" for number in range(15)]
    for name in names:
        hubconv.convert("lab/tiny", "gguf", output=name)
    results = at_once(hub, [lambda name=name: hubconv.push(name, repo="all", token=ALICE) for name in names])
    assert {result.outputs[0].status for result in results} == {"published"}
    files = hub.repos["alice/all"].files
    listed = [output["files"][0]["path"] for output in json.loads(files["hubconv.json"])["outputs"]]
    assert sorted(listed) == sorted(names)
    assert files.keys() > set(names)


def test_a_repo_that_never_stops_moving_is_not_blamed_on_the_token(hub, tiny, monkeypatch):
    monkeypatch.setattr(publication, "_MOST_LOST_RACES", 8)
    hub.fail("/commit/", 412, times=99)
    with failing("Other commits to alice/tiny-GGUF came first 8 times"):
        hubconv.convert("lab/tiny", "gguf", push=True, token=ALICE)
