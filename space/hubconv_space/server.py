"""Builds the app and serves it. Gradio provides the endpoints and the sign-in, and the page is our own."""

import os

import gradio as gr
from gradio.utils import get_space
from starlette.routing import Mount

from hubconv import HubconvError
from hubconv.output.scratch import scratch_folder
from hubconv_space.api import add_endpoints
from hubconv_space.jobs.queue import JobQueue
from hubconv_space.limits import Limits
from hubconv_space.links import Links
from hubconv_space.web.accounts import Accounts
from hubconv_space.web.actions import Actions
from hubconv_space.web.pages import Pages
from hubconv_space.web.plumbing import PageFiles

_MAX_PENDING_EVENTS = 100
_ABOUT_THE_ENDPOINTS = """# hubconv from a program

The link at the bottom lists the arguments of both endpoints. To convert by hand, [go to the page](/).
"""


def serve(host: str | None = None, port: int | None = None) -> None:
    """Serves the page until it is stopped.

    Without a host and a port, Gradio's own settings apply, as a Space needs.
    """
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    limits = Limits.from_environment()
    with scratch_folder() as folder:
        queue = JobQueue(folder, limits)
        links = Links(folder, queue.downloads)
        accounts = Accounts(has_oauth=get_space() is not None)
        pages = Pages(queue, accounts)
        # They come before Gradio's own routes.
        routes = [
            *pages.routes,
            *Actions(queue, accounts, pages).routes,
            *accounts.routes,
            links.route,
            Mount("/page", PageFiles()),
        ]
        with gr.Blocks(title="hubconv", analytics_enabled=False) as app:
            gr.Markdown(_ABOUT_THE_ENDPOINTS)
            if accounts.has_oauth:
                # Gradio adds its routes for signing in only to an app that has this button.
                gr.LoginButton()
            add_endpoints(queue, links)
        app.queue(max_size=_MAX_PENDING_EVENTS, api_open=False)
        try:
            app.launch(
                server_name=host,
                server_port=port,
                app_kwargs={"routes": routes, "exception_handlers": {Exception: accounts.after_failure}},
                footer_links=["api"],
                max_threads=limits.running_jobs + limits.waiting_jobs + 30,
                # The server takes no uploads, and keeps no history of calls.
                max_file_size=1,
                run_history=False,
                enable_monitoring=False,
                ssr_mode=False,
            )
        except OSError as error:
            raise HubconvError(
                f"The server could not start on port {port}.", "Choose another with --port."
            ) from error
