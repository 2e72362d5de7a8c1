"""The page's components, and what each event does."""

import asyncio
from collections.abc import Iterator
from typing import Any

import gradio as gr

import hubconv
from hubconv import HubconvError
from hubconv.hub.address import is_url
from hubconv_core.tables.ladder import LADDER
from hubconv_core.tables.loaders import APPS, LOADERS
from hubconv_core.tables.targets import TARGETS
from hubconv_core.units import format_size
from hubconv_space import views
from hubconv_space.jobs import JobQueue
from hubconv_space.service import Visitor, build_request, follow_job
from hubconv_space.wording import DESTINATIONS, LABELS, VISIBILITIES

EXAMPLES = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-small",
    "Qwen/Qwen3-0.6B",
    "Tongyi-MAI/Z-Image-Turbo",
)
_REMEMBERED_SESSIONS = 1000
_TYPING_SECONDS = 0.5
_WAITING = views.notice("Paste a model's ID or URL, and its formats and sizes appear here.")
_NO_RESULT = views.notice("Progress, the link and the model card appear here.")
_PRIVATE: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}

Values = dict[Any, Any]


class Page:
    def __init__(self, queue: JobQueue, *, has_oauth: bool) -> None:
        self._queue = queue
        # Each session's newest look-up, so that older ones give way while the visitor types.
        self._newest: dict[str | None, object] = {}
        self._offered: dict[object, object] = {}
        with gr.Row(elem_id="top"):
            gr.HTML(views.HEADER, elem_id="title", scale=1, min_width=300)
            if has_oauth:
                gr.LoginButton(size="md", scale=0, min_width=280)
            self.token = gr.Textbox(
                label="Hugging Face token",
                placeholder="To publish, or read private models",
                type="password",
                visible=not has_oauth,
                scale=0,
                min_width=300,
            )
        with gr.Row(equal_height=False):
            with gr.Column(scale=1, min_width=320):
                self._model_section()
            with gr.Column(scale=1, min_width=320):
                self._destination_section()
                self.status = gr.HTML(_NO_RESULT, elem_id="status")
        self._wire()

    def _model_section(self) -> None:
        self.source = gr.Textbox(
            label=LABELS["source"], placeholder="org/model, or its URL", max_lines=1, autofocus=True
        )
        gr.Examples(
            [[name] for name in EXAMPLES], self.source, cache_examples=False, api_visibility="private"
        )
        self.summary = gr.HTML(_WAITING, elem_id="summary")
        self.candidate = gr.Radio(label="Which model?", visible=False, elem_id="candidates")
        self.loader = gr.Dropdown(_loader_choices(), value="", label=LABELS["for"])
        self.to = gr.CheckboxGroup(
            [*TARGETS, LADDER.name], label=LABELS["to"], visible=False, elem_id="formats"
        )
        with gr.Accordion("Advanced options", open=False):
            self.onto = gr.Textbox(label=LABELS["onto"], placeholder="org/base, or a file's URL", max_lines=1)
            self.lora = gr.Textbox(
                label=LABELS["lora"],
                placeholder="org/style:0.8 or org/style:0.8:transformer_2, one on each line",
                lines=2,
            )
            self.skip_unmatched = gr.Checkbox(label=LABELS["skip-unmatched"])
            self.component = gr.Textbox(label=LABELS["component"], placeholder="transformer", max_lines=1)
            self.file = gr.Textbox(label=LABELS["file"], placeholder="model.safetensors", max_lines=1)
            self.keep = gr.Textbox(label=LABELS["keep"], placeholder="One glob on each line", lines=2)
            self.group_size = gr.Dropdown(
                _group_size_choices(), value="", label=LABELS["group-size"], info="For w4a16 and MLX"
            )
            self.weights_only = gr.Checkbox(label=LABELS["weights-only"])
            gr.HTML(views.target_guide())

    def _destination_section(self) -> None:
        self.destination = gr.Radio(_labelled(DESTINATIONS), value="push", label="Send the result to")
        with gr.Row() as self.publishing:
            self.repo = gr.Textbox(label=LABELS["repo"], placeholder="Optional", max_lines=1)
            self.visibility = gr.Dropdown(_labelled(VISIBILITIES), value="auto", label="Visibility")
        with gr.Row():
            self.start = gr.Button("Convert", variant="primary", interactive=False, scale=2)
            self.stop = gr.Button("Cancel", variant="stop", visible=False, scale=1)

    def _wire(self) -> None:
        selection: set[Any] = {
            self.source,
            self.component,
            self.file,
            self.loader,
            self.onto,
            self.lora,
            self.skip_unmatched,
            self.token,
        }
        shown = [self.summary, self.candidate, self.to, self.start]
        changes = [field.change for field in selection]
        gr.on(
            [*changes, self.source.submit],
            self._look_up,
            selection,
            shown,
            trigger_mode="multiple",
            concurrency_limit=8,
            **_PRIVATE,
        )
        chosen = [self.component, self.file, self.loader]
        self.source.change(None, None, chosen, js="() => ['', '', '']", **_PRIVATE)
        self.candidate.input(_choose_candidate, self.candidate, chosen, **_PRIVATE)
        self.destination.change(_show_for, self.destination, [self.publishing, self.visibility], **_PRIVATE)
        recipe = {self.to, self.keep, self.group_size, self.weights_only}
        request = selection | recipe | {self.destination, self.repo, self.visibility}
        # More than the queue holds, so that a visitor too many is told so at once.
        at_once = self._queue.limits.running_jobs + self._queue.limits.waiting_jobs + 4
        outputs = [self.status, self.start, self.stop]
        self.start.click(
            self._convert, request, outputs, concurrency_limit=at_once, concurrency_id="jobs", **_PRIVATE
        )
        self.stop.click(self.cancel, queue=False, **_PRIVATE)

    def _selection(self, values: Values) -> dict[str, Any]:
        texts = {
            name: values[getattr(self, name)] or ""
            for name in ("source", "component", "file", "loader", "onto")
        }
        return {**texts, "lora": _lines(values[self.lora]), "skip_unmatched": values[self.skip_unmatched]}

    async def _look_up(self, values: Values, request: gr.Request, oauth: gr.OAuthToken | None) -> Any:
        visitor = Visitor.of(request, oauth, values[self.token])
        options = self._selection(values)
        ticket = self._newest[visitor.session] = object()
        await asyncio.sleep(_TYPING_SECONDS)
        if self._newest.get(visitor.session) is not ticket:
            return gr.skip()
        update = await asyncio.to_thread(self._describe, options, visitor)
        if self._newest.get(visitor.session) is not ticket:
            return gr.skip()
        del self._newest[visitor.session]
        # One paste can start two look-ups, and the later must not undo what the visitor has ticked since.
        offer = options["source"], update[self.to]["choices"]
        if self._offered.pop(visitor.session, None) == offer:
            del update[self.to]["value"]
        self._offered[visitor.session] = offer
        if len(self._offered) > _REMEMBERED_SESSIONS:
            del self._offered[next(iter(self._offered))]
        return update

    def _describe(self, options: dict[str, Any], visitor: Visitor) -> Values:
        text = options["source"].strip()
        summary = _WAITING
        targets: list[tuple[str, str]] = []
        candidates: dict[str, int] = {}
        try:
            if text and not is_url(text) and "/" not in text.rstrip("/"):
                summary = views.notice("A model's ID has two parts, as in org/model.")
            elif text:
                inspection = hubconv.inspect(**options, hub_only=True, token=visitor.token)
                summary = views.model_summary(inspection)
                targets = views.target_choices(inspection)
                candidates = inspection.candidates
        except HubconvError as error:
            summary = views.failure(error)
        listed = [
            (f"{option.partition(' ')[2]} · {format_size(size)}", option)
            for option, size in candidates.items()
        ]
        return {
            self.summary: summary,
            self.candidate: gr.update(choices=listed, value=None, visible=bool(listed)),
            self.to: gr.update(
                choices=targets, value=[name for _, name in targets[:1]], visible=bool(targets)
            ),
            self.start: gr.update(interactive=bool(targets)),
        }

    def _convert(self, values: Values, request: gr.Request, oauth: gr.OAuthToken | None) -> Iterator[Values]:
        # Sent with every update, since the browser skips those that arrive close together.
        busy = {self.start: gr.update(interactive=False, value="Converting…")}
        yield {self.status: views.notice("Planning…"), **busy}
        idle = {self.start: gr.update(interactive=True, value="Convert"), self.stop: gr.update(visible=False)}
        try:
            wanted = build_request(
                values[self.destination],
                values[self.repo],
                values[self.visibility],
                **self._selection(values),
                to=values[self.to],
                keep=_lines(values[self.keep]),
                group_size=values[self.group_size] or None,
                weights_only=values[self.weights_only],
            )
            for job in follow_job(self._queue, Visitor.of(request, oauth, values[self.token]), wanted):
                if job.result and job.ended.is_set():
                    yield {self.status: views.finished(job, self._queue.limits.download_seconds), **idle}
                else:
                    status = views.running(job, self._queue.place_in_line(job))
                    yield {self.status: status, self.stop: gr.update(visible=True), **busy}
        except HubconvError as error:
            yield {self.status: views.failure(error), **idle}

    def cancel(self, request: gr.Request) -> None:
        self._queue.cancel_session(request.session_hash)


def _lines(text: str | None) -> list[str]:
    return [line for line in (text or "").splitlines() if line.strip()]


def _labelled(options: dict[str, str]) -> list[tuple[str, str]]:
    return [(label, value) for value, label in options.items()]


def _loader_choices() -> list[tuple[str, str]]:
    # The page takes no calibration.
    loaders = [
        (f"{entry.place} ({name})", name) for name, entry in LOADERS.items() if not entry.needs_calibration
    ]
    return [("Follows the source", ""), *loaders, *((app.title, name) for name, app in APPS.items())]


def _group_size_choices() -> list[tuple[str, str]]:
    sizes = sorted({size for target in TARGETS.values() for size in target.group_sizes})
    return [("Fits the model", ""), *((str(size), str(size)) for size in sizes)]


def _choose_candidate(option: str) -> list[str]:
    flag, _, value = option.partition(" ")
    return [value if flag == wanted else "" for wanted in ("--component", "--file", "--for")]


def _show_for(destination: str) -> list[Any]:
    return [gr.update(visible=destination != "download"), gr.update(visible=destination == "push")]
