"""The page in headless Chromium, signed in through the test Hub's OpenID provider as on a real Space."""

import os
import re
import time
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import hubconv
from tests.hub import BOB, oauth
from tests.support.cards import language_model
from tests.support.files import blocks, llama_folder, ltx2, randn, save
from tests.support.programs import program, wait_until
from tests.support.space import Gate, running_space

pytestmark = pytest.mark.browser

expect.set_options(timeout=60_000)
QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def space(_server, tmp_path_factory):
    settings = {"SYSTEM": "spaces", "SPACE_ID": "acme/hubconv", "OPENID_PROVIDER_URL": _server.url}
    settings |= {
        "OAUTH_CLIENT_ID": oauth.CLIENT_ID,
        "OAUTH_CLIENT_SECRET": "secret",
        "OAUTH_SCOPES": "openid profile",
    }
    with running_space(_server, tmp_path_factory.mktemp("space"), **settings) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        path = program("chromium", "google-chrome")
        yield playwright.chromium.launch(executable_path=path, args=QUIET, chromium_sandbox=not is_root)


@pytest.fixture
def visit(browser, space):
    contexts = []

    def open_page(user=None, url=None, **device):
        contexts.append(browser.new_context(**device))
        contexts[-1].route(
            lambda address: not address.startswith("http://127.0.0.1:"), lambda route: route.abort()
        )
        page = contexts[-1].new_page()
        page.goto(url or space.url)
        if user:
            page.get_by_role("button", name="Sign in with Hugging Face").click()
            page.get_by_text(f"Continue as {user}").click()
            expect(page.get_by_role("button", name=f"Logout ({user})")).to_be_visible()
        return page

    yield open_page
    for context in contexts:
        context.close()


def choose(page, source):
    page.get_by_label("Model", exact=True).fill(source)
    expect(page.get_by_role("button", name="Convert", exact=True)).to_be_enabled()


def convert(page):
    page.get_by_role("button", name="Convert", exact=True).click()
    return page.locator("#status")


def test_paste_a_url_see_the_plan_convert_and_open_the_result(hub, upstream, visit):
    page = visit("bob")
    choose(page, f" {hub.url}/lab/model/tree/main ")
    expect(page.locator("#summary")).to_contain_text("Language model")
    size = hubconv.convert("source", "fp8").outputs[0].weight_bytes
    expect(page.get_by_label(f"fp8 · {size / 1000:.1f} kB · transformers", exact=True)).to_be_checked()
    expect(page.locator("#formats")).not_to_contain_text("fp8-e5m2")
    expect(page.get_by_role("row").filter(has_text="Python, with transformers")).to_contain_text("fp8")
    page.get_by_label("fp16 ·").check()
    page.get_by_label("Model", exact=True).press("Enter")
    page.wait_for_timeout(1500)
    expect(page.get_by_label("fp16 ·")).to_be_checked()
    status = convert(page)
    expect(status.get_by_role("link", name="Open bob/model-FP16")).to_be_visible()
    expect(status.get_by_role("table").first).to_contain_text("Weight error")
    assert status.get_by_role("img").first.evaluate("image => image.naturalWidth") > 100
    with page.expect_popup() as opened:
        status.get_by_role("link", name="Open bob/model-FP8").click()
    expect(opened.value.locator("body")).to_contain_text("base_model: lab/model")
    assert {call.token for call in hub.matching("^POST /api")} == {BOB}


@pytest.mark.parametrize("how", ["button", "closing the page"])
def test_cancel_really_stops_the_work(hub, upstream, space, visit, how):
    gate = Gate(hub)
    page = visit("bob")
    choose(page, "lab/model")
    status = convert(page)
    expect(status.get_by_role("progressbar").first).to_be_visible()
    wait_until(lambda: gate.waiting and space.job_folders)
    if how == "button":
        page.get_by_role("button", name="Cancel").click()
        expect(status).to_contain_text("Cancelled")
        expect(status).to_contain_text("bob/model-FP8, which this job made, was removed")
        expect(page.get_by_role("button", name="Convert", exact=True)).to_be_enabled()
    else:
        page.close()
    wait_until(lambda: not space.job_folders)
    assert "bob/model-FP8" not in hub.repos
    calls = len(hub.calls)
    gate.open()
    time.sleep(1)
    assert (len(hub.calls), hub.matching("/commit/")) == (calls, [])


