"""Which jobs of a batch get in each other's way, as far as their options tell."""

import os
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from hubconv.hub.address import is_url, parse_address
from hubconv.job.request import Request
from hubconv_core.errors import UsageError
from hubconv_core.source.weight_sets import set_of
from hubconv_core.tables.fit import FITTED
from hubconv_core.tables.ladder import targets_among
from hubconv_core.tables.targets import label_of


class Footprint:
    """What a job reads and writes. Every pair of jobs is compared, so it is worked out once for each."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.input_places = {text: _place(text) for text in request.inputs}
        # Only opening the source tells its name for sure.
        model = _likely_name(request.source)
        loras = "".join(f"-{_likely_name(text)}" for text in request.inputs[1 + bool(request.onto) :])
        output = request.for_model(model, loras).output
        self._output = _place(output) if output else None
        self._labels = {label_of(target.name) for target in request.targets}
        self._source_name = model.lower()
        # All that default folders, repos and files are named after.
        self._names = (
            [_name(text) for text in request.inputs],
            request.file,
            request.component,
            request.loader,
        )

    def writes(self, place: Path) -> bool:
        """Tells whether that place is the job's output, or inside it."""
        return self._output is not None and place.is_relative_to(self._output)

    def must_wait_for(self, earlier: "Footprint") -> bool:
        if self._output or earlier._output:
            return self._output == earlier._output or any(map(earlier.writes, self.input_places.values()))
        if self.request.publishes or earlier.request.publishes:
            return False
        # All GGUF types of a model share one folder.
        return self._source_name == earlier._source_name and bool(self._labels & earlier._labels)

    def could_replace(self, earlier: "Footprint") -> bool:
        """Tells whether the job could take the earlier one's result for an older version of its own."""
        if self.request.overwrite and self._output and self._output == earlier._output:
            return True
        return self._names == earlier._names and _could_replace_namesake(self.request, earlier.request)


def _could_replace_namesake(request: Request, earlier: Request) -> bool:
    if not _outputs_of(request) & _outputs_of(earlier) or replace(request, to=()) == replace(earlier, to=()):
        return False
    if not request.publishes:
        return request.overwrite and not (request.output or earlier.output or earlier.publishes)
    # `run1/final` and `run2/final` are two models with one name, and so are two branches of a repo.
    is_other_source = (_place(request.source), request.revision) != (_place(earlier.source), earlier.revision)
    return _destination(request) == _destination(earlier) and (request.overwrite or is_other_source)


def _outputs_of(request: Request) -> set[object]:
    named = targets_among(name for name in request.to if name not in FITTED)
    return {*named, *product(FITTED.keys() & request.to, request.fit)}


def _destination(request: Request) -> tuple[object, ...]:
    # With no `repo`, each source gets a pull request of its own.
    repo = request.repo or (request.source.partition("@")[0] if request.pr else "")
    return request.push, request.pr, repo.lower(), request.file_name


def _likely_name(source: str) -> str:
    with suppress(UsageError):
        if is_url(source) and (address := parse_address(source)):
            return address.repo.rpartition("/")[2]
    name = Path(source.partition("@")[0]).name.partition(":")[0]
    weights = set_of(name)
    return weights[0] if weights else name


def _name(source: str) -> str:
    return Path(source.partition("@")[0]).name.lower()


def _place(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
