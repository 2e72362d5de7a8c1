"""The commands and their options."""

import sys
from importlib.util import find_spec
from typing import Annotated

import typer

import hubconv
from hubconv.cli.terminal import emit, say, session
from hubconv_core.errors import missing_extra
from hubconv_core.targets import LOADERS, TARGETS

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

SourceArgument = Annotated[
    str,
    typer.Argument(help="org/model, org/model@rev, a Hub URL, hf://... or a local path."),
]
Loader = Annotated[
    str | None,
    typer.Option(
        "--for", metavar="LOADER", help=f"{', '.join(LOADERS)}. The default follows from the source."
    ),
]
Revision = Annotated[str | None, typer.Option(metavar="REV", help="Branch, tag or commit of a Hub source.")]
File = Annotated[str | None, typer.Option(metavar="PATH", help="The weights file to take from the source.")]
Component = Annotated[str | None, typer.Option(metavar="NAME", help="The folder to take from the source.")]
Family = Annotated[
    str | None, typer.Option(metavar="NAME|FILE", help="Use these layer rules; skip detection.")
]
Onto = Annotated[
    str | None, typer.Option(metavar="BASE", help="Fill in what a fine-tune lacks from this base.")
]
Lora = Annotated[
    list[str] | None, typer.Option(metavar="SOURCE[:STRENGTH]", help="Bake in a LoRA. Repeat it for several.")
]
Pr = Annotated[bool, typer.Option("--pr", help="Open a pull request on the source, or on --repo.")]
Repo = Annotated[
    str | None, typer.Option(metavar="ID", help="The repo to publish to. Default: YOU/NAME-TARGET.")
]
Private = Annotated[bool, typer.Option("--private", help="Make the repo private.")]
Public = Annotated[
    bool, typer.Option("--public", help="Make it public, even if the source is private or gated.")
]
Gated = Annotated[bool, typer.Option("--gated", help="Make it public, with downloads that you approve.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Always do the work, and replace files that are in the way.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan, reading only headers.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Add the traceback to an error.")]

_TARGET_LIST = "\b\nTargets:\n" + "\n".join(f"  {t.name:<13}{t.summary}" for t in TARGETS.values())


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


@app.command(epilog=_TARGET_LIST)
def convert(
    source: SourceArgument,
    to: Annotated[
        list[str], typer.Option(metavar="TARGET", help="The format to write. Repeat it for several.")
    ],
    loader: Loader = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A folder, or one weights file. Default: ./NAME-TARGET.",
        ),
    ] = None,
    revision: Revision = None,
    file: File = None,
    component: Component = None,
    family: Family = None,
    onto: Onto = None,
    lora: Lora = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave these tensors as they are.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave these tensors out.")
    ] = None,
    tensor_type: Annotated[
        list[str] | None, typer.Option(metavar="GLOB=TYPE", help="A GGUF type for these tensors.")
    ] = None,
    arch: Annotated[
        str | None, typer.Option(metavar="NAME", help="The GGUF architecture of an unknown denoiser.")
    ] = None,
    imatrix: Annotated[
        str | None, typer.Option(metavar="FILE", help="An importance matrix from llama-imatrix, for GGUF.")
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A file from `hubconv calibrate`, to quantize inputs too."),
    ] = None,
    scale_search: Annotated[
        bool | None,
        typer.Option(help="Search each NVFP4 block's scale by error. Default: on, but for modelopt."),
    ] = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Default: 5GB, where the loader reads shards.")
    ] = None,
    push: Annotated[bool, typer.Option("--push", help="Publish to a repo of yours on the Hub.")] = False,
    pr: Pr = False,
    repo: Repo = None,
    private: Private = False,
    public: Public = False,
    gated: Gated = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    threads: Annotated[int | None, typer.Option(metavar="N", help="Workers. Default: all cores.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Convert a model, and write it with a card and a receipt."""
    options = {name: value for name, value in locals().items() if name not in ("as_json", "verbose")}
    # Where SciPy is installed, Numba spends a fifth of the start-up importing its BLAS, which no kernel uses.
    sys.modules.setdefault("scipy.linalg", None)  # type: ignore[arg-type]
    with session(verbose) as progress:
        from hubconv.cli.reports import conversion_report

        result = hubconv.convert(**options, progress=progress)
    emit(result, conversion_report(result), as_json=as_json, is_answer=dry_run)


@app.command()
def push(
    folder: Annotated[str, typer.Argument(help="A folder or file that hubconv wrote.")],
    pr: Pr = False,
    repo: Repo = None,
    private: Private = False,
    public: Public = False,
    gated: Gated = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Publish an earlier output to the Hub."""
    options = {name: value for name, value in locals().items() if name not in ("as_json", "verbose")}
    with session(verbose) as progress:
        from hubconv.cli.reports import conversion_report

        result = hubconv.push(**options, progress=progress)
    emit(result, conversion_report(result), as_json=as_json, is_answer=dry_run)


@app.command()
def inspect(
    source: SourceArgument,
    loader: Loader = None,
    revision: Revision = None,
    file: File = None,
    component: Component = None,
    family: Family = None,
    onto: Onto = None,
    lora: Lora = None,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show what a source holds and what it can become, reading only headers."""
    options = {name: value for name, value in locals().items() if name not in ("as_json", "verbose")}
    with session(verbose):
        from hubconv.cli.reports import inspection_report

        result = hubconv.inspect(**options)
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
    with session(verbose) as progress:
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
    dry_run: DryRun = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run many conversions. One failure does not stop the rest, and a rerun skips what is done."""
    with session(verbose) as progress:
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
    with session(verbose):
        if not find_spec("gradio"):
            raise missing_extra("space", "The web page")
        from hubconv_space import server

        server.serve("127.0.0.1", port)
