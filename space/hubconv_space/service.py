"""What the page and the API both do: plan a visitor's request, queue it, and follow it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import gradio as gr

import hubconv
from hubconv import HubconvError, UsageError
from hubconv.hub.client import Hub
from hubconv.job.request import Request
from hubconv.publishing.rights import Account
from hubconv_space.jobs import Job, JobQueue
from hubconv_space.wording import DESTINATIONS, VISIBILITIES

_UPDATE_SECONDS = 0.25


@dataclass(frozen=True)
class Visitor:
    # False, never None: None would mean the server's own token.
    token: str | bool = field(repr=False)
    session: str | None
    # What tells anonymous visitors apart.
    origin: str

    @classmethod
    def of(cls, request: gr.Request, oauth: gr.OAuthToken | None, pasted_token: str = "") -> "Visitor":
        # A Space's proxy names the visitor's address. On loopback, everyone has the same one.
        address = dict(request.headers or {}).get("x-forwarded-for", "").partition(",")[0].strip()
        token = (oauth.token if oauth else pasted_token or "").strip()
        return cls(token or False, request.session_hash, address or str(request.session_hash))

    def identity(self) -> str:
        return f"user {Account(Hub(self.token, patience=0)).name}" if self.token else f"guest {self.origin}"


def build_request(destination: str, repo: str, visibility: str, **options: Any) -> Request:
    destination = destination.strip().lower()
    visibility = visibility.strip().lower()
    if destination not in DESTINATIONS or visibility not in VISIBILITIES:
        raise UsageError(
            f"Destinations are {', '.join(DESTINATIONS)}; visibilities are {', '.join(VISIBILITIES)}."
        )
    if destination != "download":
        options |= {destination: True, "repo": repo}
    if destination == "push" and visibility != "auto":
        options[visibility] = True
    return Request.of(**options)


def follow_job(queue: JobQueue, visitor: Visitor, request: Request) -> Iterator[Job]:
    """Yields the job as it goes on, and last when it has its result. Closing the generator cancels it."""
    if request.publishes and not visitor.token:
        raise HubconvError("Publishing needs your Hugging Face account.", "Sign in, or choose a download.")
    plan = hubconv.convert(**vars(replace(request, dry_run=True)), hub_only=True, token=visitor.token)
    queue.limits.check(request, plan)
    # The commits that were checked against the limits are the ones that are converted.
    source = plan.source
    pinned: dict[str, Any] = {
        "source": f"hf://{source.repo}",
        "revision": source.commit,
        "file": source.file,
        "component": source.component,
        "onto": plan.base and plan.base.pinned,
        "lora": tuple(lora.pinned for lora in plan.loras),
    }
    job = Job(visitor.identity(), visitor.session, replace(request, **pinned), visitor.token)
    queue.submit(job)
    try:
        while not job.ended.is_set():
            job.watched_at = time.monotonic()
            yield job
            job.ended.wait(_UPDATE_SECONDS)
    finally:
        job.cancel.set()
    if job.error or not job.result:
        raise job.error or HubconvError("The job stopped unexpectedly.", "Try again, or report it.")
    yield job
