"""One job, and the order that its worker gets."""

import re
import secrets
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from hubconv import HubconvError
from hubconv.job.opening import hub_address
from hubconv.job.request import Request
from hubconv_space.jobs.outcome import Outcome
from hubconv_space.jobs.timeline import Timeline
from hubconv_space.limits import Limits
from hubconv_space.visitor import SignIn

_ID = re.compile(r"([0-9a-f]{11})-[0-9a-f]{16}")


class Order(BaseModel):
    """All that a worker is told. It holds the token, so it lives only as long as the job runs."""

    options: dict[str, Any]
    sign_in: SignIn | None
    limits: Limits
    # The statement that the visitor agreed to, if any.
    confirmed: str | None
    # Whether a download must be a single zip, whatever it holds.
    wants_one_zip: bool


def _new_id() -> str:
    return f"{time.time_ns() // 10**6:011x}-{secrets.token_hex(8)}"


def start_of(job_id: str) -> float | None:
    """Reads when a job began from its ID, which is all that is left of it after a restart."""
    found = _ID.fullmatch(job_id)
    return int(found[1], 16) / 1000 if found else None


def unexpected_stop() -> HubconvError:
    return HubconvError("The job stopped unexpectedly.", "Try again, or report it.")


@dataclass(eq=False)
class Job:
    request: Request
    owner: str = field(repr=False)
    quota: str = field(repr=False)
    # The form that it was started from, as a query string. It is empty for a call of the endpoint.
    form: str = ""
    id: str = field(default_factory=_new_id)
    cancel: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)
    timeline: Timeline = field(default_factory=Timeline)
    # The repos or pull requests that it writes to. It is None until the job is planned.
    urls: list[str] | None = None
    error: HubconvError | None = None
    outcome: Outcome | None = None

    @property
    def model(self) -> str:
        return hub_address(self.request.source, hub_only=True).repo
