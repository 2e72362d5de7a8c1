"""Builds the app and serves it."""

import os
from pathlib import Path

import gradio as gr
from gradio.utils import get_space

from hubconv import HubconvError
from hubconv.output.scratch import scratch_folder
from hubconv_space.api import add_endpoints
from hubconv_space.jobs import JobQueue
from hubconv_space.limits import Limits
from hubconv_space.page import Page

_MAX_PENDING_EVENTS = 100


def serve(host: str | None = None, port: int | None = None) -> None:
    """Serves the page until it is stopped.

    Without a host and a port, Gradio's own settings apply, as a Space needs.
    """
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    limits = Limits.from_environment()
    with scratch_folder() as folder:
        queue = JobQueue(folder, limits)
        # Served from where they are: Gradio would otherwise copy each into a cache that we do not empty.
        gr.set_static_paths([queue.downloads.folder])
        with gr.Blocks(title="hubconv", analytics_enabled=False) as app:
            page = Page(queue, has_oauth=get_space() is not None)
            add_endpoints(queue)
            app.unload(page.cancel)
        app.queue(max_size=_MAX_PENDING_EVENTS, api_open=False)
        fonts = ["ui-sans-serif", "system-ui", "sans-serif"]
        try:
            app.launch(
                server_name=host,
                server_port=port,
                theme=gr.themes.Default(
                    primary_hue="indigo",
                    neutral_hue="slate",
                    font=fonts,
                    font_mono=["ui-monospace", "monospace"],
                ).set(body_text_color_subdued="*neutral_500"),
                css_paths=[Path(__file__).with_name("style.css")],
                footer_links=["api", "gradio"],
                max_threads=limits.running_jobs + limits.waiting_jobs + 30,
                # The page takes no uploads, and a visitor's history would hold a pasted token.
                max_file_size=1,
                run_history=False,
                enable_monitoring=False,
                ssr_mode=False,
            )
        except OSError as error:
            raise HubconvError(
                f"The server could not start on port {port}.", "Choose another with --port."
            ) from error
