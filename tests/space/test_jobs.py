"""A job belongs to the server: who sees it, what it outlasts, and how it ends."""

import re
import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.hub import BOB
from tests.support.browser import convert, convert_button, in_address, query_of, settle, tick
from tests.support.files import contents
from tests.support.programs import free_port, wait_until
from tests.support.space import Gate, as_on_the_hub, running_space

pytestmark = [pytest.mark.browser, pytest.mark.usefixtures("upstream")]

DOWNLOAD = "source=lab/model&for=transformers&destination=download"
PUSH = "source=lab/model&for=transformers&destination=push"
REPO = "bob/model-FP8"


@pytest.fixture(scope="module")
def settings():
    return {"HUBCONV_RUNNING_JOBS": "1", "HUBCONV_WAITING_JOBS": "1", "HUBCONV_PATIENCE": "60s"}


def started(page, hub, held_at="GET .*/tokenizer.json"):
    """Starts the page's job, and gives the gate that it waits at."""
    gate = Gate(hub, held_at)
    convert(page)
    wait_until(lambda: gate.waiting)
    return gate


def status(page):
    return page.locator("#progress h2")


def cancel(page):
    page.get_by_role("button", name="Cancel").click()
    return page.locator("#stopped")


def test_a_job_outlasts_a_reload_a_dropped_connection_and_its_tab(hub, space, visit):
    page = visit(DOWNLOAD)
    gate = started(page, hub)
    page.reload()
    expect(status(page)).to_have_text("Converting…")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)
    tab = page.context.new_page()
    page.close()
    tab.goto(space.url)
    expect(tab.get_by_text("Your job for lab/model is running.")).to_be_visible()
    gate.open()
    wait_until(lambda: not space.job_folders)
    tab.get_by_role("link", name="lab/model as FP8").click()
    expect(tab.get_by_role("link", name="Download model-FP8.zip")).to_be_visible()
    tab.get_by_role("link", name="Back to these choices").click()
    expect(convert_button(tab)).to_be_enabled()
    expect(tab.get_by_role("link", name="Download")).to_have_count(0)


@pytest.mark.parametrize(("owner", "other"), [(None, None), (None, "alice"), ("bob", "alice")])
def test_nobody_else_sees_cancels_or_downloads_it(hub, space, visit, owner, other):
    page = visit(DOWNLOAD, owner)
    gate = started(page, hub)
    job_id = in_address(page)["job"]
    stranger = visit(query_of(page), other)
    expect(stranger.get_by_role("alert")).to_contain_text("No job of yours has this address.")
    expect(stranger.get_by_text("Your job")).to_have_count(0)

    def status_for(visitor, path, method="GET"):
        script = "([url, method]) => fetch(url, {method}).then(response => response.status)"
        return visitor.evaluate(script, [f"/jobs/{job_id}/{path}", method])

    assert status_for(stranger, "cancel", "POST") == 404
    gate.open()
    expect(page.locator("#job")).to_contain_text("Ready to download")
    assert [status_for(visitor, "files/0") for visitor in (page, stranger)] == [200, 404]


def test_its_owner_finds_and_cancels_it_from_another_browser(hub, visit):
    page = visit(PUSH, "bob")
    gate = started(page, hub)
    elsewhere = visit(DOWNLOAD, "bob")
    convert_button(elsewhere).click()
    expect(elsewhere.get_by_role("alert")).to_contain_text("You have a job here already.")
    elsewhere.get_by_role("link", name="Follow it").click()
    cancel(elsewhere)
    expect(page.locator("#stopped")).to_contain_text("Cancelled.")
    gate.open()


def test_the_queue_has_places_a_cancel_and_an_end(hub, visit):
    first, second, third = (visit(DOWNLOAD) for _ in range(3))
    gate = started(first, hub)
    convert(second)
    expect(status(second)).to_have_text("Waiting: you are number 1 in the queue")
    convert_button(third).click()
    expect(third.get_by_role("alert")).to_contain_text("The queue is full.")
    expect(cancel(second)).to_contain_text("Cancelled before it began.")
    convert(third)
    gate.open()
    expect(third.locator("#job")).to_contain_text("Ready to download")


