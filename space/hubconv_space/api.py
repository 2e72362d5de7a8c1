"""The endpoints `/inspect` and `/convert`, for `gradio_client`."""

import html
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import gradio as gr
from gradio.events import api

import hubconv
from hubconv import HubconvError, UsageError
from hubconv.job.request import Request
from hubconv_space import planning
from hubconv_space.fields import DESTINATIONS, VISIBILITIES
from hubconv_space.jobs.job import Job, unexpected_stop
from hubconv_space.jobs.queue import JobQueue
from hubconv_space.limits import RunItYourself
from hubconv_space.links import Links
from hubconv_space.visitor import SignIn, Visitor, forwarded_address

_UPDATE_SECONDS = 0.25


def add_endpoints(queue: JobQueue, links: Links) -> None:
    def inspect(
        oauth: gr.OAuthToken | None,
        source: str,
        component: str = "",
        file: str = "",
        loader: str = "",
    ) -> dict[str, Any]:
        """Says what a Hub model is, and gives each target's size or refusal."""
        with _as_gradio_errors():
            token = _token_of(oauth) or False
            found = hubconv.inspect(
                source, component=component, file=file, loader=loader, hub_only=True, token=token
            )
        return _without_path_keys(found.model_dump(mode="json"))

    def convert(
        request: gr.Request,
        oauth: gr.OAuthToken | None,
        source: str,
        to: str = "fp8",
        destination: str = "push",
        repo: str = "",
        visibility: str = "auto",
        component: str = "",
        file: str = "",
        loader: str = "",
        keep: list[str] | None = None,
        onto: str = "",
        lora: list[str] | None = None,
        skip_unmatched: bool = False,  # noqa: FBT001, FBT002 (Gradio passes every value by position.)
        group_size: int | None = None,
        weights_only: bool = False,  # noqa: FBT001, FBT002
    ) -> Iterator[dict[str, Any]]:
        """Converts a Hub model. `destination` is push, pr or download. The last value is the result."""
        with _as_gradio_errors():
            options = {
                "source": source,
                "to": to,
                "component": component,
                "file": file,
                "loader": loader,
                "keep": keep,
                "skip_unmatched": skip_unmatched,
                "group_size": group_size,
                "weights_only": weights_only,
            }
            wanted = _request(str(destination), repo, str(visibility), onto=onto, lora=lora, **options)
            job = _submit(queue, _visitor(request, oauth), wanted)
            yield from _updates(queue, job)
            if not job.outcome:
                raise job.error or unexpected_stop()
            result = _without_path_keys(job.outcome.result.model_dump(mode="json"))
            link = job.outcome.archive and links.to(job.id, job.outcome.archive)
            yield {**result, "download": link and gr.FileData(path=str(link)).model_dump()}

    api(inspect, api_name="inspect", concurrency_limit=4)
    api(convert, api_name="convert", concurrency_limit=None, concurrency_id="jobs")


def _token_of(oauth: gr.OAuthToken | None) -> str:
    return oauth.token.strip() if oauth else ""


def _visitor(request: gr.Request, oauth: gr.OAuthToken | None) -> Visitor:
    token = _token_of(oauth)
    return Visitor(
        secret=f"session {request.session_hash or secrets.token_hex(16)}",
        address=forwarded_address(dict(request.headers or {})),
        sign_in=SignIn.with_token(token) if token else None,
    )


def _request(destination: str, repo: str, visibility: str, **options: Any) -> Request:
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


def _submit(queue: JobQueue, visitor: Visitor, request: Request) -> Job:
    """Plans first, so that a caller hears of a refusal before waiting in the queue."""
    if request.publishes and not visitor.sign_in:
        raise HubconvError("Publishing needs your Hugging Face account.", "Sign in, or choose a download.")
    plan = planning.plan(request, planning.access_for(visitor.sign_in), queue.limits, queue.unused_folder)
    queue.limits.check(request, plan)
    # A program that names a visibility means it.
    confirmed = planning.statement_to_confirm(request, plan)
    return queue.submit(visitor, planning.pinned(request, plan), confirmed=confirmed, wants_one_zip=True)


def _updates(queue: JobQueue, job: Job) -> Iterator[dict[str, Any]]:
    """Yields the job's progress until it ends. A caller who cancels closes this, which cancels the job."""
    try:
        while not job.ended.is_set():
            stages = [asdict(state) for state in job.timeline.stages.values()]
            yield {"place_in_line": queue.place_in_line(job), "progress": stages}
            job.ended.wait(_UPDATE_SECONDS)
    finally:
        if not job.ended.is_set():
            job.cancel.set()


def _without_path_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Renames each `path` key to `name`, since Gradio takes any object with a `path` for a file to serve."""

    def rename(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {"name" if key == "path" else key: value for key, value in pairs}

    return dict(json.loads(json.dumps(record), object_pairs_hook=rename))


@contextmanager
def _as_gradio_errors() -> Iterator[None]:
    try:
        yield
    except HubconvError as error:
        command = f" {error.command}" if isinstance(error, RunItYourself) else ""
        raise gr.Error(html.escape(f"{error}{command}", quote=False), print_exception=False) from None
