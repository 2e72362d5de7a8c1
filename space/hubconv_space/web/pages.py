"""The two views at `/`: the form, and a job. The page's script asks for newer versions of both at `/view`."""

import secrets
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlencode

import anyio
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from hubconv import HubconvError, UsageError
from hubconv_space.choosing.choices import Choices, Chooser
from hubconv_space.choosing.form import CHOSEN_FOR, Form
from hubconv_space.choosing.lookups import Lookups
from hubconv_space.choosing.preview import preview_of
from hubconv_space.jobs.job import Job, start_of
from hubconv_space.jobs.queue import JobQueue
from hubconv_space.visitor import Visitor
from hubconv_space.web.accounts import NOTICES, VISITOR_COOKIE, Accounts
from hubconv_space.web.plumbing import RouteIf, cookie, posted, set_cookie
from hubconv_space.web.rendering import render

# It holds the address of a job whose end the visitor has not seen, so that a restart can be reported.
UNSEEN_JOB_COOKIE = "hubconv-job"
_LOOKUPS_AT_ONCE = 8
_MOST_WAITING_LOOKUPS = 50


class Depth(StrEnum):
    """How much of the form is worked out. Each takes longer, so the page shows them one after another."""

    BARE = auto()
    FORMATS = auto()
    PLAN = auto()


@dataclass(frozen=True)
class State:
    """What the page's address holds."""

    form: Form
    job_id: str = ""
    notice: str = ""

    @classmethod
    def parse(cls, query: str) -> "State":
        given = dict(parse_qsl(query))
        job_id = given.get("job", "").strip().lower()[:100]
        notice = given.get("notice", "")
        return cls(Form.parse(query), job_id, notice if notice in NOTICES else "")

    @property
    def query(self) -> str:
        own = urlencode(
            {name: value for name, value in [("job", self.job_id), ("notice", self.notice)] if value}
        )
        return "&".join(filter(None, [own, self.form.query]))


def address_of_job(job: Job) -> str:
    """Gives the query of a job's page. It has the form too, which is then there even if the job is not."""
    return State(Form.parse(job.form), job.id).query


class Pages:
    def __init__(self, queue: JobQueue, accounts: Accounts) -> None:
        self._queue = queue
        self._accounts = accounts
        self._lookups = Lookups()
        # Look-ups wait for the Hub, and must not take the threads that show jobs.
        self._lookup_threads = anyio.CapacityLimiter(_LOOKUPS_AT_ONCE)

    @property
    def routes(self) -> list[Route]:
        return [
            # With `view`, it is Gradio's own page, which describes the endpoints.
            RouteIf("/", self._first_view, lambda request: "view" not in request.query_params),
            Route("/view", self._next_view, methods=["POST"]),
        ]

    def job_page(self, request: Request, job: Job, status: int = 200) -> Response:
        has_ended = job.ended.is_set()
        response = render(
            "job.html",
            status=status,
            **self._frame(request, address_of_job(job)),
            job=job,
            has_ended=has_ended,
            form=Form.parse(job.form),
            place_in_line=self._queue.place_in_line(job),
            download_seconds=self._queue.downloads.seconds_left(job.id),
        )
        if has_ended:
            _note_as_seen(job.id, request, response)
        return response

    async def form_page(
        self, request: Request, state: State, depth: Depth, refusal: HubconvError | None = None
    ) -> Response:
        build = partial(self._form_page, request, state, depth, refusal)
        if depth is Depth.BARE:
            return build()
        if self._lookup_threads.statistics().tasks_waiting >= _MOST_WAITING_LOOKUPS:
            return PlainTextResponse("The server is busy.", status_code=503)
        async with self._lookup_threads:
            # The script drops a request once the visitor has changed something else.
            if await request.is_disconnected():
                return Response(status_code=204)
            return await anyio.to_thread.run_sync(build)

    async def _first_view(self, request: Request) -> Response:
        try:
            state = State.parse(request.url.query)
        except UsageError as error:
            return await self.form_page(request, State(Form({})), Depth.BARE, error)
        if not state.form[CHOSEN_FOR]:
            state = replace(state, form=state.form.changed({CHOSEN_FOR: state.form.repo}))
        self._lookups.forget(self._accounts.visitor(request))
        response = await self._view(request, state, Depth.BARE)
        set_cookie(response, VISITOR_COOKIE, cookie(request, VISITOR_COOKIE) or secrets.token_hex(16))
        return response

    async def _next_view(self, request: Request) -> Response:
        fields = await posted(request)
        try:
            state = State.parse(fields.get("state", ""))
        except UsageError as error:
            return PlainTextResponse(str(error), status_code=400)
        if fields.get("afresh"):
            self._lookups.forget(self._accounts.visitor(request))
        return await self._view(
            request, state, Depth.PLAN if fields.get("depth") == Depth.PLAN else Depth.FORMATS
        )

    async def _view(self, request: Request, state: State, depth: Depth) -> Response:
        if job := self._queue.find(state.job_id, self._accounts.visitor(request)):
            return self.job_page(request, job)
        return await self.form_page(request, state, depth)

    def _form_page(
        self, request: Request, state: State, depth: Depth, refusal: HubconvError | None
    ) -> Response:
        visitor = self._accounts.visitor(request)
        queue = self._queue
        choices = Choices(state.form)
        if depth is not Depth.BARE:
            choices = Chooser(state.form, visitor, self._lookups).work_out()
        preview = None
        next_depth = None
        if depth is Depth.BARE and state.form["source"]:
            next_depth = Depth.FORMATS
        elif choices.settled and depth is Depth.FORMATS:
            next_depth = Depth.PLAN
        elif choices.settled:
            preview = preview_of(choices.settled, visitor, queue.limits, queue.unused_folder)
        response = render(
            "form.html",
            **self._frame(request, replace(state, form=choices.form).query),
            choices=choices,
            form=choices.form,
            preview=preview,
            next_depth=next_depth,
            refusal=refusal,
            notice=NOTICES.get(state.notice),
            missing_job=self._what_became_of(state.job_id),
            unseen_job=None if state.job_id else self._lost_and_unseen(request),
            jobs=_listed(queue.jobs_of(visitor)),
        )
        _note_as_seen(state.job_id, request, response)
        return response

    def _what_became_of(self, job_id: str) -> str | None:
        """Tells why there is no job to show. Someone else's job looks like one that never was."""
        if not job_id:
            return None
        return "restarted" if self._queue.began_before_restart(job_id) else "unknown"

    def _lost_and_unseen(self, request: Request) -> str | None:
        address = cookie(request, UNSEEN_JOB_COOKIE)
        job_id = dict(parse_qsl(address)).get("job", "")
        return address if self._queue.began_before_restart(job_id) else None

    def _frame(self, request: Request, address: str) -> dict[str, Any]:
        visitor: Visitor = self._accounts.visitor(request)
        return {
            "address": address,
            "visitor": visitor,
            "has_oauth": self._accounts.has_oauth,
            "limits": self._queue.limits,
        }


def _listed(jobs: list[Job]) -> list[tuple[Job, str]]:
    return [(job, address_of_job(job)) for job in jobs[:10]]


def _note_as_seen(job_id: str, request: Request, response: Response) -> None:
    if start_of(job_id) and job_id in cookie(request, UNSEEN_JOB_COOKIE):
        set_cookie(response, UNSEEN_JOB_COOKIE, "")