def test_guests_at_one_address_take_turns_and_see_nothing_of_each_other(hub, visit):
    first, second = (visit(DOWNLOAD, extra_http_headers={"x-forwarded-for": "192.0.2.7"}) for _ in range(2))
    gate = started(first, hub)
    convert_button(second).click()
    expect(second.get_by_role("alert")).to_contain_text("A guest at your network address has a job")
    expect(second.get_by_role("link", name="Follow it")).to_have_count(0)
    gate.open()


@pytest.mark.parametrize(
    ("held_at", "step", "truth"),
    [
        ("GET /api/models/lab/model", "Planning…", "Nothing reached the Hub."),
        ("GET .*/tokenizer.json", "Converting…", f"The empty repo {REPO}, which this job made, was removed."),
        ("PUT /upload", "Uploading…", f"Nothing was published. The empty repo {REPO}"),
    ],
)
def test_cancel_stops_the_work_at_each_step(hub, space, visit, held_at, step, truth):
    page = visit(PUSH, "bob")
    gate = started(page, hub, held_at)
    expect(status(page)).to_have_text(step)
    assert not re.search(r"\b0 s", page.locator("#progress").inner_text())
    expect(cancel(page)).to_contain_text(truth)
    assert (REPO in hub.repos, space.job_folders) == (False, [])
    calls = len(hub.calls)
    gate.open()
    time.sleep(0.5)
    assert (len(hub.calls), hub.matching("/commit/")) == (calls, [])


@pytest.mark.parametrize(
    ("has_landed", "truth"), [(True, "fp8 was published to"), (False, "the Hub may still apply it")]
)
def test_a_cancel_during_the_commit_says_whether_it_landed(hub, visit, has_landed, truth):
    page = visit(PUSH, "bob")
    gate = started(page, hub, "/commit/")
    expect(status(page)).to_have_text("Committing…")
    expect(page.locator("#estimate")).to_be_empty()
    if has_landed:
        hub.answer(replace(gate.waiting[0]))
    stopped = cancel(page)
    expect(stopped).to_contain_text(truth)
    expect(stopped).not_to_contain_text("Nothing was published")
    assert REPO in hub.repos
    gate.open()


def test_a_cancel_that_the_hub_leaves_unanswered_promises_nothing(hub, visit):
    page = visit(PUSH, "bob")
    gates = [started(page, hub, "PUT /upload"), Gate(hub, f"GET /api/models/{REPO}")]
    expect(cancel(page)).to_contain_text(f"an empty repo may be left. Look at {hub.url}/{REPO}")
    for gate in gates:
        gate.open()


def test_an_outage_is_shown_and_waited_out(hub, visit):
    page = visit(PUSH, "bob")
    outage = hub.go_down_at("/preupload/", 503, 60)
    job = convert(page)
    expect(status(page)).to_have_text("Waiting for the Hub")
    expect(page.locator("#outage")).to_contain_text("(HTTP 503)")
    outage.until = 0
    expect(job).to_contain_text("Published")


def test_after_a_restart_each_visitor_hears_what_became_of_their_job(hub, visit, tmp_path_factory):
    port = free_port()
    folder = tmp_path_factory.mktemp("before")
    with running_space(hub, folder, port, **as_on_the_hub(hub)) as server:
        finished = visit(PUSH, "alice", server.url)
        expect(convert(finished)).to_contain_text("Published")
        cut_off = visit(PUSH, "bob", server.url)
        guest = visit(DOWNLOAD, url=server.url)
        gate = started(cut_off, hub)
        convert(guest)
        guest.goto("about:blank")
        assert not any(BOB.encode() in data for data in contents(folder).values())
    # The worker cleans up by itself once its server is gone.
    wait_until(lambda: REPO not in hub.repos)
    gate.open()
    # A Space starts again with an empty disk.
    with running_space(hub, tmp_path_factory.mktemp("after"), port, **as_on_the_hub(hub)) as server:
        expect(cut_off.get_by_role("alert")).to_contain_text(
            re.compile("has restarted.*did not finish", re.S)
        )
        finished.reload()
        expect(finished.get_by_role("alert")).to_contain_text(
            "had finished. Its result is in alice/model-FP8"
        )
        guest.goto(server.url)
        guest.get_by_role("link", name="See what became of it").click()
        expect(guest.get_by_role("alert")).to_contain_text("The download is gone.")
        settle(guest)
        tick(guest, "INT8")
        expect(guest.get_by_text("restarted")).to_have_count(0)
        expect(convert(cut_off)).to_contain_text("Published")
