"""One caller's access to the Hub: their token, timeouts, retries, and errors as sentences."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import TypeVar

import httpx2
from huggingface_hub import HfApi, constants, errors, get_session, get_token
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers  # type: ignore[attr-defined]

from hubconv_core import __version__
from hubconv_core.errors import Cancelled, HubconvError
from hubconv_core.phrases import Phrase

# A token, None for the one that `hf auth login` or HF_TOKEN gives, or False for none.
Token = str | bool | None
Returned = TypeVar("Returned")

ATTEMPTS = 6
FIRST_WAIT_SECONDS = 0.5
MAX_WAIT_SECONDS = 330
_PASSING_STATUSES = frozenset((408, 429, 500, 502, 503, 504))
NETWORK_ERRORS = (httpx2.RequestError, ConnectionError)


class HubUnreachable(HubconvError):
    """The Hub gave no answer at all, so a cached copy may stand in."""


class NotFound(HubconvError):
    """The repo does not exist, or is hidden from this token."""


class Hub:
    def __init__(self, token: Token, cancel: threading.Event | None = None) -> None:
        self._given = token
        self.cancel = cancel or threading.Event()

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
            return self.retry(get_token)
        except errors.OIDCError as error:
            raise HubconvError("Signing in with OIDC failed.", str(error)) from None
        except httpx2.HTTPError as error:
            status = status_of(error)
            cause = f"HTTP {status}" if status else type(error).__name__
            resource = os.environ.get("HF_OIDC_RESOURCE")
            raise HubconvError(
                f"Signing in with OIDC failed ({cause}).",
                f"Check that {resource}, which HF_OIDC_RESOURCE names, exists on the Hub, and that its "
                "settings list this workflow as a trusted publisher.",
            ) from None

    @property
    def api(self) -> HfApi:
        session = get_session()
        if session.timeout.read is None:
            # The library's client would wait for ever, and most of its calls take no timeout.
            session.timeout = httpx2.Timeout(max(constants.HF_HUB_DOWNLOAD_TIMEOUT, 1) * 12, connect=10)
        return HfApi(token=self.token or False, library_name="hubconv", library_version=__version__)

    @property
    def headers(self) -> dict[str, str]:
        return build_hf_headers(
            token=self.token or False, library_name="hubconv", library_version=__version__
        )

    def retry(self, call: Callable[[], Returned], attempts: int = ATTEMPTS) -> Returned:
        """Makes a call that is safe to repeat, and tries again after a failure that may pass."""
        for attempt in count(1):
            try:
                return call()
            except Exception as error:
                if attempt >= attempts or not is_passing(error):
                    raise
                self.wait_after(error, attempt)
        raise AssertionError

    def wait_after(self, error: Exception, attempt: float) -> None:
        seconds = max(FIRST_WAIT_SECONDS * 2 ** (attempt - 1), _requested_wait(error))
        if seconds > MAX_WAIT_SECONDS:
            raise error
        if self.cancel.wait(seconds):
            raise Cancelled

    @contextmanager
    def explaining(self, repo: str, doing: str) -> Iterator[None]:
        """Turns the client's errors into ours. `doing` completes 'while ...'."""
        try:
            yield
        except (httpx2.HTTPError, errors.OfflineModeIsEnabled, ConnectionError) as error:
            # Not chained: the client's own text can hold signed URLs, or a token that a proxy echoed.
            raise _kind_of(error)(*self._explain(error, self.redact(repo), self.redact(doing))) from None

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
        if status in _PASSING_STATUSES:
            return f"The Hub kept failing while {doing} ({detail}).", "Try again later."
        return (
            f"The Hub refused while {doing} ({detail}).",
            f"Check the name {repo}, and your token's permissions.",
        )


def _kind_of(error: Exception) -> type[HubconvError]:
    if isinstance(error, (*NETWORK_ERRORS, errors.OfflineModeIsEnabled)):
        return HubUnreachable
    # A gated repo raises a subclass, and does exist.
    if type(error) is errors.RepositoryNotFoundError:
        return NotFound
    return HubconvError


def status_of(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    return response.status_code if isinstance(response, httpx2.Response) else None


def is_passing(error: Exception) -> bool:
    return isinstance(error, httpx2.TransportError) or status_of(error) in _PASSING_STATUSES


def _requested_wait(error: Exception) -> float:
    response = getattr(error, "response", None)
    if not isinstance(response, httpx2.Response):
        return 0
    if (after := response.headers.get("Retry-After", "")).isdecimal():
        return float(after)
    limit = parse_ratelimit_headers(response.headers) if response.status_code == 429 else None
    return limit.reset_in_seconds if limit else 0


@cache
def range_client() -> httpx2.Client:
    """Gives the client for ranges. The library closes its own under other threads when a connection fails."""
    return httpx2.Client(follow_redirects=True, headers={"Accept-Encoding": "identity"})
