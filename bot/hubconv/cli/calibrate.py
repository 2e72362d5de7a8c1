"""`hubconv calibrate`, with the options of Model-Optimizer's diffusers quantizer."""

import os
from typing import Annotated

import typer

import hubconv
from hubconv.calibration.presets import PRESETS
from hubconv.cli.parameters import Json, Verbose
from hubconv.cli.terminal import emit, session

EPILOG = f"Presets: {', '.join(PRESETS)}."


def calibrate(
    source: Annotated[
        str | None, typer.Argument(help="A diffusers pipeline or a transformers language model.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="NAME", help="A preset: its repo, sizes and layer filter."),
    ] = None,
    override_model_path: Annotated[
        str | None, typer.Option(metavar="PATH", help="A repo or folder in place of the preset's.")
    ] = None,
    revision: Annotated[
        str | None, typer.Option(metavar="REV", help="Branch, tag or commit of a Hub source.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The calibration file. Default: ./NAME-FORMAT-calibration.safetensors.",
        ),
    ] = None,
    format: Annotated[str, typer.Option("--format", metavar="FORMAT", help="int8, fp8 or fp4.")] = "int8",
    quant_algo: Annotated[str, typer.Option(metavar="NAME", help="max, smoothquant or svdquant.")] = "max",
    alpha: Annotated[
        float, typer.Option(metavar="0..1", help="How much SmoothQuant moves from inputs to weights.")
    ] = 1.0,
    lowrank: Annotated[int, typer.Option(metavar="N", help="SVDQuant's rank.")] = 32,
    block_size: Annotated[int, typer.Option(metavar="N", help="fp4's block: 16, 32, 64 or 128.")] = 16,
    percentile: Annotated[
        float, typer.Option(metavar="0..1", help="The share of steps that --collect-method looks at.")
    ] = 1.0,
    collect_method: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="For int8 Conv2d inputs: default, global_min, min-max, min-mean or mean-max."
        ),
    ] = "default",
    quantize_mha: Annotated[
        bool, typer.Option("--quantize-mha", help="Quantize attention's operands to fp8 too.")
    ] = False,
    compress: Annotated[
        bool, typer.Option("--compress", help="Hold weights packed, in memory and in the checkpoint.")
    ] = False,
    batch_size: Annotated[int, typer.Option(metavar="N", help="Prompts in each run of a pipeline.")] = 2,
    calib_size: Annotated[int, typer.Option(metavar="N", help="The most prompts to use.")] = 128,
    n_steps: Annotated[int, typer.Option(metavar="N", help="Denoising steps.")] = 30,
    prompts_file: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="One prompt on each line. Default: a small built-in set."),
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME[:COLUMN]", help="Take the prompts from a Hub dataset.")
    ] = None,
    backbone: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A component to quantize. Repeat it for several. Default: unet or transformer.",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave these layers in full precision too.")
    ] = None,
    model_dtype: Annotated[str, typer.Option(metavar="DTYPE", help="Half, BFloat16 or Float.")] = "Half",
    component_dtype: Annotated[
        list[str] | None, typer.Option(metavar="NAME:DTYPE", help="Another dtype for one component.")
    ] = None,
    trt_high_precision_dtype: Annotated[
        str, typer.Option(metavar="DTYPE", help="The dtype around ONNX's Q/DQ nodes.")
    ] = "Half",
    cpu_offloading: Annotated[
        bool, typer.Option("--cpu-offloading", help="Keep only the running component on the GPU.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: cuda if there is one, or else cpu.")
    ] = None,
    extra_param: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An argument of the pipeline, such as height=512."),
    ] = None,
    ltx_skip_upsampler: Annotated[
        bool,
        typer.Option("--ltx-skip-upsampler", help="Accepted for compatibility: the upsampler never runs."),
    ] = False,
    seed: Annotated[int, typer.Option(metavar="N", help="For the noise.")] = 0,
    hf_ckpt_dir: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Export in Model-Optimizer's layout.")
    ] = None,
    quantized_torch_ckpt_save_path: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Export each backbone as NAME.pt.")
    ] = None,
    restore_from: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Take the calibration from checkpoints or a calibration file."),
    ] = None,
    onnx_dir: Annotated[str | None, typer.Option(metavar="FOLDER", help="Export to ONNX.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files that are in the way.")
    ] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run a model on prompts and record its activations, to quantize inputs as well as weights."""
    options = {name: value for name, value in locals().items() if name not in ("as_json", "verbose")}
    if not verbose:
        os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with session(verbose=verbose) as progress:
        from hubconv.cli.reports import calibration_report

        result = hubconv.calibrate(**options, progress=progress)
    emit(result, calibration_report(result), as_json=as_json, is_answer=False)
