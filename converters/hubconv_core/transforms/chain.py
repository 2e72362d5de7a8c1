"""Applies a job's transforms in order: dequantize, rename, merge, bake. No weights are read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hubconv_core.dtypes import BITS
from hubconv_core.errors import HubconvError
from hubconv_core.models.recognition import recognise
from hubconv_core.phrases import Phrase
from hubconv_core.source.lfm2_audio import is_lfm2_audio
from hubconv_core.source.model import Model, Part, refuse_quantized
from hubconv_core.source.side_files import licences_of
from hubconv_core.tensor import Checkpoint
from hubconv_core.transforms.comfy_names import (
    PREFIX,
    as_comfyui_denoiser,
    needs_renaming,
    with_sizes_in_metadata,
)
from hubconv_core.transforms.dequantize import QUANTIZATION_METADATA, dequantize
from hubconv_core.transforms.lora.adapter import Adapter
from hubconv_core.transforms.lora.baking import bake
from hubconv_core.transforms.merge import merge
from hubconv_core.transforms.renaming import to_diffusers_names
from hubconv_core.transforms.text_encoders import as_comfyui_text_encoder, is_text_encoder
from hubconv_core.transforms.views import by_new_name, stored_as

_COUNTER = "num_batches_tracked"


@dataclass(frozen=True, eq=False)
class Inputs:
    model: Model
    base: Model | None = None
    adapters: Sequence[Adapter] = ()


@dataclass(frozen=True)
class Wanted:
    """What a target needs of the tensors. Targets that want the same share one read."""

    # The stored bytes will do, if nothing else has to change them.
    as_stored: bool
    comfyui_names: bool
    comfyui_prefix: bool
    primary_only: bool
    # For GGUF: the model alone, with no prefix, under this loader's names.
    bare_for: str | None = None
    # For PNG, whose fp16 cannot hold a batch norm's count of training steps.
    without_counters: bool = False


def transform(inputs: Inputs, wanted: Wanted) -> Model:
    model = inputs.model
    parts = model.primary_parts if wanted.primary_only or inputs.base else list(model.parts)
    notes: list[str] = []
    renames = wanted.comfyui_names and any(
        needs_renaming(part) or is_text_encoder(part) or QUANTIZATION_METADATA in part.checkpoint.metadata
        for part in parts
    )
    is_gguf = any(part.weights.format == "gguf" for part in parts)
    if not wanted.as_stored or is_gguf or renames or inputs.base or inputs.adapters:
        parts = [_dequantized(part) if part.primary else part for part in parts]
    if wanted.comfyui_names or inputs.base:
        parts = [_for_comfyui(part, always=wanted.comfyui_prefix or bool(inputs.base)) for part in parts]
    if inputs.base:
        merged, report = _merged(parts, inputs.base)
        parts, notes = [merged], [report]
    if inputs.adapters:
        parts, reports = bake(parts, inputs.adapters)
        notes += reports
    if wanted.comfyui_names:
        parts = [with_sizes_in_metadata(part) for part in parts]
    if wanted.without_counters and any(name.endswith(_COUNTER) for name in parts[0].checkpoint.tensors):
        tensors = {name: t for name, t in parts[0].checkpoint.tensors.items() if not name.endswith(_COUNTER)}
        parts[0] = replace(parts[0], checkpoint=replace(parts[0].checkpoint, tensors=tensors))
        notes.append(
            f"{_COUNTER} tensors were left out. Only training uses them, and torch loads without them."
        )
    if wanted.bare_for == "llama.cpp":
        parts, reports = _for_llama_cpp(parts[0], model)
        notes += reports
    elif wanted.bare_for:
        parts = [_bare(part, wanted.bare_for) for part in parts]
    if inputs.base:
        # The result is one file under other names, which the source's configs no longer describe.
        parts = [replace(parts[0], config={}, folder="")]
        model = replace(model, is_pipeline=False, side_files=licences_of(model.side_files))
    others = [(inputs.base.name, inputs.base.side_files)] if inputs.base else []
    side_files = dict(model.side_files)
    for name, files in [*others, *((adapter.name, adapter.side_files) for adapter in inputs.adapters)]:
        for path, blob in licences_of(files).items():
            side_files[f"{re.sub(r'[^A-Za-z0-9]+', '-', name)}-{path}" if path in side_files else path] = blob
    return replace(model, side_files=side_files, parts=tuple(parts), notes=(*model.notes, *notes))


def _for_llama_cpp(part: Part, model: Model) -> tuple[list[Part], list[str]]:
    # Other targets never pay for importing gguf.
    from hubconv_core.llama_cpp.language_model import as_language_model
    from hubconv_core.llama_cpp.lfm2_audio import as_release

    if part.weights.format == "gguf":
        return [replace(part, checkpoint=replace(part.checkpoint, fields=part.weights.checkpoint.fields))], []
    refuse_quantized(part)
    if is_lfm2_audio(part.config):
        return as_release(part, model)
    converted, notes = as_language_model(part, model.side_files)
    return [converted], notes


def _bare(part: Part, loader: str) -> Part:
    match = part.match
    prefix = match.prefix or PREFIX * any(name.startswith(PREFIX) for name in part.checkpoint.tensors)
    inside = ((name, tensor) for name, tensor in part.checkpoint.tensors.items() if name.startswith(prefix))
    tensors = by_new_name((name.removeprefix(prefix), tensor) for name, tensor in inside)
    # Without a table the names stay, and diffusers converts them as it loads.
    if (
        loader == "diffusers"
        and "diffusers" not in match.loaders
        and match.family.renames
        and not needs_renaming(part)
    ):
        tensors = to_diffusers_names(tensors, match.family)
    return replace(part, checkpoint=Checkpoint(tensors, part.checkpoint.metadata))


def _dequantized(part: Part) -> Part:
    if part.weights.format == "gguf":
        tensors = part.checkpoint.tensors
        widened = {
            name: stored_as(tensor, "BF16") for name, tensor in tensors.items() if tensor.dtype not in BITS
        }
        return replace(
            part,
            checkpoint=Checkpoint({**tensors, **widened}, part.checkpoint.metadata),
            was_quantized=bool(widened),
        )
    if (checkpoint := dequantize(part.checkpoint, part.config)) is None:
        return part
    config = {key: value for key, value in part.config.items() if key != "quantization_config"}
    return replace(part, checkpoint=checkpoint, config=config, was_quantized=True)


def _for_comfyui(part: Part, *, always: bool) -> Part:
    if is_text_encoder(part):
        return as_comfyui_text_encoder(part)
    return (
        as_comfyui_denoiser(part)
        if always or (part.match.is_denoiser and "comfyui" not in part.match.loaders)
        else part
    )


def _merged(parts: Sequence[Part], base: Model) -> tuple[Part, str]:
    if len(parts) > 1 or len(base.primary_parts) > 1:
        raise HubconvError(
            Phrase("--onto merges one denoiser onto one."),
            Phrase("Choose them with --component, and with the base's URL."),
        )
    (tuned,), (old,) = parts, base.primary_parts
    if "transformers" in (tuned.library, old.library):
        raise HubconvError(
            Phrase("--onto is for a denoiser and its checkpoint, not for a transformers model."),
            "Leave it out.",
        )
    old = as_comfyui_denoiser(_dequantized(old))
    checkpoint, report = merge(tuned.checkpoint, old.checkpoint, base.name)
    match = recognise(checkpoint.tensors, {}, None if tuned.match.guessed else tuned.match.family)
    quantized = tuned.was_quantized or old.was_quantized
    return replace(tuned, checkpoint=checkpoint, match=match, was_quantized=quantized), report