def test_errors_are_sentences_in_the_page(upstream, visit):
    page = visit()
    page.get_by_label("Model", exact=True).fill("lab/typo")
    expect(page.get_by_role("alert")).to_contain_text("lab/typo was not found on the Hub.")
    expect(page.get_by_role("button", name="Convert", exact=True)).to_be_disabled()
    choose(page, "lab/model")
    expect(convert(page)).to_contain_text("Sign in, or choose a download.")


def test_choose_among_models_and_download_on_a_phone(hub, visit):
    for name in ("dev", "distilled"):
        save(f"source/ltx-{name}.safetensors", ltx2())
    hub.add("lab/ltx", Path("source"))
    page = visit(viewport={"width": 375, "height": 740}, color_scheme="dark")
    page.get_by_label("Model", exact=True).fill("lab/ltx")
    page.get_by_label("ltx-distilled.safetensors").click()
    expect(page.locator("#formats")).to_contain_text("ComfyUI")
    page.get_by_label("A download").check()
    with page.expect_download(timeout=60_000) as download:
        convert(page).get_by_role("link", name="Download ltx-FP8.zip").click(timeout=60_000)
    zipfile.ZipFile(download.value.path()).extractall("got")
    assert hubconv.verify("got/ltx-distilled_fp8.safetensors").ok
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_ladder_gets_one_card(hub, visit):
    hub.add("lab/tiny", language_model("llama-lm"))
    page = visit("bob")
    choose(page, "lab/tiny")
    page.get_by_label("fp8 ·").first.uncheck()
    page.get_by_label("gguf:ladder ·").check()
    card = convert(page).locator(".card")
    expect(card).to_contain_text("Recommended")
    expect(card).not_to_contain_text(re.compile("<details>|<!--"))
    assert "tiny-Q8_0.gguf" in hub.repos["bob/tiny-GGUF"].files


def test_markup_in_a_tensor_name_or_a_card_stays_text(hub, visit):
    markup = "<img src=x onerror=window.hit=1>${window.hit=1}{{7*7}}[a](javascript:1)"
    save("source/model.safetensors", {**blocks(), f"{markup}.weight": randn(64, 64) / 50})
    repo = hub.add("lab/markup", Path("source"))
    repo.update({"README.md": f"---\ntags: ['{markup}']\n---\n{markup}".encode()})
    hub.add("lab/refused", save("other/model.safetensors", {markup: randn(8, 8, 8)}).parent)
    page = visit()
    choose(page, "lab/markup")
    # Only a quantized output's card lists the tensors that were kept.
    page.get_by_label("bf16 ·").first.uncheck()
    page.get_by_label("fp8 ·").check()
    page.get_by_label("A download").check()
    expect(convert(page).locator(".card")).to_contain_text(markup)
    page.get_by_label("Model", exact=True).fill("lab/refused")
    expect(page.locator("#summary")).to_contain_text(markup)
    assert page.evaluate("window.hit") is None
    assert page.locator("img[src=x], a[href^=javascript]").count() == 0


def test_hubconv_serve_takes_a_pasted_token(hub, visit, tmp_path):
    hub.add("lab/model", llama_folder("source"))
    with running_space(hub, tmp_path) as local:
        page = visit(url=local.url)
        page.get_by_label("Hugging Face token").fill(BOB)
        choose(page, "lab/model")
        page.get_by_label("A pull request").check()
        expect(convert(page).get_by_role("link", name="Open lab/model/discussions/1")).to_be_visible()
    assert hub.repos["lab/model"].prs[0].author == "bob"
