"""GET requests for weights, through urllib3.

The Hub client's httpx2 parses a body in Python, 64 kB at a time, and is then slower than a fast network.
Failures are raised as that client's errors all the same, so that all steps handle them alike.
"""

import http.client
import os
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from urllib.parse import unquote

import httpx2
import urllib3
from huggingface_hub import constants
from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

from hubconv_core.engine.workers import MAX_THREADS

_MAX_ERROR_BYTES = 1 << 20


class UntrustedCertificate(httpx2.RequestError):
    """Waiting would not mend it."""


@contextmanager
def get(url: httpx2.URL, headers: Mapping[str, str]) -> Iterator[urllib3.BaseHTTPResponse]:
    """Gives the response with its body unread. It follows no redirect."""
    try:
        response = _connections(_proxy_for(url.scheme, url.netloc.decode()), url.scheme).request(
            "GET",
            str(url),
            headers={**headers, "Accept-Encoding": "identity"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            preload_content=False,
            redirect=False,
            retries=False,
        )
        try:
            yield response
        finally:
            # A body that was read to its end has given its connection back already, and that stays open.
            response.close()
            response.release_conn()
    except urllib3.exceptions.HTTPError as error:
        if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args):
            raise UntrustedCertificate(url.host) from None
        raise httpx2.ReadError(type(error).__name__) from None


def read_into(response: urllib3.BaseHTTPResponse, buffer: memoryview) -> int:
    """Reads from the socket straight into the buffer. urllib3's own `readinto` goes through a copy."""
    if "Content-Encoding" in response.headers:
        return response.readinto(buffer)
    underlying: http.client.HTTPResponse = response._original_response  # type: ignore[attr-defined]
    try:
        count = underlying.readinto(buffer)
    except (OSError, http.client.HTTPException) as error:
        raise httpx2.ReadError(type(error).__name__) from None
    if count and underlying.length == 0:
        response.release_conn()
    return count


def raise_for_status(url: httpx2.URL, response: urllib3.BaseHTTPResponse) -> None:
    headers = {name: value for name, value in response.headers.items() if name.lower() != "content-encoding"}
    content = response.read(_MAX_ERROR_BYTES)
    request = httpx2.Request("GET", url)
    hf_raise_for_status(httpx2.Response(response.status, headers=headers, content=content, request=request))


def _proxy_for(scheme: str, host: str) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@cache
def _connections(proxy: str | None, scheme: str) -> urllib3.PoolManager:
    # The same certificates count as for the Hub client. Loading them takes a while.
    trust: ssl.SSLContext | None = httpx2.create_ssl_context() if scheme == "https" else None
    if proxy is None:
        return urllib3.PoolManager(maxsize=MAX_THREADS, ssl_context=trust)
    if proxy.startswith("socks"):
        from urllib3.contrib.socks import SOCKSProxyManager

        return SOCKSProxyManager(proxy, maxsize=MAX_THREADS, ssl_context=trust)
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
    return urllib3.ProxyManager(proxy, proxy_headers=headers, maxsize=MAX_THREADS, ssl_context=trust)


if hasattr(os, "register_at_fork"):
    # Two processes on one connection would take each other's bytes.
    os.register_at_fork(after_in_child=_connections.cache_clear)
