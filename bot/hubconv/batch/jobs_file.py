"""The jobs file: `defaults:` and a list of `jobs:`. See docs/batch.md."""

import json
import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml

from hubconv.batch.overlaps import Footprint
from hubconv.job.failures import explaining_os_errors
from hubconv.job.opening import hub_address, local_source
from hubconv.job.request import Request, long_option
from hubconv_core.errors import HubconvError, UsageError, some_of
from hubconv_core.models.family import load_family
from hubconv_core.phrases import as_key

MAX_FILE_BYTES = 256_000
MAX_LINES_AND_ENTRIES = 12_000
MAX_NESTING = 16
MAX_JOBS = 1000
MAX_MATRIX_JOBS = 256
_MAX_PROBLEMS = 20


class _Loader(yaml.BaseLoader):
    """Reads keys as long options and every value as a string, so that `revision: 1.10` is not 1.1."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:  # noqa: FBT001, FBT002
        mapping: dict[str, object] = {}
        for key_node, value_node in node.value:
            key = long_option(self.construct_scalar(key_node))
            if key in mapping:
                raise yaml.MarkedYAMLError(problem=f"{key} is given twice", problem_mark=key_node.start_mark)
            is_null = value_node.value in ("", "null", "~") and not value_node.style
            mapping[key] = None if is_null else self.construct_object(value_node, deep)
        return mapping


def read_jobs(path: str, *, dry_run: bool = False) -> list[Request]:
    """Gives every job's request, or raises one error that lists the problems of all."""
    document = _parse(Path(path).expanduser())
    if not isinstance(document, dict) or not isinstance(document.get("jobs"), list) or not document["jobs"]:
        raise UsageError(
            f"{path} has no list of jobs.",
            "It needs `jobs:`, and under it entries like `- source: org/model`.",
        )
    if unknown := document.keys() - {"version", "defaults", "jobs"}:
        raise UsageError(
            f"{path} has unknown sections: {some_of(sorted(unknown))}.", "Use defaults and jobs."
        )
    if document.get("version", "1") != "1":
        raise UsageError(f"{path} is not in format version 1.", "Upgrade hubconv.")
    defaults = document.get("defaults") or {}
    if not isinstance(defaults, dict):
        raise UsageError(f"In {path}, `defaults:` must hold options, such as `to: fp8`.")
    if len(document["jobs"]) > MAX_JOBS:
        raise UsageError(f"{path} has over {MAX_JOBS:,} jobs.", "Split it.")
    jobs: list[Footprint] = []
    problems = []
    for number, entry in enumerate(document["jobs"], 1):
        try:
            options = {"source": entry} if isinstance(entry, str) else entry
            if not isinstance(options, dict):
                raise UsageError("It must be a source, or options such as `source: org/model`.")
            options = {**defaults, **options}
            if dry_run:
                options["dry-run"] = True
            job = Footprint(Request.from_long_options(options))
            _check(job, jobs)
            jobs.append(job)
        except HubconvError as error:
            problems.append(f"  Job {number}: {error.worded(as_key)}")
    if problems:
        raise UsageError(
            "\n".join([f"{path} has mistakes, so no job was started:", *problems[:_MAX_PROBLEMS]])
        )
    return [job.request for job in jobs]


def _parse(path: Path) -> object:
    with explaining_os_errors(), path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES:,} bytes.", "Split it.")
    # The YAML parser is slow, so what is plainly no jobs file does not reach it.
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in re.findall(rb"[][{}]", content))
    if (
        max(depths, default=0) > MAX_NESTING
        or sum(map(content.count, (b",", b"\n", b"[", b"{"))) > MAX_LINES_AND_ENTRIES
    ):
        raise UsageError(
            f"{path} nests too deeply, or has over {MAX_LINES_AND_ENTRIES:,} lines and entries.", "Split it."
        )
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(
            f"{path} is not valid YAML at line {line}: {error.problem}.",
            "Indent with spaces, and quote globs and values with {name}.",
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise UsageError(
            f"{path} is not YAML text in UTF-8, or it nests too deeply.", "Save it as UTF-8."
        ) from None


def _check(job: Footprint, earlier: Sequence[Footprint]) -> None:
    request = job.request
    if request.family:
        load_family(request.family)
    for text, place in job.input_places.items():
        if not local_source(text) and not any(other.writes(place) for other in earlier):
            hub_address(text)
    if any(job.could_replace(other) for other in earlier):
        raise UsageError(
            "It could overwrite an earlier job's result, which goes to the same place under the same name.",
            f"Give it its own {'repo' if request.publishes and (not request.output) else 'output or repo'}.",
        )


def as_matrix(requests: Sequence[Request]) -> str:
    if len(requests) > MAX_MATRIX_JOBS:
        raise UsageError(f"GitHub runs at most {MAX_MATRIX_JOBS} jobs in a matrix.", "Split the jobs file.")
    return json.dumps({"include": [request.as_long_options() for request in requests]})
