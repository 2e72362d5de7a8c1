"""One caller's access to the Hub: their token, timeouts, retries, and errors as sentences."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import httpx2
from huggingface_hub import HfApi, constants, errors, get_session, get_token
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from hubconv.hub.failures import is_passing_status, status_of
from hubconv.hub.patience import Outage, Patience, default_seconds, note_that_the_hub_answered
from hubconv_core import __version__
from hubconv_core.errors import HubconvError, OutsideFailure
from hubconv_core.phrases import Phrase

# A token, None for the one that `hf auth login` or HF_TOKEN gives, or False for none.
Token = str | bool | None
Returned = TypeVar("Returned")

NETWORK_ERRORS = (httpx2.RequestError, ConnectionError)

# What this thread is doing on the Hub, or None outside hubconv's own calls. It completes 'while ...'.
_doing: ContextVar[str | None] = ContextVar("doing", default=None)


class HubUnreachable(OutsideFailure):
    """The Hub gave no answer at all, so a cached copy may stand in."""


class NotFound(OutsideFailure):
    """The repo does not exist, or is hidden from this token."""


class Hub:
    def __init__(
        self, token: Token, cancel: threading.Event | None = None, patience: float | None = None
    ) -> None:
        self._given = token
        self.cancel = cancel or threading.Event()
        self.patience = Patience(default_seconds() if patience is None else patience, self.cancel)

    @property
    def token(self) -> str | None:
        """Gives the caller's token.

        It is looked up at each use, since an OIDC token is renewed every hour.
        """
        ambient = self._given is None or self._given is True
        token = ((self._ambient_token() if ambient else self._given) or "").strip()  # type: ignore[union-attr]
        if not re.fullmatch(r"[!-~]*", token):
            raise HubconvError("The token has spaces or other stray characters in it.", "Copy it again.")
        return token or None

    def _ambient_token(self) -> str | None:
        """Gives the signed-in user's token.

        With HF_OIDC_RESOURCE set, the client trades the CI job's identity for a token, which can fail.
        """
        try:
            return _patiently(get_token, Outage(self.patience, "signing in"))
        except errors.OIDCError as error:
            raise OutsideFailure("Signing in with OIDC failed.", str(error)) from None
        except httpx2.HTTPError as error:
            status = status_of(error)
            cause = f"HTTP {status}" if status else type(error).__name__
            resource = os.environ.get("HF_OIDC_RESOURCE")
            raise OutsideFailure(
                f"Signing in with OIDC failed ({cause}).",
                f"Check that {resource}, which HF_OIDC_RESOURCE names, exists on the Hub, and that its "
                "settings list this workflow as a trusted publisher.",
            ) from None

    def prepare_session(self) -> httpx2.Client:
        """Gives the library's HTTP client, which it makes anew whenever a connection fails."""
        session = get_session()
        if _raise_passing_failure not in session.event_hooks["response"]:
            session.event_hooks["response"].append(_raise_passing_failure)
        if session.timeout.read is None:
            # The library's client would wait for ever, and most of its calls take no timeout.
            session.timeout = httpx2.Timeout(max(constants.HF_HUB_DOWNLOAD_TIMEOUT, 1) * 12, connect=10)
        return session

    @property
    def api(self) -> HfApi:
        self.prepare_session()
        return HfApi(token=self.token or False, library_name="hubconv", library_version=__version__)

    @property
    def headers(self) -> dict[str, str]:
        return build_hf_headers(
            token=self.token or False, library_name="hubconv", library_version=__version__
        )

    def retry(self, call: Callable[[], Returned]) -> Returned:
        """Makes a call to the Hub that is safe to repeat, and waits out failures that may pass."""
        returned = _patiently(call, self.outage())
        note_that_the_hub_answered()
        return returned

    @property
    def doing(self) -> str:
        return self.redact(_doing.get() or "talking to it")

    def outage(self) -> Outage:
        return Outage(self.patience, self.doing)

    @contextmanager
    def explaining(self, repo: str, doing: str) -> Iterator[None]:
        """Turns the client's errors into ours. `doing` completes 'while ...'."""
        outer = _doing.set(doing)
        try:
            yield
        except (httpx2.HTTPError, errors.OfflineModeIsEnabled, ConnectionError) as error:
            # Not chained: the client's own text can hold signed URLs, or a token that a proxy echoed.
            raise _kind_of(error)(*self._explain(error, self.redact(repo), self.redact(doing))) from None
        finally:
            _doing.reset(outer)

    def redact(self, text: str) -> str:
        token = self.token
        return text.replace(token, "***") if token else text

    def _explain(self, error: Exception, repo: str, doing: str) -> tuple[str, str | Phrase]:
        """Gives the cause and the remedy."""
        sign_in = "check that your token may read it" if self.token else Phrase("sign in (--token)")
        status = status_of(error)
        if isinstance(error, errors.GatedRepoError):
            page = f"{constants.ENDPOINT}/{repo}"
            return f"{repo} is gated.", Phrase("Accept its terms at {}, and {}.", page, sign_in)
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{repo} has no such revision.", "Check the branch, tag or commit."
        if isinstance(error, errors.RepositoryNotFoundError):
            remedy = Phrase("Check the name; if the repo is private, {}.", sign_in)
            return f"{repo} was not found on the Hub.", remedy
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"HF_HUB_OFFLINE is set, and the Hub is needed for {doing}.", "Unset it."
        if status is None:
            return (
                f"The connection to the Hub failed while {doing} ({type(error).__name__}).",
                "Check the network and HF_ENDPOINT, then run again.",
            )
        said = str(getattr(error, "server_message", None) or "").strip()
        detail = f"HTTP {status}: {self.redact(said)[:300]}" if said else f"HTTP {status}"
        if status == 401:
            return f"The Hub did not accept the token while {doing}.", "Make a new one, and sign in again."
        if status == 429:
            return (
                f"The Hub's rate limit was reached while {doing} ({detail}).",
                "Try again in a few minutes.",
            )
        if is_passing_status(status):
            return f"The Hub kept failing while {doing} ({detail}).", "Try again later."
        return (
            f"The Hub refused while {doing} ({detail}).",
            f"Check the name {repo}, and your token's permissions.",
        )


def _patiently(call: Callable[[], Returned], outage: Outage) -> Returned:
    while True:
        try:
            returned = call()
        except httpx2.HTTPError as error:
            outage.wait_after(error)
        else:
            outage.end()
            return returned


def _kind_of(error: Exception) -> type[HubconvError]:
    if isinstance(error, (*NETWORK_ERRORS, errors.OfflineModeIsEnabled)):
        return HubUnreachable
    # A gated repo raises a subclass, and does exist.
    if type(error) is errors.RepositoryNotFoundError:
        return NotFound
    return OutsideFailure


def _raise_passing_failure(response: httpx2.Response) -> None:
    """Keeps the library from waiting out a failure itself, which it does in silence and cannot be stopped."""
    if _doing.get() and is_passing_status(response.status_code):
        response.read()
        hf_raise_for_status(response)
