"""Which jobs of a batch get in each other's way, as far as their options tell."""

import os
from dataclasses import replace
from pathlib import Path

from hubconv.job.request import Request
from hubconv_core.tables.targets import format_of


def touch_same_files(request: Request, earlier: Request) -> bool:
    """Tells whether the job must wait until the earlier one has ended."""
    if request.output or earlier.output:
        same_output = _output(request) == _output(earlier)
        return same_output or any(is_in_output(text, earlier) for text in request.inputs)
    if request.publishes or earlier.publishes:
        return False
    # All GGUF types of a model share one folder.
    shared_formats = {format_of(target) for target in request.to} & set(map(format_of, earlier.to))
    return _name(request.source) == _name(earlier.source) and bool(shared_formats)


def could_replace(request: Request, earlier: Request) -> bool:
    """Tells whether the job could take the earlier one's result for an older version of its own."""
    if request.overwrite and request.output and _output(request) == _output(earlier):
        return True
    if not set(request.to) & set(earlier.to) or _names(request) != _names(earlier):
        return False
    if replace(request, to=()) == replace(earlier, to=()):
        return False
    if not request.publishes:
        return request.overwrite and not (request.output or earlier.output or earlier.publishes)
    # `run1/final` and `run2/final` are two models with one name, and so are two branches of a repo.
    is_other_source = (_place(request.source), request.revision) != (_place(earlier.source), earlier.revision)
    return _destination(request) == _destination(earlier) and (request.overwrite or is_other_source)


def is_in_output(text: str, job: Request) -> bool:
    output = _output(job)
    return bool(output and _place(text).is_relative_to(output))


def _destination(request: Request) -> tuple[object, ...]:
    # With no `repo`, each source gets a pull request of its own.
    repo = request.repo or (request.source.partition("@")[0] if request.pr else "")
    return request.push, request.pr, repo.lower(), request.file_name


def _names(request: Request) -> tuple[object, ...]:
    """Gives all that default folders, repos and files are named after."""
    return [_name(text) for text in request.inputs], request.file, request.component, request.loader


def _name(source: str) -> str:
    return Path(source.partition("@")[0]).name.lower()


def _output(request: Request) -> Path | None:
    return request.output and _place(request.output)


def _place(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
