"""Repo IDs and URLs, as people paste them."""

import re
from dataclasses import dataclass, replace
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
TAG = re.compile(r"\w[\w.-]{0,254}")
# A drive's colon comes before any slash, and Git allows none in a revision.
_TAGGED = re.compile(rf"(?P<place>.*/[^/:]+):(?P<tag>{TAG.pattern})(?P<revision>@[^:\s]+)?/?")
_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_HAS_HOST = re.compile(r"https?://|(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_NOT_MODELS = ("datasets/", "spaces/", "buckets/", "collections/")


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str | None = None
    # A file or folder in the repo.
    path: str = ""
    # The type of a GGUF, as in `org/repo:Q8_0`.
    tag: str = ""


def is_url(text: str) -> bool:
    return bool(_HAS_HOST.match(text)) or text.lower().startswith("hf://")


def _split_tag(text: str) -> tuple[str, str]:
    """Splits `org/repo:Q8_0` into the place and the tag, which is empty if there is none."""
    found = _TAGGED.fullmatch(text)
    # A URL's port is no tag.
    if not found or (is_url(text) and "/" not in found["place"].rpartition("//")[2]):
        return text, ""
    return found["place"] + (found["revision"] or ""), found["tag"]


def parse_address(text: str) -> Address | None:
    """Reads a URL or a repo ID, and gives None for any other text."""
    text = as_text(text)
    place, tag = _split_tag(text)
    address = _untagged_address(place)
    if address and tag:
        # In a file's name, the colon is part of the name.
        return _untagged_address(text) if address.path else replace(address, tag=tag)
    return address


def _untagged_address(text: str) -> Address | None:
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
