import pytest

from tests.released import sources
from tests.support import browser
from tests.support.programs import wait_until
from tests.support.space import as_on_the_hub, running_space


@pytest.fixture(scope="module")
def settings():
    """The server's further environment. A module overrides it."""
    return {}


@pytest.fixture(scope="module")
def space(_server, tmp_path_factory, settings):
    folder = tmp_path_factory.mktemp("space")
    with running_space(_server, folder, **as_on_the_hub(_server), **settings) as running:
        yield running


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as launched:
        yield launched


@pytest.fixture
def visit(chromium, space):
    """Opens the page as a new visitor. The test fails if the page's script does."""
    contexts = []
    errors = []

    def open_page(query="", user=None, url=None, **device):
        contexts.append(browser.new_visitor(chromium, **device))
        contexts[-1].on("weberror", lambda failure: errors.append(failure.error))
        page = contexts[-1].new_page()
        page.goto(f"{url or space.url}/?{query}")
        browser.settle(page)
        if user:
            browser.sign_in(page, user)
        return page

    yield open_page
    for context in contexts:
        context.close()
    wait_until(lambda: not space.job_folders, 120)
    assert errors == []


@pytest.fixture
def wide(hub):
    """A language model that every app for those takes, as `lab/wide` and in the folder `wide`."""
    return hub.add("lab/wide", sources.build("wide"))
