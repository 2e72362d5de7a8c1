"""Posted forms, cookies, static files, and routes that take only some of a path's requests."""

import mimetypes
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from gradio.utils import get_space
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Match, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

_MAX_BODY_BYTES = 50_000
_COOKIE_SECONDS = 30 * 24 * 3600


class RouteIf(Route):
    """Leaves the requests that fail a condition to Gradio's route for the same path."""

    def __init__(self, path: str, endpoint: Callable[..., Any], condition: Callable[[Request], bool]) -> None:
        super().__init__(path, endpoint)
        self._condition = condition

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, details = super().matches(scope)
        if match is Match.NONE or self._condition(Request({**scope, **details})):
            return match, details
        return Match.NONE, {}


class PageFiles(StaticFiles):
    """Serves the styles and scripts. A browser must check its copies, since a deploy changes them."""

    def __init__(self) -> None:
        super().__init__(directory=Path(__file__).with_name("static"))
        # Windows' registry may call it plain text, which a browser refuses to run.
        mimetypes.add_type("text/javascript", ".js")

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["cache-control"] = "no-cache"
        return response


async def posted(request: Request) -> dict[str, str]:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise HTTPException(413)
    return dict(parse_qsl(body.decode(errors="replace")))


def to_page(query: str) -> Response:
    return RedirectResponse(f"/?{query}" if query else "/", status_code=303)


def cookie(request: Request, name: str) -> str:
    return unquote(request.cookies.get(name, ""))


def set_cookie(response: Response, name: str, value: str) -> None:
    """Sets a cookie that scripts cannot read. An empty value deletes it."""
    # A Space is framed by another site, and browsers then keep only cookies that are partitioned.
    scope = "SameSite=None; Secure; Partitioned" if get_space() else "SameSite=Lax"
    seconds = _COOKIE_SECONDS if value else 0
    response.headers.append(
        "set-cookie", f"{name}={quote(value)}; Path=/; Max-Age={seconds}; HttpOnly; {scope}"
    )
