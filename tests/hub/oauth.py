"""An OpenID provider, as a Space's "Sign in with Hugging Face" uses it."""

import base64
import hashlib
import hmac
import json
import time
from urllib.parse import parse_qsl, urlencode

CLIENT_ID = "space"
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
    """A page with a link for each account."""
    links = []
    for token, account in hub.accounts.items():
        answer = urlencode({"code": f"{token}:{call.query['nonce']}", "state": call.query["state"]})
        links += [
            f'<a href="{call.query["redirect_uri"]}&{answer}">Continue as {account.name}</a>'
        ] * account.can_write
    return 200, {"Content-Type": "text/html"}, " ".join(links).encode()


def issue_token(hub, call):
    token, nonce = dict(parse_qsl(call.body.decode()))["code"].split(":")
    name, now = hub.accounts[token].name, int(time.time())
    claims = {"iss": hub.url, "aud": CLIENT_ID, "sub": name, "iat": now, "exp": now + 3600, "nonce": nonce}
    claims |= {"name": name, "preferred_username": name, "profile": "", "picture": ""}
    signed = ".".join(_encoded(json.dumps(part).encode()) for part in ({"alg": "HS256", "kid": "1"}, claims))
    id_token = f"{signed}.{_encoded(hmac.digest(_KEY, signed.encode(), hashlib.sha256))}"
    body = {"access_token": token, "token_type": "bearer", "expires_in": 3600, "scope": "openid profile"}
    return 200, {}, {**body, "id_token": id_token}


ROUTES = [
    ("GET", r"/\.well-known/openid-configuration", configuration),
    ("GET", "/oauth/keys", keys),
    ("GET", "/oauth/authorize", authorize),
    ("POST", "/oauth/token", issue_token),
]
