"""Tells visitors apart, and signs them in: with Hugging Face on a Space, and elsewhere with a token."""

import secrets

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from hubconv import HubconvError
from hubconv_space.recent import Recent
from hubconv_space.visitor import SignIn, Visitor, forwarded_address
from hubconv_space.web.plumbing import cookie, posted, set_cookie, to_page

VISITOR_COOKIE = "hubconv-visitor"
# What the page says when a sign-in comes back without an account, by the value of `notice` in its address.
NOTICES = {
    "declined": "You did not sign in. Your choices are kept, and a download needs no account.",
    "failed": "Signing in failed. Your choices are kept, so you can try again.",
    "bad-token": "The Hub did not accept that token, or could not be reached. Copy it again, and retry.",
}
_TOKEN_KEY_COOKIE = "hubconv-sign-in"
# Where Gradio's sign-in leaves the account, in a signed cookie that only the browser keeps.
_OAUTH_INFO = "oauth_info"
_RETURN_PATH = "/signed-in/"


class Accounts:
    def __init__(self, *, has_oauth: bool) -> None:
        self.has_oauth = has_oauth
        self._pasted: Recent[str, SignIn] = Recent(most=100, seconds=8 * 3600)
        # The forms of those who are signing in. A long one would not fit in Gradio's cookie.
        self._forms: Recent[str, str] = Recent(most=2000, seconds=3600)

    @property
    def routes(self) -> list[Route]:
        return [
            Route("/sign-in", self._with_oauth if self.has_oauth else self._with_token, methods=["POST"]),
            Route(_RETURN_PATH + "{key}", self._back_to_form),
            Route("/sign-out", self._sign_out, methods=["POST"]),
        ]

    def visitor(self, request: Request) -> Visitor:
        secret = cookie(request, VISITOR_COOKIE)
        address = forwarded_address(request.headers)
        sign_in = self._sign_in_of(request)
        if sign_in and sign_in.ends_within(0):
            return Visitor(secret, address, sign_in_has_expired=True)
        return Visitor(secret, address, sign_in)

    def after_failure(self, request: Request, error: Exception) -> Response:
        """Answers a request that raised. Gradio's routes do so when a visitor declines to sign in."""
        if not request.url.path.startswith("/login/"):
            return PlainTextResponse("The server hit a bug. Please report it.", status_code=500)
        notice = "declined" if request.query_params.get("error") == "access_denied" else "failed"
        key = request.query_params.get("_target_url", "").removeprefix(_RETURN_PATH)
        return to_page(f"{self._forms.get(key) or ''}&notice={notice}")

    def _sign_in_of(self, request: Request) -> SignIn | None:
        if not self.has_oauth:
            return self._pasted.get(cookie(request, _TOKEN_KEY_COOKIE))
        info = request.session.get(_OAUTH_INFO)
        if not info:
            return None
        return SignIn(info["userinfo"]["preferred_username"], info["access_token"], info.get("expires_at"))

    async def _with_oauth(self, request: Request) -> Response:
        key = secrets.token_hex(8)
        self._forms.put(key, (await posted(request)).get("state", ""))
        request.session.pop(_OAUTH_INFO, None)
        return RedirectResponse(f"/login/huggingface?_target_url={_RETURN_PATH}{key}", status_code=303)

    def _back_to_form(self, request: Request) -> Response:
        return to_page(self._forms.get(request.path_params["key"]) or "")

    async def _with_token(self, request: Request) -> Response:
        fields = await posted(request)
        state = fields.get("state", "")
        token = fields.get("token", "").strip()
        # Another site must not sign a visitor in to an account of its own.
        if not cookie(request, VISITOR_COOKIE):
            return to_page(f"{state}&notice=failed")
        try:
            sign_in = await run_in_threadpool(SignIn.with_token, token)
        except HubconvError:
            return to_page(f"{state}&notice=bad-token")
        key = secrets.token_hex(16)
        self._pasted.put(key, sign_in)
        response = to_page(state)
        set_cookie(response, _TOKEN_KEY_COOKIE, key)
        return response

    async def _sign_out(self, request: Request) -> Response:
        if self.has_oauth:
            request.session.pop(_OAUTH_INFO, None)
        self._pasted.remove(cookie(request, _TOKEN_KEY_COOKIE))
        return to_page((await posted(request)).get("state", ""))
