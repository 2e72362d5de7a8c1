"""A running `hubconv serve`, and a job that waits until the test lets it go."""

import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.hub import ALICE, oauth
from tests.support.programs import free_port, hub_environment, web_server


@dataclass
class Space:
    url: str
    folder: Path

    @property
    def job_folders(self):
        return list(self.folder.glob("hubconv-scratch-*/job-*"))


def as_on_the_hub(hub):
    """The settings with which visitors sign in through the test Hub's OpenID provider."""
    return {
        "SYSTEM": "spaces",
        "SPACE_ID": "acme/hubconv",
        "OPENID_PROVIDER_URL": hub.url,
        "OAUTH_CLIENT_ID": oauth.CLIENT_ID,
        "OAUTH_CLIENT_SECRET": "secret",
        "OAUTH_SCOPES": "openid profile",
    }


@contextmanager
def running_space(hub, folder, port=None, **settings):
    """The server has a token of its own, which no job may use. It is killed at the end."""
    port = port or free_port()
    environment = hub_environment(hub, folder, HF_TOKEN=ALICE, **settings)
    with web_server(
        [sys.executable, "-m", "hubconv", "serve", "--port", port], port, env=environment, cwd=folder
    ) as url:
        yield Space(url, folder)


class Gate:
    """Holds back the requests that match, until it is opened."""

    def __init__(self, hub, pattern="GET .*/tokenizer.json"):
        self.waiting = []
        self._open = threading.Event()
        hub.fail(pattern, self._hold, times=99)

    def _hold(self, call):
        self.waiting.append(call)
        self._open.wait(90)

    def open(self):
        self._open.set()
