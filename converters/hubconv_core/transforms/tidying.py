"""Undoes what training and earlier tools leave in a model, and finds the blueprint that fits it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.models.blueprint import Blueprint
from hubconv_core.models.comparison import stray_prefix
from hubconv_core.models.recognition import recognise
from hubconv_core.source.model import (
    Model,
    Part,
    quantization_settings,
    sign_of_quantization,
    without_quantization_settings,
)
from hubconv_core.tensor import Spec
from hubconv_core.tensor_views import by_new_name

# Has the installed library draw the blueprint for a config and its tensors, if it can.
AskLibrary = Callable[[Mapping[str, Any], Mapping[str, Spec]], Blueprint | None]

# torch.compile, FSDP, activation checkpointing, Lightning and PEFT put these anywhere in a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module|base_layer)\."
)
# DistributedDataParallel and PEFT put these in front.
_OUTER_WRAPPERS = ("module.", "base_model.model.")
# These only say how weights are stored. Others, such as BitNet's, change what full-precision weights compute.
_STORAGE_METHODS = {
    "auto-round",
    "awq",
    "bitsandbytes",
    "compressed-tensors",
    "eetq",
    "fbgemm_fp8",
    "fp8",
    "gptq",
    "hqq",
    "modelopt",
    "mxfp4",
    "quanto",
    "torchao",
}
_QUANTIZER_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json", "recipe.yaml")


def tidied(model: Model) -> Model:
    notes: list[str] = []
    parts = []
    for part in model.parts:
        if part.primary and part.is_transformers:
            part = _without_stale_settings(_unwrapped(part, notes), notes)
        elif part.primary and part.is_diffusers and part.match.blueprint:
            part = _unwrapped_denoiser(part, notes)
        parts.append(part)
    return model.with_parts(parts, *notes)


def without_quantizer_files(model: Model) -> Model:
    """Drops the files that describe a quantization, if the weights no longer have one."""
    part = model.primary_parts[0]
    if model.side_files.keys().isdisjoint(_QUANTIZER_FILES) or part.sign_of_quantization:
        return model
    if not part.was_quantized and not quantization_settings(part.weights.config):
        return model
    kept = {path: blob for path, blob in model.side_files.items() if path not in _QUANTIZER_FILES}
    return replace(model, side_files=kept)


def with_fitting_blueprints(model: Model, ask: AskLibrary) -> Model:
    """Asks the installed library about each model that the catalogue lacks or does not explain."""
    notes: list[str] = []
    parts = []
    for part in model.parts:
        if part.primary and part.is_transformers and _needs_a_look(part):
            part = _without_stray_prefix(_looked_at(part, ask), notes)
        elif part.primary and part.is_diffusers and _denoiser_needs_a_look(part):
            part = _denoiser_looked_at(part, ask)
        parts.append(part)
    return model.with_parts(parts, *notes)


def as_diffusers_loads(part: Part) -> Part:
    """Leaves a denoiser with just its class's own names.

    Given any other, `from_single_file` takes the whole file for the original layout, and converts it.
    """
    if not part.denoiser_fit or not part.is_diffusers:
        return part
    tensors = part.checkpoint.tensors
    names = part.denoiser_fit.loaded_names()
    if list(names.values()) == list(tensors):
        return part
    return part.with_tensors(by_new_name((loaded, tensors[name]) for name, loaded in names.items()))


def _unwrapped(part: Part, notes: list[str]) -> Part:
    found = sorted(set(_WRAPPERS.findall("\0.".join(part.checkpoint.tensors))))
    if found:
        part = _renamed(part, lambda name: _WRAPPERS.sub("", name))
        notes.append(_removal_note(" and ".join(found)))
    for prefix in _OUTER_WRAPPERS:
        part = _without_prefix(part, prefix, notes)
    return _without_stray_prefix(part, notes)


def _unwrapped_denoiser(part: Part, notes: list[str]) -> Part:
    # Scales that the header lists under the old names would be lost.
    if part.sign_of_quantization:
        return part
    unwrapped = _unwrapped(part, notes)
    if unwrapped is part:
        return part
    # The wrapper may have hidden its family.
    return replace(unwrapped, match=recognise(unwrapped.checkpoint.tensors, part.config))


def _without_stray_prefix(part: Part, notes: list[str]) -> Part:
    # The repo's own class may have any attribute there.
    if not part.placement or part.has_own_code:
        return part
    return _without_prefix(part, stray_prefix(part.placement), notes)


def _without_prefix(part: Part, prefix: str, notes: list[str]) -> Part:
    names = part.checkpoint.tensors
    if not prefix or not names or not all(name.startswith(prefix) for name in names):
        return part
    notes.append(_removal_note(prefix))
    return _renamed(part, lambda name: name.removeprefix(prefix))


def _renamed(part: Part, rename: Callable[[str], str]) -> Part:
    return part.with_tensors(
        by_new_name((rename(name), each) for name, each in part.checkpoint.tensors.items())
    )


def _removal_note(wrapper: str) -> str:
    return f"A training wrapper had left {wrapper[:200]} in the tensors' names. It was removed."


def _without_stale_settings(part: Part, notes: list[str]) -> Part:
    settings = quantization_settings(part.config)
    # The first configs for bitsandbytes name no method.
    unnamed = "bitsandbytes" if settings.keys() & {"load_in_4bit", "load_in_8bit"} else ""
    method = str(settings.get("quant_method", unnamed)).lower()
    if method not in _STORAGE_METHODS or settings.get("transform_config"):
        return part
    matrices = (each for each in part.checkpoint.tensors.values() if len(each.shape) in (2, 3))
    has_codes = any(each.dtype not in (*FULL_PRECISION, "I64", "BOOL") for each in matrices)
    if has_codes or sign_of_quantization(part.checkpoint, {}):
        return part
    notes.append("config.json has a quantization_config, but no tensor is quantized, so it was left out.")
    return replace(part, config=without_quantization_settings(part.config))


def _needs_a_look(part: Part) -> bool:
    if part.sign_of_quantization:
        return False
    if not part.placement:
        # It has no blueprint because the catalogue lacks its type, unless the user chose a family.
        return part.match.guessed
    tensors = part.checkpoint.tensors
    unplaced = sum(tensors[name].size for name in part.placement.unplaced if len(tensors[name].shape) == 2)
    return part.differences.are_faults or 4 * unplaced > part.weights.size


def _looked_at(part: Part, ask: AskLibrary) -> Part:
    exact = ask(part.config, part.checkpoint.tensors)
    known = part.match.blueprint
    if exact is None:
        return part
    if known is None:
        return replace(part, match=part.match.with_blueprint(exact))
    exact = replace(exact, failing_targets=(*exact.failing_targets, *known.failing_targets))
    looked_at = replace(part, match=part.match.with_blueprint(exact))
    # A fault is left for the catalogue to report, since it can name the setting behind it.
    return part if looked_at.differences.are_faults else looked_at


def _denoiser_needs_a_look(part: Part) -> bool:
    if part.sign_of_quantization:
        return False
    fit = part.denoiser_fit
    if not fit:
        return part.match.guessed
    if not fit.was_saved_by_diffusers:
        return False
    return fit.differences.are_faults or (part.match.guessed and fit.unplaced_share > 0.25)


def _denoiser_looked_at(part: Part, ask: AskLibrary) -> Part:
    exact = ask(part.config, part.checkpoint.tensors)
    if exact is None:
        return part
    looked_at = replace(part, match=part.match.with_denoiser_blueprint(exact))
    fits = (part.denoiser_fit, looked_at.denoiser_fit)
    # A fault that both are sure of is left for the catalogue to report, which names the setting behind it.
    return part if all(fit and fit.is_sure_of_faults for fit in fits) else looked_at
