"""What a visitor does with a job: start it, cancel it, and download its files."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from hubconv import HubconvError, UsageError
from hubconv_space.choosing.form import Form
from hubconv_space.jobs.job import Job
from hubconv_space.jobs.queue import JobQueue
from hubconv_space.web.accounts import Accounts
from hubconv_space.web.pages import UNSEEN_JOB_COOKIE, Depth, Pages, State, address_of_job
from hubconv_space.web.plumbing import posted, set_cookie, to_page
from hubconv_space.web.sending import parcel_response

# A cookie holds 4 kB, and escaping can triple an address.
_LONGEST_ADDRESS_IN_A_COOKIE = 1200


class Actions:
    def __init__(self, queue: JobQueue, accounts: Accounts, pages: Pages) -> None:
        self._queue = queue
        self._accounts = accounts
        self._pages = pages

    @property
    def routes(self) -> list[Route]:
        return [
            Route("/jobs", self._start, methods=["POST"]),
            Route("/jobs/{id}/cancel", self._cancel, methods=["POST"]),
            Route("/jobs/{id}/files/{number:int}", self._download),
        ]

    async def _start(self, request: Request) -> Response:
        fields = await posted(request)
        form = Form({})
        try:
            form = Form.parse(fields.get("state", ""))
            job = self._submit(request, form, fields.get("confirmed"))
        except HubconvError as refusal:
            return await self._pages.form_page(request, State(form), Depth.PLAN, refusal)
        address = address_of_job(job)
        response = to_page(address)
        is_short = len(address) <= _LONGEST_ADDRESS_IN_A_COOKIE
        set_cookie(response, UNSEEN_JOB_COOKIE, address if is_short else f"job={job.id}")
        return response

    def _submit(self, request: Request, form: Form, confirmed: str | None) -> Job:
        visitor = self._accounts.visitor(request)
        # A post from another site has no cookie either, since Gradio drops them.
        if not visitor.secret:
            raise UsageError(
                "The page needs a cookie to know that a job is yours.",
                "Allow cookies for it, or open it in a tab of its own.",
            )
        wanted = form.request()
        if wanted.publishes and not visitor.sign_in:
            cause = "Your sign-in has expired." if visitor.sign_in_has_expired else "You are not signed in."
            raise UsageError(f"{cause} Nothing was started.", "Sign in, or choose a download.")
        # Leave to replace files is given for one job.
        remembered = form.without(["overwrite"]).query
        return self._queue.submit(visitor, wanted, confirmed=confirmed, form=remembered)

    async def _cancel(self, request: Request) -> Response:
        job = self._job_of(request)
        if job is None:
            return await self._no_such_job(request)
        job.cancel.set()
        return to_page(address_of_job(job))

    async def _download(self, request: Request) -> Response:
        job = self._job_of(request)
        if job is None:
            return await self._no_such_job(request)
        parcels = job.outcome.parcels if job.outcome else []
        number = request.path_params["number"]
        if number >= len(parcels):
            return self._pages.job_page(request, job, status=404)
        if self._queue.downloads.seconds_left(job.id) is None:
            return self._pages.job_page(request, job, status=410)
        return parcel_response(request, self._queue.downloads, job.id, parcels[number])

    def _job_of(self, request: Request) -> Job | None:
        return self._queue.find(request.path_params["id"], self._accounts.visitor(request))

    async def _no_such_job(self, request: Request) -> Response:
        response = await self._pages.form_page(
            request, State(Form({}), request.path_params["id"]), Depth.BARE
        )
        response.status_code = 404
        return response
