"""FP8, INT8, NVFP4 and MXFP8 for Linear weights, with scales exactly where the loader applies them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from hubconv_core.blob import MemoryBlob
from hubconv_core.encoders.base import Encoder, WithExtras
from hubconv_core.encoders.fp8 import E4M3, E5M2, RowScaledFp8, TensorScaledFp8, UnscaledFp8
from hubconv_core.encoders.int8 import ROTATION_GROUP, CompressedInt8, Int8
from hubconv_core.encoders.microscaled import Mxfp8, Nvfp4
from hubconv_core.errors import HubconvError
from hubconv_core.formats.calibration import read_calibration
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Output
from hubconv_core.source.model import Part
from hubconv_core.targets import modelopt
from hubconv_core.targets.calibrated import InputPeaks, format_for, input_scale, with_evidence
from hubconv_core.targets.compressed_tensors import is_expert, loader_notes, quantized_config
from hubconv_core.targets.job import Job
from hubconv_core.targets.linear import quantize_linears, sharing_scales
from hubconv_core.targets.packaging import Encoding, package
from hubconv_core.tensor import Spec, Tensor
from hubconv_core.transforms.views import constant


@dataclass(frozen=True)
class _Form:
    description: str
    encoder: Callable[[Spec], Encoder]


def plan(job: Job) -> Output:
    if job.loader in ("transformers", "modelopt") and job.recipe.file_name:
        raise HubconvError(
            f"{job.loader} applies scales only when config.json says so, and computes garbage from the "
            "weights file alone.",
            Phrase("Give a folder to --output."),
        )
    if not job.recipe.calibration:
        if job.loader == "modelopt":
            raise HubconvError(
                "modelopt needs input scales.",
                Phrase("Run `hubconv calibrate`, and give its file to --calibration."),
            )
        return _plan(job, None)
    format_for(job)
    calibration = read_calibration(job.recipe.calibration)
    output = (
        modelopt.plan(job, calibration)
        if job.loader == "modelopt"
        else _plan(job, InputPeaks(job, calibration))
    )
    return with_evidence(output, job, calibration)


def _plan(job: Job, peaks: InputPeaks | None) -> Output:
    choose = {"transformers": _for_transformers, "comfyui": _for_comfyui}.get(job.loader, _unscaled)

    def encode(part: Part) -> Encoding:
        form = choose(job, part)
        items = quantize_linears(
            job, part, partial(_with_input_scale, job, form, peaks) if peaks else form.encoder
        )
        notes = ["The model was not recognised, so generic rules chose the layers."] * part.match.guessed
        if job.loader != "transformers":
            return Encoding(items, notes=notes)
        config = quantized_config(part, items, job.target.name, has_input_scales=bool(peaks))
        return Encoding(sharing_scales(items), config, notes + loader_notes(items, job.target.name))

    description = choose(
        job, job.model.primary_parts[0]
    ).description + ", and calibrated input scales" * bool(peaks)
    return package(
        job,
        encode,
        f"Linear weights in {description}" + " (compressed-tensors)" * (job.loader == "transformers"),
    )


def _with_input_scale(job: Job, form: _Form, peaks: InputPeaks, weight: Tensor) -> Encoder | None:
    if (peak := peaks.of(weight)) is None:
        return None
    scale = input_scale(peak, format_for(job))
    if job.loader == "comfyui":
        extra = constant("input_scale", scale)
    else:
        extra = (
            constant("input_global_scale", [1 / scale])
            if job.target.name == "nvfp4"
            else constant("input_scale", [scale])
        )
    return WithExtras(form.encoder(weight), (extra,))


def _always(description: str, encoder: Encoder) -> _Form:
    return _Form(description, lambda _tensor: encoder)


def _unscaled(job: Job, _part: Part) -> _Form:
    fp8 = E5M2 if job.target.name == "fp8-e5m2" else E4M3
    return _always(f"{fp8.torch_name}, with no scales", UnscaledFp8(fp8))


def _nvfp4_description(searches: bool) -> str:
    return f"NVFP4, with the scale of each 16 {'searched by error' if searches else 'set by their largest'}"


def _for_transformers(job: Job, part: Part) -> _Form:
    name, searches = job.target.name, job.recipe.scale_search is not False
    if name == "fp8":
        return _always(f"{E4M3.torch_name}, with one scale per row", RowScaledFp8())
    if name == "mxfp8":
        return _always("MXFP8, with a scale for each 32", Mxfp8("transformers"))
    packs = not part.match.family.needs_unpacked_weights
    if name == "int8":
        return _always("int8, with one scale per row", CompressedInt8(packs and not job.recipe.calibration))
    if not packs:
        raise HubconvError(
            f"transformers cannot load {part.match.family.title} with packed weights.",
            Phrase("Use --to=fp8, int8 or mxfp8."),
        )
    # transformers ignores an expert's overall scale as it stacks them.
    return _Form(
        _nvfp4_description(searches),
        lambda tensor: Nvfp4("transformers", searches, has_overall_scale=not is_expert(tensor)),
    )


def _marked(encoder: Encoder, format: str, **settings: object) -> Encoder:
    """The marker is what makes ComfyUI apply a layer's scales."""
    marker = MemoryBlob("comfy_quant", memoryview(json.dumps({"format": format, **settings}).encode()))
    return WithExtras(encoder, (Tensor.of_file(marker),))


def _for_comfyui(job: Job, _part: Part) -> _Form:
    name, int8 = job.target.name, _marked(Int8(), "int8_tensorwise")
    if name == "int8":
        return _always("int8, with one scale per row", int8)
    if name == "int8-convrot":
        rotated = _marked(
            Int8(rotates=True), "int8_tensorwise", convrot=True, convrot_groupsize=ROTATION_GROUP
        )
        return _Form(
            "int8, with one scale per row, after a Hadamard rotation where the width divides by "
            f"{ROTATION_GROUP}",
            lambda tensor: int8 if tensor.shape[1] % ROTATION_GROUP else rotated,
        )
    if name == "mxfp8":
        return _always("MXFP8, with a scale for each 32", _marked(Mxfp8("comfyui"), "mxfp8"))
    if name == "nvfp4":
        searches = job.recipe.scale_search is not False
        return _always(_nvfp4_description(searches), _marked(Nvfp4("comfyui", searches), "nvfp4"))
    fp8 = E5M2 if name == "fp8-e5m2" else E4M3
    # With no calibrated input scale, an fp8 matmul would cast activations unscaled and could saturate.
    settings = {} if job.recipe.calibration else {"full_precision_matrix_mult": True}
    encoder = _marked(TensorScaledFp8(fp8), fp8.torch_name, **settings)
    return _always(f"{fp8.torch_name}, with one scale per tensor", encoder)
