"""Repo IDs and URLs, as people paste them."""

import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from hubconv_core.errors import UsageError
from hubconv_core.source.tree import as_text

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_REVISION = r"refs/(?:pr|convert)/[^/]+|[^/]+"
_REPO_ID = re.compile(rf"(?P<repo>{_NAME}(?:/{_NAME})?)/?(?:@(?P<revision>\S+))?")
_HF_URI = re.compile(
    rf"(?:models/)?(?P<repo>{_NAME}/{_NAME})(?:@(?P<revision>{_REVISION}))?(?:/(?P<path>.*))?"
)
_PAGE = re.compile(
    rf"(?P<repo>{_NAME}(?:/{_NAME})??)(?:/(?:"
    rf"(?:tree|blob|resolve|raw|blame|commits?)/(?P<revision>{_REVISION})(?:/(?P<path>.*))?"
    r"|discussions/(?P<pr>\d+)(?:/files)?|discussions|settings))?"
)
_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_HAS_HOST = re.compile(r"https?://|(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_NOT_MODELS = ("datasets/", "spaces/", "buckets/", "collections/")


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str | None = None
    # A file or folder in the repo.
    path: str = ""


def is_url(text: str) -> bool:
    return bool(_HAS_HOST.match(text)) or text.lower().startswith("hf://")


def parse_address(text: str) -> Address | None:
    """Reads a URL or a repo ID, and gives None for any other text."""
    text = as_text(text)
    if not is_url(text):
        found = _REPO_ID.fullmatch(text)
        return Address(found["repo"], found["revision"]) if found else None
    is_uri = text.lower().startswith("hf://")
    route = (text[5:] if is_uri else _route(text)).strip("/")
    if route.startswith(_NOT_MODELS):
        raise UsageError(f"That URL is among the Hub's {route.partition('/')[0]}.", "Give a model repo.")
    found = (_HF_URI if is_uri else _PAGE).fullmatch(route)
    if not found:
        raise UsageError("That URL names no model.", "Give one such as https://huggingface.co/org/model.")
    pr = found.groupdict().get("pr")
    revision = f"refs/pr/{pr}" if pr else unquote(found["revision"] or "") or None
    return Address(found["repo"].removesuffix(".git"), revision, unquote(found["path"] or ""))


def _route(text: str) -> str:
    from huggingface_hub import constants

    try:
        url = urlsplit(text if "://" in text else f"https://{text}")
    except ValueError:
        return ""
    # Only the host is ever shown: a pasted URL may carry a token.
    host = url.netloc.rpartition("@")[2].lower()
    if host not in (*_HOSTS, urlsplit(constants.ENDPOINT).netloc.lower()):
        raise UsageError(f"{host} is not the Hugging Face Hub.", "Give a huggingface.co URL or a repo ID.")
    return url.path
