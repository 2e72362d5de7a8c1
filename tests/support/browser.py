"""Headless Chromium, and what a visitor does on the Space's page."""

import os
import re
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program

TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)
PHONE = {"viewport": {"width": 375, "height": 740}}
OLLAMA = "Ollama or LM Studio"
_QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
_LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def chromium(*, reaches_the_internet=False):
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    arguments = _QUIET if reaches_the_internet else [*_QUIET, *_LOOPBACK_ONLY]
    with sync_playwright() as playwright:
        path = program("chromium", "google-chrome")
        yield playwright.chromium.launch(executable_path=path, args=arguments, chromium_sandbox=not is_root)


def new_visitor(browser, **device):
    """A browser profile with no cookies."""
    context = browser.new_context(**device)
    context.set_default_timeout(TIMEOUT_MS)
    return context


def settle(page):
    """Waits until the page has answered the last change."""
    expect(page.locator("#page:not([data-busy])")).to_be_attached()


def fill(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    settle(page)


def tick(page, label):
    """Ticks the box or the round button whose label starts so."""
    name = re.compile(f"^{re.escape(label)}")
    page.get_by_role("radio", name=name).or_(page.get_by_role("checkbox", name=name)).check()
    settle(page)


def untick(page, label):
    page.get_by_role("checkbox", name=label).uncheck()
    settle(page)


def select(page, label, option):
    page.get_by_label(label, exact=True).select_option(label=option)
    settle(page)


def unfold(page, summary):
    page.locator("details:not([open]) > summary", has_text=summary).click()


def choose(page, source, app):
    fill(page, "Model", source)
    tick(page, app)


def sign_in(page, user, button="Sign in with Hugging Face"):
    page.get_by_role("button", name=button).click()
    page.get_by_text(f"Continue as {user}").click()
    expect(page.locator("#account")).to_contain_text(f"Signed in as {user}")
    settle(page)


def convert_button(page):
    return page.get_by_role("button", name="Convert", exact=True)


def convert(page):
    """Starts the job, and gives its page."""
    convert_button(page).click()
    job = page.locator("#job")
    expect(job).to_be_visible()
    return job


def ticked(page):
    return page.locator("[name=to]:checked").evaluate_all("boxes => boxes.map(box => box.value)")


def query_of(page):
    return urlsplit(page.url).query


def in_address(page):
    return dict(parse_qsl(query_of(page)))
