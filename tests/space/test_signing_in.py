"""Signing in, through the test Hub's OpenID provider as on a real Space, or locally with a token."""

import re

import pytest
from playwright.sync_api import expect

from tests.hub import BOB
from tests.support.browser import (
    choose,
    convert,
    convert_button,
    fill,
    in_address,
    query_of,
    select,
    settle,
    sign_in,
    tick,
)
from tests.support.files import contents
from tests.support.programs import wait_until
from tests.support.space import Gate, running_space

pytestmark = [pytest.mark.browser, pytest.mark.usefixtures("upstream")]

MODEL = "source=lab/model&for=transformers"
FRAME = """<iframe src="{url}" width="1100" height="700"></iframe>
<script>
  onmessage = ({{data}}) => "queryString" in data && history.replaceState(null, "", data.queryString);
</script>"""


def shorten_sign_in(page, seconds, hub, visit):
    """Gives the page a sign-in that ends so soon. It is made in another browser, so that no time is lost."""
    other = visit()
    hub.sign_in_seconds = seconds
    other.get_by_role("button", name="Sign in with Hugging Face").click()
    other.get_by_text("Continue as bob").click()
    expect(other.locator("#account")).to_contain_text(re.compile("Signed in|expired"))
    page.context.add_cookies([each for each in other.context.cookies() if each["name"] == "session"])
    hub.sign_in_seconds = 8 * 3600


def test_the_default_is_a_download_until_someone_signs_in(visit):
    expect(visit(MODEL).get_by_role("radio", name="A download")).to_be_checked()
    page = visit(user="bob")
    choose(page, "lab/model", "transformers")
    expect(page.get_by_role("radio", name="A new repo")).to_be_checked()


def test_signing_in_comes_before_convert_and_keeps_the_whole_form(hub, visit):
    # So many would not fit in the cookie that carries a sign-in.
    globs = "&".join(f"keep={'*' * length}.0.*" for length in range(1, 80))
    page = visit(f"{MODEL}&{globs}")
    tick(page, "A new repo")
    select(page, "Visibility", "Private")
    expect(page.locator("#plan")).to_contain_text(re.compile(r"you/model-FP8\s+Private"))
    expect(convert_button(page)).to_have_count(0)
    before = in_address(page)
    sign_in(page, "bob", "Sign in to convert")
    assert in_address(page) == before
    expect(convert(page)).to_contain_text("Published")
    assert hub.repos["bob/model-FP8"].private
    assert {call.token for call in hub.matching("^POST /api")} == {BOB}


def test_the_address_gives_another_visitor_the_same_form(visit):
    page = visit(MODEL)
    tick(page, "INT8")
    other = visit(query_of(page))
    assert other.locator("#choices").inner_text() == page.locator("#choices").inner_text()
    expect(other.get_by_role("checkbox", name="INT8")).to_be_checked()


@pytest.mark.parametrize(
    ("link", "message"), [("Decline", "You did not sign in."), ("Continue as bob", "Signing in failed.")]
)
def test_a_sign_in_that_ends_without_an_account_comes_back_to_the_form(hub, visit, link, message):
    hub.fail("POST /oauth/token", 500)
    page = visit(f"{MODEL}&destination=push&visibility=private")
    page.get_by_role("button", name="Sign in to convert").click()
    page.get_by_text(link).click()
    expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.get_by_label("Visibility")).to_have_value("private")


def test_after_the_sign_in_expires_the_page_says_so_and_starts_nothing(hub, visit):
    hub.sign_in_seconds = 1800
    page = visit(f"{MODEL}&destination=push", "bob")
    expect(page.locator("#plan")).to_contain_text("Your sign-in ends within the hour")
    shorten_sign_in(page, -1, hub, visit)
    convert_button(page).click()
    expect(page.get_by_role("alert")).to_contain_text("Your sign-in has expired. Nothing was started.")
    expect(page.get_by_role("button", name="Sign out")).to_have_count(0)
    assert "bob/model-FP8" not in hub.repos
    sign_in(page, "bob", "Sign in to convert")
    expect(convert_button(page)).to_be_enabled()


def test_a_sign_in_that_expires_during_the_job_is_named_as_the_cause(hub, visit):
    page = visit(f"{MODEL}&destination=push", "bob")
    gate = Gate(hub, "PUT /upload")
    shorten_sign_in(page, 9, hub, visit)
    convert(page)
    expect(page.locator("#account")).to_contain_text("Your sign-in has expired.")
    expect(page.get_by_role("alert")).to_contain_text("If you started it while signed in, sign in again.")
    hub.fail("/commit/", 401)
    gate.open()
    sign_in(page, "bob")
    expect(page.get_by_role("alert")).to_contain_text("Your sign-in expired during the job.")


def test_signing_out_keeps_the_form_and_hides_the_accounts_jobs(visit):
    page = visit(f"{MODEL}&destination=push", "alice")
    expect(convert(page)).to_contain_text("Published")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("alert")).to_contain_text("No job of yours has this address.")
    expect(page.get_by_role("button", name="Sign in to convert")).to_be_visible()


def test_in_the_hubs_frame_the_outer_address_keeps_the_job(hub, space, visit):
    page = visit()
    page.context.grant_permissions(["local-network-access"])

    def serve_outer_page(route):
        url = f"{space.url}/?{route.request.url.partition('?')[2]}&__theme=dark"
        route.fulfill(body=FRAME.format(url=url), content_type="text/html")

    # The browser itself answers for the Hub's page, so nothing leaves this machine.
    page.route("https://huggingface.co/**", serve_outer_page)
    page.goto("https://huggingface.co/spaces/acme/hubconv?source=lab/model")
    frame = page.frame_locator("iframe")
    expect(frame.locator("html")).to_have_css("color-scheme", "dark")
    tick(frame, "transformers")
    gate = Gate(hub)
    convert(frame)
    page.wait_for_url(re.compile("job="))
    page.reload()
    expect(frame.get_by_role("button", name="Cancel")).to_be_visible()
    gate.open()
    expect(frame.locator("#job")).to_contain_text("Ready to download")


def test_without_the_pages_cookie_no_job_starts(space, visit):
    page = visit(MODEL)
    page.context.clear_cookies()
    convert_button(page).click()
    expect(page.get_by_role("alert")).to_contain_text("The page needs a cookie")
    assert not space.job_folders


def test_hubconv_serve_takes_a_pasted_token_and_stores_it_nowhere(hub, visit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    with running_space(hub, folder) as local:
        page = visit(f"{MODEL}&destination=pr", url=local.url)
        expect(page.locator("#plan")).to_contain_text("paste a token with write access")
        for token, answer in {
            "hf_wrong": "did not accept that token",
            f" {BOB} ": "Signed in as bob",
        }.items():
            fill(page, "Hugging Face token", token)
            page.get_by_role("button", name="Use token").click()
            expect(page.locator("#page")).to_contain_text(answer)
        settle(page)
        gate = Gate(hub, "/commit/")
        job = convert(page)
        wait_until(lambda: gate.waiting)
        assert not any(BOB.encode() in data for data in contents(folder).values())
        gate.open()
        expect(job.get_by_role("link", name="Open the pull request on lab/model")).to_be_visible()
        expect(job.locator(".model-card")).to_contain_text("Converted from lab/model")
        assert BOB not in page.url + page.content() + str(page.context.storage_state())
    assert hub.repos["lab/model"].prs[0].author == "bob"
