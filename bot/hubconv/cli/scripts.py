"""Drop-in commands for widely copied scripts: their flags and defaults, and only their files."""

from typing import Annotated, Literal

import typer

from hubconv.cli.terminal import say, session

app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Stand-ins for well-known conversion scripts."
)


@app.command()
def convert_to_fp8(
    input: Annotated[str, typer.Option(help="The safetensors file to read.")],
    output: Annotated[str, typer.Option(help="The file to write.")],
) -> None:
    """Cast every tensor with 2+ dimensions and 1024+ elements to unscaled fp8."""
    _run("fp8-plain", "native", input, [output])


@app.command()
def merge_dit_to_comfy(
    dit_checkpoint: Annotated[str, typer.Option("--dit_checkpoint", help="The fine-tuned DiT.")],
    output: Annotated[str, typer.Option(help="The file to write.")],
    original_checkpoint: Annotated[
        str | None, typer.Option("--original_checkpoint", help="The base to fill in the rest from.")
    ] = None,
) -> None:
    """Rename a fine-tune for ComfyUI, and merge it onto its base."""
    _run("comfy", "comfyui", dit_checkpoint, [output], base=original_checkpoint)


@app.command()
def weights_to_png(
    weights: str = "model.safetensors",
    png: str = "model.png",
    manifest: str = "model_png.json",
    config: str = "config.json",
) -> None:
    """Store a model's parameters as a picture, with a manifest."""
    _run("png", "native", weights, [png, manifest], config=config)


@app.command()
def lfm2_audio_to_gguf(
    model: Annotated[str, typer.Argument(help="The folder of an LFM2-Audio model.")],
    outfile: Annotated[str, typer.Option(help="The file to write.")],
    outtype: Literal["f32", "f16", "bf16", "q8_0", "q4_0"] = "f16",
    verbose: Annotated[bool, typer.Option("--verbose", help="Add the traceback to an error.")] = False,
) -> None:
    """Write LFM2-Audio's vocoder as GGUF."""
    _run(f"gguf:{outtype}", "llama.cpp", model, [outfile], verbose=verbose)


def _run(
    target: str,
    loader: str,
    source: str,
    outputs: list[str],
    base: str | None = None,
    config: str | None = None,
    *,
    verbose: bool = False,
) -> None:
    with session(verbose=verbose) as progress:
        from hubconv.api.bare_files import write_bare_files

        lines = write_bare_files(target, loader, source, outputs, base, config, progress)
    say(lines)
