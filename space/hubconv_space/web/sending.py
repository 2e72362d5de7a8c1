"""Sends a parcel, or the rest of one whose download was cut off."""

import re
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from hubconv_space.jobs.downloads import Downloads
from hubconv_space.jobs.parcels import Parcel

# HTTP allows answering any other kind of range with the whole file.
_RANGE = re.compile(r"bytes=(\d{1,18})-(\d{0,18})")


def parcel_response(request: Request, downloads: Downloads, job_id: str, parcel: Parcel) -> Response:
    headers = {
        "content-disposition": f"attachment; filename*=utf-8''{quote(parcel.name)}",
        "accept-ranges": "bytes",
        # A browser resumes a download only if it has one.
        "etag": f'"{job_id}-{parcel.size}"',
        "cache-control": "private",
    }
    start = 0
    end = parcel.size
    status = 200
    if wanted := _RANGE.fullmatch(request.headers.get("range", "")):
        start = int(wanted[1])
        end = min(int(wanted[2] or end) + 1, end)
        if start >= end:
            return Response(status_code=416, headers={"content-range": f"bytes */{parcel.size}"})
        status = 206
        headers["content-range"] = f"bytes {start}-{end - 1}/{parcel.size}"
    headers["content-length"] = str(end - start)
    content = [] if request.method == "HEAD" else downloads.read(job_id, parcel, start, end)
    return StreamingResponse(content, status, headers, media_type="application/octet-stream")
