"""The links by which a caller of `/convert` fetches a download. Anyone who has one may use it."""

import secrets
import shutil
import threading
from pathlib import Path

import gradio as gr
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from hubconv_space.jobs.downloads import Downloads
from hubconv_space.jobs.parcels import Parcel
from hubconv_space.web.plumbing import RouteIf
from hubconv_space.web.sending import parcel_response

_FOLDER_NAME = "hubconv-links"


class Links:
    """Gradio hands out only files that exist, so each link has an empty one, and our route answers for it."""

    def __init__(self, folder: Path, downloads: Downloads) -> None:
        self._folder = folder / _FOLDER_NAME
        self._downloads = downloads
        # The job's ID and its zip, by the secret part of the link.
        self._parcels: dict[str, tuple[str, Parcel]] = {}
        self._lock = threading.Lock()
        self._folder.mkdir()
        # Gradio would otherwise copy each file into its cache, and link to that.
        gr.set_static_paths([self._folder])

    @property
    def route(self) -> Route:
        return RouteIf(
            "/gradio_api/file={path:path}",
            self._send,
            lambda request: _FOLDER_NAME in Path(request.path_params["path"]).parts,
        )

    def to(self, job_id: str, parcel: Parcel) -> Path:
        secret = secrets.token_hex(16)
        with self._lock:
            self._forget_the_expired()
            self._parcels[secret] = job_id, parcel
        path = self._folder / secret / parcel.name
        path.parent.mkdir()
        path.touch()
        return path

    def _send(self, request: Request) -> Response:
        found = self._parcels.get(Path(request.path_params["path"]).parent.name)
        if found is None or self._downloads.seconds_left(found[0]) is None:
            return PlainTextResponse("This download has expired. Convert the model again.", status_code=410)
        return parcel_response(request, self._downloads, *found)

    def _forget_the_expired(self) -> None:
        for secret, (job_id, _) in list(self._parcels.items()):
            if self._downloads.seconds_left(job_id) is None:
                del self._parcels[secret]
                shutil.rmtree(self._folder / secret)
