"""FP8, INT8, NVFP4 and MXFP8 for Linear weights, with scales exactly where the loader applies them."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from hubconv_core.encoders.base import Encoder, Marked
from hubconv_core.encoders.fp8 import E4M3, E5M2, RowScaledFp8, TensorScaledFp8, UnscaledFp8
from hubconv_core.encoders.int8 import ROTATION_GROUP, CompressedInt8, Int8
from hubconv_core.encoders.microscaled import Mxfp8, Nvfp4
from hubconv_core.errors import HubconvError
from hubconv_core.plan import Output
from hubconv_core.source.model import Part
from hubconv_core.targets.compressed_tensors import is_expert, loader_notes, quantized_config
from hubconv_core.targets.job import Job
from hubconv_core.targets.linear import quantize_linears, sharing_scales
from hubconv_core.targets.packaging import Encoding, package
from hubconv_core.tensor import Spec


@dataclass(frozen=True)
class _Form:
    description: str
    encoder: Callable[[Spec], Encoder]


def plan(job: Job) -> Output:
    if job.loader == "transformers" and job.recipe.file_name:
        raise HubconvError(
            "transformers applies scales only when config.json says so, and computes garbage from "
            "the weights file alone. Give a folder to --output."
        )
    choose = {"transformers": _for_transformers, "comfyui": _for_comfyui}.get(job.loader, _unscaled)

    def encode(part: Part) -> Encoding:
        items = quantize_linears(job, part, choose(job, part).encoder)
        notes = ["The model was not recognised, so generic rules chose the layers."] * part.match.guessed
        if job.loader != "transformers":
            return Encoding(items, notes=notes)
        return Encoding(
            sharing_scales(items),
            quantized_config(part, items, job.target.name),
            notes + loader_notes(items, job.target.name),
        )

    description = choose(job, job.model.primary_parts[0]).description
    return package(
        job,
        encode,
        f"Linear weights in {description}" + " (compressed-tensors)" * (job.loader == "transformers"),
    )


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
        return _always("int8, with one scale per row", CompressedInt8(packs))
    if not packs:
        raise HubconvError(
            f"transformers cannot load {part.match.family.title} with packed weights. Use --to fp8, int8 or "
            "mxfp8."
        )
    # transformers ignores an expert's overall scale as it stacks them.
    return _Form(
        _nvfp4_description(searches),
        lambda tensor: Nvfp4("transformers", searches, has_overall_scale=not is_expert(tensor)),
    )


def _marked(encoder: Encoder, format: str, **settings: object) -> Marked:
    return Marked(encoder, json.dumps({"format": format, **settings}).encode())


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
    encoder = _marked(TensorScaledFp8(fp8), fp8.torch_name, full_precision_matrix_mult=True)
    return _always(f"{fp8.torch_name}, with one scale per tensor", encoder)
