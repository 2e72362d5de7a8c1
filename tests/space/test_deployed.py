"""Checks a Space on the real Hub, for whoever sets HUBCONV_TEST_SPACE. See docs/space.md."""

import os
import re
import time
import uuid

import httpx2
import pytest
from gradio_client import Client
from huggingface_hub import HfApi, SpaceCard
from playwright.sync_api import expect

from tests.support import browser
from tests.support.browser import convert, convert_button, fill, settle, tick

pytestmark = [pytest.mark.network, pytest.mark.browser]

SPACE = os.environ.get("HUBCONV_TEST_SPACE")
# Opt-in: it needs an account, and it creates and deletes private repos there.
__test__ = bool(SPACE)

HUB = "https://huggingface.co"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Its ladder takes several minutes on two cores.
LARGE = "Qwen/Qwen3-1.7B"
LONG_SECONDS = 150
JOB_MS = 30 * 60_000
SHORT_SIGN_IN_MINUTES = 10


@pytest.fixture(autouse=True)
def hub():
    """Takes the place of the test Hub, so that the library talks to the real one."""
    return HfApi(HUB, token=os.environ["HUBCONV_TEST_TOKEN"])


@pytest.fixture
def host(hub):
    return hub.space_info(SPACE).host


@pytest.fixture
def new_name(hub):
    """Gives names for repos, which are deleted afterwards."""
    user = hub.whoami()["name"]
    names = []

    def name():
        names.append(f"{user}/hubconv-test-{uuid.uuid4().hex[:8]}")
        return names[-1]

    yield name
    for each in names:
        hub.delete_repo(each, missing_ok=True)


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium(reaches_the_internet=True) as launched:
        yield launched


def framed(chromium, query, **profile):
    """Opens the Space inside the Hub's page, and gives both."""
    page = browser.new_visitor(chromium, **profile).new_page()
    page.goto(f"{HUB}/spaces/{SPACE}?{query}")
    frame = page.frame_locator("iframe[src*='.hf.space']")
    settle(frame)
    return page, frame


def signed_in(chromium, query):
    page, frame = framed(chromium, query, storage_state=os.environ["HUBCONV_TEST_BROWSER_STATE"])
    frame.get_by_role("button", name="Sign in with Hugging Face").click()
    account = frame.get_by_text("Signed in as")
    # The Hub asks for consent only the first time.
    consent = frame.get_by_role("button", name="Authorize")
    expect(account.or_(consent)).to_be_visible()
    if consent.is_visible():
        consent.click()
    expect(account).to_be_visible()
    settle(frame)
    return page, frame


def test_signing_in_inside_the_frame_keeps_the_form_and_the_job(hub, chromium, new_name):
    repo = new_name()
    page, frame = signed_in(
        chromium, f"source={SMALL}&for=ollama&destination=push&visibility=private&repo={repo}"
    )
    # The frame must scroll, or Convert could be out of reach.
    expect(page.locator("iframe[src*='.hf.space']")).not_to_have_attribute("scrolling", "no")
    convert(frame)
    page.wait_for_url(re.compile("job="))
    page.reload()
    expect(frame.locator("#job")).to_contain_text("Published", timeout=JOB_MS)
    assert hub.model_info(repo).private


def test_the_scopes_allow_reading_and_proposing_and_no_other_writing(hub, chromium, new_name):
    source = new_name()
    hub.create_repo(source, private=True)
    for name in ("config.json", "model.safetensors"):
        hub.upload_file(path_or_fileobj=hub.hf_hub_download(SMALL, name), path_in_repo=name, repo_id=source)
    _, frame = signed_in(chromium, f"source={source}&for=transformers&destination=pr")
    expect(convert(frame)).to_contain_text("Proposed in a pull request", timeout=JOB_MS)
    assert [each.is_pull_request for each in hub.get_repo_discussions(source)] == [True]
    foreign = new_name()
    hub.create_repo(foreign, private=True)
    frame.get_by_role("link", name="Back to these choices").click()
    tick(frame, "A new repo")
    fill(frame, "Repo", foreign)
    expect(convert(frame).get_by_role("alert")).to_contain_text("This token cannot write", timeout=JOB_MS)
    assert hub.list_repo_files(foreign) == [".gitattributes"]


def test_the_proxy_names_a_guests_own_address(chromium):
    query = f"source={LARGE}&for=ollama&to=gguf:q8_0"
    _, first = framed(chromium, query)
    # Both are on this machine, whatever the second says of itself.
    _, second = framed(chromium, query, extra_http_headers={"x-forwarded-for": "192.0.2.7"})
    convert(first)
    try:
        convert_button(second).click()
        expect(second.get_by_role("alert")).to_contain_text("A guest at your network address has a job")
    finally:
        first.get_by_role("button", name="Cancel").click()
        expect(first.locator("#stopped")).to_be_visible()


def test_the_proxy_lets_a_long_call_and_a_slow_download_through(host):
    caller = Client(host, token=False, download_files=False)
    began = time.monotonic()
    job = caller.submit(
        source=LARGE, to="gguf:iq3_m,iq3_s,iq4_xs", destination="download", api_name="/convert"
    )
    job.result(timeout=JOB_MS / 1000)
    assert time.monotonic() - began > LONG_SECONDS, "The job was too quick to tell. Choose a larger model."
    with httpx2.stream("GET", job.outputs()[-1]["download"]["url"], timeout=60) as response:
        size = int(response.headers["content-length"])
        received = 0
        for chunk in response.iter_bytes(2**20):
            received += len(chunk)
            time.sleep(LONG_SECONDS * len(chunk) / size)
    assert received == size


def test_a_sign_in_that_expires_during_a_job(hub, chromium, new_name):
    minutes = SpaceCard.load(SPACE, token=hub.token).data["hf_oauth_expiration_minutes"]
    if minutes > SHORT_SIGN_IN_MINUTES:
        pytest.skip(
            f"Set hf_oauth_expiration_minutes in the Space's README to {SHORT_SIGN_IN_MINUTES} or less."
        )
    repo = new_name()
    query = f"source={LARGE}&for=ollama&to=gguf:ladder&destination=push&visibility=private&repo={repo}"
    page, frame = signed_in(chromium, query)
    page.wait_for_timeout(minutes * 60_000 - 45_000)
    convert(frame)
    expect(frame.locator("#account")).to_contain_text("Your sign-in has expired", timeout=JOB_MS)
    frame.get_by_role("button", name="Sign in with Hugging Face").click()
    expect(frame.locator("#stopped")).to_contain_text("Your sign-in expired during the job", timeout=JOB_MS)
    assert not hub.file_exists(repo, "hubconv.json")
