"""The page's two functions as endpoints for `gradio_client`."""

import html
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import gradio as gr
from gradio.events import api

import hubconv
from hubconv_space.jobs import JobQueue
from hubconv_space.limits import RunItYourself
from hubconv_space.service import Visitor, build_request, follow_job


def add_endpoints(queue: JobQueue) -> None:
    def inspect(
        request: gr.Request,
        oauth: gr.OAuthToken | None,
        source: str,
        component: str = "",
        file: str = "",
        loader: str = "",
    ) -> dict[str, Any]:
        """Says what a Hub model is, and gives each target's size or refusal."""
        with _as_gradio_errors():
            token = Visitor.of(request, oauth).token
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
            wanted = build_request(str(destination), repo, str(visibility), onto=onto, lora=lora, **options)
            for job in follow_job(queue, Visitor.of(request, oauth), wanted):
                if job.result and job.ended.is_set():
                    download = job.download and gr.FileData(path=str(job.download)).model_dump()
                    yield {**_without_path_keys(job.result.model_dump(mode="json")), "download": download}
                else:
                    stages = [asdict(state) for state, _ in job.progress.values()]
                    yield {"place_in_line": queue.place_in_line(job), "progress": stages}

    api(inspect, api_name="inspect", concurrency_limit=4)
    api(convert, api_name="convert", concurrency_limit=None, concurrency_id="jobs")


def _without_path_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Renames each `path` key to `name`, since Gradio takes any object with a `path` for a file to serve."""

    def rename(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {"name" if key == "path" else key: value for key, value in pairs}

    return dict(json.loads(json.dumps(record), object_pairs_hook=rename))


@contextmanager
def _as_gradio_errors() -> Iterator[None]:
    try:
        yield
    except hubconv.HubconvError as error:
        command = f" {error.command}" if isinstance(error, RunItYourself) else ""
        raise gr.Error(html.escape(f"{error}{command}", quote=False), print_exception=False) from None
