"""Tells the Hub's failures apart: those that may pass, and those that will not."""

import httpx2
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

# What waiting cannot mend, though it is a transport's error: a wrong HF_ENDPOINT, or a wrong request.
_MISTAKES = (httpx2.UnsupportedProtocol, httpx2.LocalProtocolError)
_NO_CONNECTION = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
# The server lacks a feature, which it will not gain.
_NOT_IMPLEMENTED = (501, 505)


def status_of(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    return response.status_code if isinstance(response, httpx2.Response) else None


def is_passing_status(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status not in _NOT_IMPLEMENTED)


def is_passing(error: Exception) -> bool:
    if status := status_of(error):
        return is_passing_status(status)
    return isinstance(error, httpx2.TransportError) and not isinstance(error, _MISTAKES)


def got_no_connection(error: Exception) -> bool:
    return isinstance(error, _NO_CONNECTION)


def requested_wait(error: Exception) -> float:
    """Gives the seconds that the server asked to be left alone for."""
    response = getattr(error, "response", None)
    if not isinstance(response, httpx2.Response):
        return 0
    if (after := response.headers.get("Retry-After", "")).isdecimal():
        return float(after)
    limit = parse_ratelimit_headers(response.headers) if response.status_code == 429 else None
    return limit.reset_in_seconds if limit else 0
