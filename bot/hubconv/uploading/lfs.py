"""Uploads through Git LFS. Unlike the Hub client, it repeats single parts, and renews expired links."""

import threading
from typing import Any

import httpx2
from huggingface_hub import constants
from huggingface_hub.lfs import LFS_HEADERS, UploadInfo, post_lfs_batch_info
from huggingface_hub.utils import fix_hf_endpoint_in_url, hf_raise_for_status  # type: ignore[attr-defined]

from hubconv.hub.client import Hub
from hubconv.hub.failures import status_of
from hubconv.uploading.payloads import Branch, Payload

# A part up to this size is held in memory, so that repeating it does not read the payload again.
_MOST_HELD_BYTES = 64 << 20
# What the storage answers to a link whose signature, credentials or upload have expired.
_EXPIRED = (400, 403, 404)
_MOST_RENEWALS = 3


def upload(hub: Hub, branch: Branch, payload: Payload, stop: threading.Event) -> None:
    renewals = 0
    while actions := hub.retry(lambda: _ask_for_links(hub, branch, payload)):
        try:
            _send(hub, actions["upload"], payload, stop)
        except httpx2.HTTPError as error:
            # New links belong to a new upload, so all parts are sent again.
            renewals += 1
            if status_of(error) not in _EXPIRED or renewals > _MOST_RENEWALS:
                raise
            continue
        if "verify" in actions:
            facts = {"oid": payload.sha256, "size": payload.size}
            _post(hub, actions["verify"]["href"], facts, hub.headers)
        return


def _ask_for_links(hub: Hub, branch: Branch, payload: Payload) -> dict[str, Any] | None:
    """Gives None if the Hub has these bytes already."""
    assert payload.sha256
    hub.prepare_session()
    answers, refusals, _ = post_lfs_batch_info(
        [UploadInfo(payload.size, b"", bytes.fromhex(payload.sha256))],
        token=hub.token,
        repo_type="model",
        repo_id=branch.repo,
        revision=branch.revision,
        headers=hub.headers,
    )
    if refusals:
        raise ValueError(refusals[0]["error"]["message"])
    actions: dict[str, Any] | None = answers[0].get("actions")
    return actions


def _send(hub: Hub, action: dict[str, Any], payload: Payload, stop: threading.Event) -> None:
    header = action.get("header") or {}
    if "chunk_size" not in header:
        _put(hub, _on_this_hub(action["href"]), payload, range(payload.size), stop)
        return
    links = [header[number] for number in sorted(filter(str.isdecimal, header), key=int)]
    part_size = int(header["chunk_size"])
    parts: list[dict[str, object]] = []
    for link, start in zip(links, range(0, payload.size, part_size), strict=True):
        answer = _put(hub, link, payload, range(start, min(start + part_size, payload.size)), stop)
        parts.append({"partNumber": len(parts) + 1, "etag": answer.headers.get("ETag")})
    _post(hub, action["href"], {"oid": payload.sha256, "parts": parts}, LFS_HEADERS)


def _put(hub: Hub, link: str, payload: Payload, span: range, stop: threading.Event) -> httpx2.Response:
    held = list(payload.blocks(span.start, span.stop, stop)) if len(span) <= _MOST_HELD_BYTES else None

    def put() -> httpx2.Response:
        blocks = held or payload.blocks(span.start, span.stop, stop)
        response = hub.prepare_session().put(link, content=blocks, headers={"Content-Length": str(len(span))})
        hf_raise_for_status(response)
        return response

    return hub.retry(put)


def _post(hub: Hub, link: str, body: object, headers: dict[str, str]) -> None:
    url = _on_this_hub(link)
    hub.retry(lambda: hf_raise_for_status(hub.prepare_session().post(url, json=body, headers=headers)))


def _on_this_hub(link: str) -> str:
    return fix_hf_endpoint_in_url(link, constants.ENDPOINT)
