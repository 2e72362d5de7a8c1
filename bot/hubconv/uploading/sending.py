"""Sends one file by whichever route the Hub and the client have."""

import base64
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from urllib.parse import quote

import httpx2
from huggingface_hub import CommitOperationAdd, constants
from huggingface_hub.lfs import UploadInfo
from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

from hubconv.hub.client import Hub
from hubconv.uploading import lfs, xet
from hubconv.uploading.payloads import Branch, Payload
from hubconv_core.errors import OutsideFailure

# The Hub takes files up to this size inside the commit, so they may have to stay on disk until then.
MAX_INLINE_BYTES = 10_000_000


def needs_hash_first() -> bool:
    """Tells whether a file's hash must be known before it is sent, as LFS demands."""
    return not xet.is_used()


def send(hub: Hub, branch: Branch, name: str, payload: Payload, stop: threading.Event) -> bool:
    """Uploads a file, or returns False if the Hub wants it inside the commit."""
    with closing(payload), hub.explaining(branch.repo, f"uploading {name}"), _plain_errors(hub, name):
        sample = payload.sample()
        if not hub.retry(lambda: _goes_ahead(hub, branch, name, payload.size, sample)):
            return False
        route = xet if xet.is_used() else lfs
        route.upload(hub, branch, payload, stop)
    return True


def uploaded(name: str, size: int, sha256: str) -> CommitOperationAdd:
    """Gives what commits a file that `send` has uploaded. The client has no public way to say so."""
    operation = CommitOperationAdd(name, b"")
    operation.upload_info = UploadInfo(size, b"", bytes.fromhex(sha256))
    operation._upload_mode = "lfs"
    operation._is_uploaded = True
    return operation


def _goes_ahead(hub: Hub, branch: Branch, name: str, size: int, sample: bytes) -> bool:
    revision = quote(branch.revision or "main", safe="")
    response = hub.prepare_session().post(
        f"{constants.ENDPOINT}/api/models/{branch.repo}/preupload/{revision}",
        json={"files": [{"path": name, "size": size, "sample": base64.b64encode(sample).decode()}]},
        params={} if branch.revision else {"create_pr": "1"},
        headers=hub.headers,
    )
    hf_raise_for_status(response)
    (answer,) = response.json()["files"]
    if answer["shouldIgnore"]:
        raise OutsideFailure(f"The .gitignore of {branch.repo} excludes {name}.", "Edit it.")
    # The storage behind LFS takes no empty file.
    return answer["uploadMode"] == "lfs" and size > 0


@contextmanager
def _plain_errors(hub: Hub, name: str) -> Iterator[None]:
    """Explains the built-in errors that Xet raises, and those of an answer that makes no sense."""
    try:
        yield
    except httpx2.HTTPError:
        raise
    except (RuntimeError, ValueError, KeyError, OSError) as error:
        detail = re.sub(r"\?\S+", "", hub.redact(str(error)))[:300]
        raise OutsideFailure(
            f"Uploading {name} failed ({detail}).", "Run again; what arrived is not sent twice."
        ) from None
