"""The commands and their options."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Annotated, Any

import typer

import hubconv
from hubconv.cli.parameters import Json, Verbose, taking
from hubconv.cli.terminal import emit, say, session
from hubconv_core.errors import missing_extra
from hubconv_core.tables.loaders import PROGRAMS, USUAL_LOADERS
from hubconv_core.tables.option import options_of
from hubconv_core.tables.options import (
    CONVERT_GROUPS,
    ImatrixOptions,
    MeasuringOptions,
    PublishingOptions,
    SourceOptions,
    WaitingOptions,
)
from hubconv_core.tables.targets import TARGETS

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _listing(heading: str, summaries: Mapping[str, str]) -> str:
    # The backspace tells Click not to wrap the lines.
    return "\n".join([f"\b\n{heading}:", *(f"  {name:<14}{summary}" for name, summary in summaries.items())])


_LOADER_LIST = _listing("Loaders", {each.name: each.summary for each in PROGRAMS})
_USUAL_LIST = _listing(
    "The usual targets", {entry.picks[0]: f"{entry.place} (--for {entry.name})" for entry in USUAL_LOADERS}
)
_TARGET_LIST = _listing(
    "All targets. Other spellings work too, such as Q4_K_M, f16 or int4",
    {name: target.summary for name, target in TARGETS.items()},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"hubconv {hubconv.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Convert Hugging Face Hub models to other weight formats, streaming, in constant memory."""


@app.command(epilog=f"{_USUAL_LIST}\n\n{_TARGET_LIST}\n\n{_LOADER_LIST}")
@taking(options_of(*CONVERT_GROUPS))
def convert(as_json: Json = False, verbose: Verbose = False, **options: Any) -> None:
    """Convert a model, and write it with a card and a receipt."""
    with session(verbose=verbose) as progress:
        from hubconv.cli.reports import conversion_report

        result = hubconv.convert(**options, progress=progress)
    emit(result, conversion_report(result), as_json=as_json, is_answer=options["dry_run"])


@app.command()
@taking(option for option in options_of(PublishingOptions, WaitingOptions) if option.name != "push")
def push(
    folder: Annotated[str, typer.Argument(help="A folder or file that hubconv wrote.")],
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Publish an earlier output to the Hub."""
    with session(verbose=verbose) as progress:
        from hubconv.cli.reports import conversion_report

        result = hubconv.push(folder, **options, progress=progress)
    emit(result, conversion_report(result), as_json=as_json, is_answer=options["dry_run"])


@app.command()
@taking(each for each in options_of(MeasuringOptions, ImatrixOptions, SourceOptions) if each.name != "for")
def imatrix(as_json: Json = False, verbose: Verbose = False, **options: Any) -> None:
    """Measure a language model's importance matrix, a layer at a time."""
    with session(verbose=verbose) as progress:
        from hubconv.cli.reports import imatrix_report

        result = hubconv.imatrix(**options, progress=progress)
    emit(result, imatrix_report(result), as_json=as_json, is_answer=False)


@app.command(epilog=_LOADER_LIST)
@taking(options_of(SourceOptions))
def inspect(
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Show what a source holds and what it can become, reading only headers."""
    with session(verbose=verbose):
        from hubconv.cli.inspection import inspection_report

        result = hubconv.inspect(**options, tensors=tensors)
    emit(result, inspection_report(result), as_json=as_json, is_answer=True)


@app.command()
def verify(
    output: Annotated[str, typer.Argument(help="A folder, file or repo that hubconv wrote.")],
    against: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Default: the Hub commit in the receipt.")
    ] = None,
    onto: Annotated[
        str | None, typer.Option(metavar="BASE", help="The merge's base, if it was local.")
    ] = None,
    lora: Annotated[
        list[str] | None, typer.Option(metavar="SOURCE", help="Each LoRA, if any was local.")
    ] = None,
    family: Annotated[
        str | None, typer.Option(metavar="FILE", help="The family file, if the receipt holds no copy.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check an output's hashes, and its tensors and settings against the source."""
    with session(verbose=verbose) as progress:
        from hubconv.cli.reports import verification_report

        result = hubconv.verify(output, against, onto=onto, lora=lora or (), family=family, progress=progress)
    emit(result, verification_report(result), as_json=as_json, is_answer=result.ok)
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def batch(
    jobs: Annotated[str, typer.Argument(help="A YAML file with `defaults:` and a list of `jobs:`.")],
    matrix: Annotated[
        bool, typer.Option("--matrix", help="Print a GitHub Actions matrix; run nothing.")
    ] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the jobs on this Ray cluster.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Plan every job, and convert nothing.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run many conversions. One failure does not stop the rest, and a rerun skips what is done."""
    with session(verbose=verbose) as progress:
        from hubconv.batch import jobs_file, running
        from hubconv.cli.reports import batch_report

        if matrix and ray:
            raise hubconv.UsageError("--matrix and --ray are two ways to spread jobs.", "Give only one.")
        listed = jobs_file.read_jobs(jobs, dry_run=dry_run)
        if matrix:
            print(jobs_file.as_matrix(listed))
            return
        result = running.run_batch(listed, ray, progress, lambda line: say([line]))
    emit(result, batch_report(result), as_json=as_json, is_answer=not as_json)
    raise typer.Exit(1 if any(job.error for job in result.jobs) else 0)


@app.command()
def serve(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 7860,
    verbose: Verbose = False,
) -> None:
    """Open the web page on this machine, at http://127.0.0.1:PORT."""
    with session(verbose=verbose):
        if not find_spec("gradio"):
            raise missing_extra("space", "The web page")
        from hubconv_space import server

        server.serve("127.0.0.1", port)
