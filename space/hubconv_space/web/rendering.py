"""Fills the templates. Jinja escapes every value, so a stranger's text stays text."""

import time
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.responses import HTMLResponse

from hubconv import Cancelled, HubconvError
from hubconv.card.tables import percent
from hubconv.job.results import OutputResult
from hubconv_core import __version__
from hubconv_core.errors import OutsideFailure, some_of
from hubconv_core.markdown import printable
from hubconv_core.tables.fit import FITTED
from hubconv_core.tables.option import Kind
from hubconv_core.units import counted, format_duration, format_size
from hubconv_space import fields
from hubconv_space.apps import APPS, format_title
from hubconv_space.jobs.job import start_of
from hubconv_space.jobs.timeline import Step
from hubconv_space.limits import RunItYourself
from hubconv_space.planning import address_of
from hubconv_space.web.markdown import card_html, markdown_html
from hubconv_space.wording import notes_on, sentence_of

_EXAMPLES = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen3-0.6B",
    "Tongyi-MAI/Z-Image-Turbo",
)


def render(template: str, *, status: int = 200, **context: Any) -> HTMLResponse:
    page = _TEMPLATES.get_template(template).render(context)
    return HTMLResponse(page, status, headers={"cache-control": "no-store"})


def format_count(count: int) -> str:
    for unit, factor in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return str(count)


def _options_named_by(error: HubconvError | None) -> list[str]:
    return [setting.option for setting in error.message.settings] if error else []


def _own_bytes(output: OutputResult) -> int:
    return output.weight_bytes - output.projector_bytes


def _age_of(job_id: str) -> str:
    return format_duration(time.time() - (start_of(job_id) or 0))


_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "age": _age_of,
    "amount": format_count,
    "card": card_html,
    "counted": counted,
    "duration": format_duration,
    "format_title": format_title,
    "markdown": markdown_html,
    "notes": notes_on,
    "options_named": _options_named_by,
    "own_bytes": _own_bytes,
    "percent": percent,
    "printable": printable,
    "repo": lambda url: address_of(url).repo,
    "sentence": lambda message: printable(sentence_of(message)),
    "size": format_size,
    "some_of": some_of,
}
_TEMPLATES.tests |= {
    "cancelled": lambda error: isinstance(error, Cancelled),
    "passing": lambda error: isinstance(error, OutsideFailure),
    "with_command": lambda error: isinstance(error, RunItYourself),
}
_TEMPLATES.globals |= {
    "APPS": APPS,
    "EXAMPLES": _EXAMPLES,
    "FITTED": FITTED,
    "VERSION": __version__,
    "Kind": Kind,
    "Step": Step,
    "fields": fields,
}
