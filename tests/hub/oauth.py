"""The OpenID provider behind a Space's sign-in, and the exchange of a CI job's identity for a token."""

import base64
import hashlib
import hmac
import json
import time
from urllib.parse import parse_qsl, urlencode

from tests.hub.state import Refusal

CLIENT_ID = "space"
_WORKFLOW_IDENTITY = "the.workflows.identity"
_KEY = b"the signing key of the loopback hub"


def _encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def configuration(hub, call):
    routes = {"authorization_endpoint": "authorize", "token_endpoint": "token", "jwks_uri": "keys"}
    body = {name: f"{hub.url}/oauth/{route}" for name, route in routes.items()}
    return 200, {}, {**body, "issuer": hub.url, "id_token_signing_alg_values_supported": ["HS256"]}


def keys(hub, call):
    return 200, {}, {"keys": [{"kty": "oct", "kid": "1", "k": _encoded(_KEY)}]}


def authorize(hub, call):
    """A page with a link for each account, and one to decline."""
    declined = urlencode({"error": "access_denied", "state": call.query["state"]})
    links = [f'<a href="{call.query["redirect_uri"]}&{declined}">Decline</a>']
    for token, account in hub.accounts.items():
        answer = urlencode({"code": f"{token}:{call.query['nonce']}", "state": call.query["state"]})
        if account.can_write:
            links.append(f'<a href="{call.query["redirect_uri"]}&{answer}">Continue as {account.name}</a>')
    return 200, {"Content-Type": "text/html"}, " ".join(links).encode()


def identify_workflow(hub, call):
    """Plays GitHub's side, at the address that ACTIONS_ID_TOKEN_REQUEST_URL names."""
    return 200, {}, {"value": _WORKFLOW_IDENTITY}


def _exchange(hub, call):
    repo = hub.repos.get(call.json["resource"])
    if not repo or not repo.publisher_token or call.json["subject_token"] != _WORKFLOW_IDENTITY:
        raise Refusal(400, "invalid_grant")
    return 200, {}, {"access_token": repo.publisher_token, "token_type": "bearer", "expires_in": 3600}


def issue_token(hub, call):
    if call.headers.get("content-type") == "application/json":
        return _exchange(hub, call)
    token, nonce = dict(parse_qsl(call.body.decode()))["code"].split(":")
    name = hub.accounts[token].name
    now = int(time.time())
    claims = {"iss": hub.url, "aud": CLIENT_ID, "sub": name, "iat": now, "exp": now + 3600, "nonce": nonce}
    claims |= {"name": name, "preferred_username": name, "profile": "", "picture": ""}
    signed = ".".join(_encoded(json.dumps(part).encode()) for part in ({"alg": "HS256", "kid": "1"}, claims))
    id_token = f"{signed}.{_encoded(hmac.digest(_KEY, signed.encode(), hashlib.sha256))}"
    body = {"access_token": token, "token_type": "bearer", "scope": "openid profile"}
    return 200, {}, {**body, "expires_in": hub.sign_in_seconds, "id_token": id_token}


ROUTES = [
    ("GET", r"/\.well-known/openid-configuration", configuration),
    ("GET", "/oauth/keys", keys),
    ("GET", "/oauth/authorize", authorize),
    ("GET", "/github/actions/id-token", identify_workflow),
    ("POST", "/oauth/token", issue_token),
]
