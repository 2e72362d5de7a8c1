"""The GitHub Action's program: inputs from the environment, outputs and a summary to GitHub's files."""

import json
import os
import secrets
import sys
from collections.abc import Iterator

from hubconv.api.convert import convert
from hubconv.card.quality import agreement_text, kl_text
from hubconv.card.tables import percent
from hubconv.cli.progress import PlainLines
from hubconv.cli.reports import conversion_report
from hubconv.cli.terminal import say
from hubconv.job.failures import remarks_on
from hubconv.job.process import prepare_process
from hubconv.job.request import Request, long_option
from hubconv.job.results import OutputResult, Result
from hubconv.notices import show_notices
from hubconv_core import markdown
from hubconv_core.errors import HubconvError, UsageError
from hubconv_core.phrases import as_key
from hubconv_core.tables.option import options_of
from hubconv_core.units import format_size


def main() -> int:
    if sys.argv[1:] == ["--extras"]:
        print(_extras())
        return 0
    prepare_process()
    # A notice may hold a stranger's file name, and the runner obeys its older commands anywhere in a line.
    show_notices(lambda notice: say([notice.replace("##[", "## [")]))
    try:
        token = os.environ.get("INPUT_TOKEN", "").strip() or None
        request = Request.from_long_options(_given())
        result = convert(**vars(request), skip_done=True, token=token, progress=PlainLines())
    except KeyboardInterrupt as interruption:
        say(["Interrupted.", *remarks_on(interruption)])
        return 130
    except HubconvError as error:
        message = " ".join(error.worded(as_key).split())
        _append("GITHUB_STEP_SUMMARY", f"## hubconv failed\n\n{markdown.text(message)}")
        print("::error::" + markdown.printable(message).replace("%", "%25"))
        return 2 if isinstance(error, UsageError) else 1
    # The report holds a stranger's file names, which the runner must not take for commands.
    pause = secrets.token_hex(16)
    say([f"::stop-commands::{pause}", *conversion_report(result), f"::{pause}::"], sys.stdout)
    _append("GITHUB_STEP_SUMMARY", "\n\n".join(_summary(result)))
    first = result.outputs[0]
    outputs = {
        "url": first.url or "",
        "path": first.path or "",
        "size": sum(_weight_sizes(result).values()),
        "changed": json.dumps(any(output.status in ("converted", "published") for output in result.outputs)),
        "json": json.dumps(result.model_dump(mode="json")),
    }
    _append(
        "GITHUB_OUTPUT",
        "\n".join(f"{name}={markdown.printable(str(value))}" for name, value in outputs.items()),
    )
    return 0


def _extras() -> str:
    """Tells the installer which extras the job needs. Wrong inputs are reported when the job starts."""
    try:
        given = {long_option(key): value for key, value in _given().items()}
        deciding = {name: given.get(name) for name in ("fit", "imatrix", "evaluate", "ray")}
        request = Request.from_long_options({"source": "any", "to": "gguf", **deciding})
    except HubconvError:
        return ""
    extras = []
    if request.measures or request.evaluate:
        extras.append("measure")
    if request.ray:
        extras.append("ray")
    return ",".join(extras)


def _given() -> dict[str, object]:
    try:
        options = dict(json.loads(os.environ.get("INPUT_JOB", "").strip() or "{}"))
    except (ValueError, TypeError):
        raise UsageError("The job input is not a JSON object.", "Pass it toJSON(matrix).") from None
    for option in options_of(Request):
        value = os.environ.get(f"INPUT_{option.name.upper().replace('-', '_')}", "").strip()
        if value and option.repeats:
            options[option.name] = [line for line in value.splitlines() if line.strip()]
        elif value:
            options[option.name] = value
    return options


def _weight_sizes(result: Result) -> dict[tuple[object, ...], int]:
    """Gives each weights file's size by its place, so that one which several outputs share counts once."""
    return {
        (output.path, output.url, file.path): file.bytes
        for output in result.outputs
        for file in output.files
        if file.part
    }


def _summary(result: Result) -> Iterator[str]:
    yield f"## {markdown.text(result.source.name)}"
    is_evaluated = any(output.evaluation for output in result.outputs)
    rows = [
        (
            markdown.code(output.title),
            output.loader,
            format_size(output.source_bytes),
            format_size(output.weight_bytes - output.projector_bytes),
            *(_quality(output) if is_evaluated else ()),
            percent(output.error.relative) if output.error else "",
            f"[{output.outcome}]({output.url}), {output.visibility}" if output.url else output.outcome,
        )
        for output in result.outputs
    ]
    quality = ("KL", "Same top token") if is_evaluated else ()
    yield markdown.table(("Format", "Loader", "Before", "After", *quality, "Weight error", "Result"), rows)
    for note in dict.fromkeys(note for output in result.outputs for note in output.remarks):
        yield f"> Note: {markdown.text(note)}"


def _quality(output: OutputResult) -> tuple[str, str]:
    found = output.evaluation
    return (markdown.text(kl_text(found)), agreement_text(found)) if found else ("", "")


def _append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8") as file:
        file.write(text + "\n")


if __name__ == "__main__":
    sys.exit(main())
