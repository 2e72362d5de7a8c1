"""Uploads through Xet, in bounded memory and with the job's patience."""

import math
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import Any
from urllib.parse import quote

import httpx2
from huggingface_hub import constants

from hubconv.hub import patience
from hubconv.hub.client import Hub
from hubconv.hub.failures import status_of
from hubconv.uploading.payloads import Branch, Payload
from hubconv_core.engine.workers import SECONDS_BETWEEN_LOOKS, check_cancel, start_in_background
from hubconv_core.errors import HubconvError, OutsideFailure

# Each holds a block of 64 MB, and its compressed copy. Left alone, Xet goes up to 64 of them.
_CONNECTIONS = 3
_USERS_OWN_CONCURRENCY = re.compile("HF_XET_(HIGH_PERFORMANCE|HP|.*_UPLOAD_CONCURRENCY)")
_SILENT_SECONDS = 10
# One request that hangs is given this long, however little patience the job has.
_LEAST_STALL_SECONDS = 120


def is_used() -> bool:
    """Tells whether uploads go through Xet, by the Hub client's own rule."""
    return not constants.HF_HUB_DISABLE_XET and find_spec("hf_xet") is not None


def upload(hub: Hub, branch: Branch, payload: Payload, stop: threading.Event) -> None:
    """Sends the payload. After a failure it is read again, and Xet skips what has arrived."""
    while True:
        token = hub.token
        try:
            hub.retry(lambda: _Attempt(hub, stop).send(branch, payload))
        except httpx2.HTTPError as error:
            # Xet renews its own token with the one that it began with, and one from OIDC lasts an hour.
            if status_of(error) != 401 or hub.token == token:
                raise
        else:
            return


def as_http_error(error: ConnectionError) -> httpx2.HTTPError:
    """Gives Xet's error, whose status is only in its text, as the Hub client's."""
    found = re.search(r"HTTP status \w+ error \((\d{3})", str(error))
    if not found:
        return httpx2.NetworkError("Xet")
    request = httpx2.Request("POST", constants.ENDPOINT)
    return httpx2.HTTPStatusError("Xet", request=request, response=httpx2.Response(int(found[1])))


class _Attempt:
    """Xet repeats failed requests by itself, in silence. A second thread says so, and ends the wait."""

    def __init__(self, hub: Hub, stop: threading.Event) -> None:
        import hf_xet

        self._hub = hub
        self._stop = stop
        self._doing = hub.doing
        self._session = hf_xet.XetSession(config=hf_xet.XetConfig().with_config(_settings(hub)))
        self._commit: Any = None
        # When the call that is now inside Xet began. None while the payload is being read.
        self._waiting_since: float | None = None
        self._has_stalled = False
        self._ended = threading.Event()

    def send(self, branch: Branch, payload: Payload) -> None:
        start_in_background(self._watch, self._stop)
        try:
            sha256 = self._stream(branch, payload)
        except BaseException as error:
            self._session.sigint_abort()
            check_cancel(self._stop)
            if self._has_stalled:
                self._hub.patience.end()
                cause = f"No data got through to the Hub while {self._doing}."
                raise OutsideFailure(cause, "Check the network, then run again.") from None
            if isinstance(error, ConnectionError):
                raise as_http_error(error) from None
            raise
        finally:
            self._ended.set()
        # Xet repeats a hash that it was given, so this checks only a piped file, which it hashes itself.
        if sha256 != payload.sha256:
            raise HubconvError(f"The file changed while {self._doing}.", "Run again.")

    def _stream(self, branch: Branch, payload: Payload) -> str:
        import hf_xet

        headers = self._hub.headers
        with self._waiting():
            self._commit = self._session.new_upload_commit(
                token_refresh_url=_token_url(branch),
                token_refresh_headers=headers,
                custom_headers={name: value for name, value in headers.items() if name != "authorization"},
            )
            stream = self._commit.start_upload_stream(sha256=payload.sha256 or hf_xet.COMPUTE_SHA256)
        for block in payload.blocks(0, payload.size, self._stop):
            with self._waiting():
                stream.write(block)
        with self._waiting():
            result = stream.finish()
            self._commit.wait_to_finish()
        return str(result.xet_info.sha256)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._waiting_since = time.monotonic()
        yield
        self._waiting_since = None

    def _watch(self) -> None:
        most_sent = 0
        moved_at = time.monotonic()
        is_announced = False
        while not self._ended.wait(SECONDS_BETWEEN_LOOKS):
            now = time.monotonic()
            sent = self._commit.progress().total_transfer_bytes_completed if self._commit else 0
            if sent > most_sent:
                most_sent = sent
                moved_at = now
            stalled_for = now - max(moved_at, self._waiting_since or now)
            left = max(self._hub.patience.seconds, _LEAST_STALL_SECONDS) - stalled_for
            self._has_stalled = left <= 0
            if self._has_stalled or self._stop.is_set():
                self._session.sigint_abort()
                return
            if stalled_for > _SILENT_SECONDS:
                is_announced = True
                self._hub.patience.announce(self._doing, "no data gets through", left)
            elif is_announced:
                self._hub.patience.announce_recovery()
                is_announced = False
        if is_announced and not self._has_stalled:
            self._hub.patience.announce_recovery()


def _token_url(branch: Branch) -> str:
    # For a pull request that is yet to be opened, the Hub client sends this very word.
    revision = quote(branch.revision, safe="") if branch.revision else "None?create_pr=1"
    return f"{constants.ENDPOINT}/api/models/{branch.repo}/xet-write-token/{revision}"


def _settings(hub: Hub) -> dict[str, object]:
    settings: dict[str, object] = {
        # More than the patience lasts for. Xet's default is five, with up to six minutes between them.
        "client.retry_max_attempts": math.ceil(hub.patience.seconds),
        "client.retry_base_delay": timedelta(seconds=patience.FIRST_WAIT_SECONDS),
        "client.retry_max_duration": timedelta(seconds=patience.LONGEST_WAIT_SECONDS),
    }
    if not any(map(_USERS_OWN_CONCURRENCY.fullmatch, os.environ)):
        settings["client.ac_max_upload_concurrency"] = _CONNECTIONS
    if constants.HF_HUB_DISABLE_TELEMETRY:
        settings["telemetry.enabled"] = False
    return settings
