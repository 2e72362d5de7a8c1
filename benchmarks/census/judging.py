"""Converts one tiny model to each target, and has transformers load and run the result."""

import inspect
import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers

import hubconv
from benchmarks.census.tiny_configs import classes_of, new_model, proportionate_config, wide_config

# The most that any one tensor may be off after loading. A scale that is lost or misplaced gives far more.
TOLERANCES = {
    "fp8": 0.05,
    "fp8-block": 0.05,
    "int8": 0.02,
    "w8a8": 0.02,
    "mxfp8": 0.05,
    "w4a16": 0.15,
    "nvfp4": 0.15,
    "fp8-plain": 0.15,
    "bf16": 0.005,
}
SCALED_TARGETS = ("fp8", "fp8-block", "int8", "w8a8", "mxfp8", "w4a16", "nvfp4")
# The smallest models fit no block of these, so they are judged on models with several blocks to a matrix.
WIDE_TARGETS = ("fp8-block",)
_TOKENS = torch.arange(3, 27).reshape(2, 12)


class Outcome(StrEnum):
    RIGHT = "right"
    REFUSED = "refused"
    WRONG = "wrong"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    # The refusal, or what was wrong.
    reason: str = ""
    # The share of the source's bytes that were converted.
    share: float = 0.0
    # Whether the model's outputs were compared too, and not only its loaded weights.
    was_run: bool = False
    is_unscaled: bool = False


@dataclass(frozen=True)
class Subject:
    """A tiny model, saved in `folder`, with inputs that it runs on if any were found."""

    model: transformers.PreTrainedModel
    folder: Path
    inputs: Mapping[str, torch.Tensor] | None


def judge_type(model_type: str, targets: Sequence[str] = tuple(TOLERANCES)) -> dict[str, Verdict] | None:
    """Gives None for a type that does not build at a tiny size, or that transformers cannot load again."""
    with tempfile.TemporaryDirectory() as folder:
        subject = saved_subject(model_type, Path(folder, "source"))
        if subject is None:
            return None
        wide = subject
        if set(targets) & set(WIDE_TARGETS):
            wide = _wide_subject(model_type, Path(folder, "wide")) or subject
        return {target: judge(wide if target in WIDE_TARGETS else subject, target) for target in targets}


def _wide_subject(model_type: str, folder: Path) -> Subject | None:
    try:
        return saved_subject(model_type, folder, is_wide=True)
    except Exception:
        # Some types build with these widths, and then fail to initialize or to save.
        return None


def saved_subject(
    model_type: str, folder: Path, class_name: str = "", *, is_wide: bool = False, **saving: bool
) -> Subject | None:
    config = wide_config(model_type) if is_wide else proportionate_config(model_type)
    if config is None:
        return None
    torch.manual_seed(0)
    model = new_model(class_name or classes_of(model_type)[0], config, "cpu")
    with torch.no_grad():
        for weight in model.parameters():
            # Some matrices start as zeros, which would hide a lost scale.
            if weight.ndim > 1 and weight.is_floating_point() and not 0.01 < weight.std() < 2:
                weight.normal_(std=0.05)
    model.save_pretrained(folder, **saving)
    reloaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    if report["missing_keys"] or report["mismatched_keys"]:
        return None
    return Subject(
        reloaded, folder, next((each for each in _inputs(reloaded) if _runs(reloaded, each)), None)
    )


def judge(subject: Subject, target: str, **options: Any) -> Verdict:
    output = subject.folder.with_name(target)
    try:
        (result,) = hubconv.convert(subject.folder, target, output=output, overwrite=True, **options).outputs
    except hubconv.HubconvError as refusal:
        return Verdict(Outcome.REFUSED, str(refusal))
    converted = sum(group.source_bytes for group in result.converted)
    share = converted / (converted + sum(group.source_bytes for group in result.kept))
    is_unscaled = (
        target in SCALED_TARGETS and "quantization_config" not in (output / "config.json").read_text()
    )
    try:
        fault = _fault(subject, output, TOLERANCES["fp8-plain" if is_unscaled else target])
    except Exception as error:
        fault = f"transformers fails: {error!r}"
    outcome = Outcome.WRONG if fault else Outcome.RIGHT
    return Verdict(outcome, fault[:300], share, was_run=subject.inputs is not None, is_unscaled=is_unscaled)


@torch.no_grad()
def _fault(subject: Subject, output: Path, tolerance: float) -> str:
    """Compares each loaded tensor with the source's, and the output with that of the source given them."""
    loaded, report = type(subject.model).from_pretrained(output, output_loading_info=True)
    if any(report.values()):
        return f"The loader reports {json.dumps(report, default=sorted)}"
    twin = type(subject.model).from_pretrained(subject.folder, dtype=loaded.config.dtype)
    weights = _plain_weights(loaded, twin)
    if odd := [name for name, each in twin.state_dict().items() if weights[name].dtype != each.dtype]:
        return f"{odd[0]} is loaded as {weights[odd[0]].dtype} in a model of {loaded.config.dtype}"
    for name, expected in subject.model.state_dict().items():
        if not is_close(weights[name], expected, tolerance):
            return f"{name} is loaded with other values"
    if subject.inputs is None:
        return ""
    twin.load_state_dict(weights)
    for model in (loaded, twin):
        # transformers forbids its own `float` on a quantized model.
        torch.nn.Module.float(model)
    pairs = zip(_outputs(loaded, subject.inputs), _outputs(twin, subject.inputs), strict=True)
    return (
        "" if all(is_close(found, expected, 1e-3) for found, expected in pairs) else "It computes otherwise"
    )


def _plain_weights(loaded: torch.nn.Module, original: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Gives the loaded weights under the original's names. A quantized Llama 4 has its experts apart."""
    weights = loaded.state_dict()
    for name in original.state_dict().keys() - weights.keys():
        path, _, kind = name.rpartition(".")
        pieces = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        matrices = [
            [getattr(expert, piece).weight for piece in pieces] for expert in loaded.get_submodule(path)
        ]
        weights[name] = torch.stack([torch.cat(each).T for each in matrices])
    return {name: weights[name] for name in original.state_dict()}


def is_close(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    is_finite = expected.isfinite()
    if not found.is_floating_point() or not is_finite.any():
        return torch.equal(found.to(expected.dtype), expected)
    difference = (found.double() - expected.double())[is_finite].norm()
    return bool(difference <= tolerance * expected.double()[is_finite].norm())


def _inputs(model: transformers.PreTrainedModel) -> list[dict[str, torch.Tensor]]:
    """Lists inputs to try, those that reach the most layers first."""
    config = model.config
    accepted = inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    side = getattr(vision, "image_size", None) or 64
    sides = tuple(side)[-2:] if isinstance(side, list | tuple) else (side, side)
    text = {"input_ids": _TOKENS, "attention_mask": torch.ones_like(_TOKENS)}
    firsts = [text]
    if "pixel_values" in accepted and isinstance(sides[0], int) and sides[0] <= 640:
        picture = {"pixel_values": torch.randn(2, 3, *sides)}
        firsts = [text | picture, text, picture, {"pixel_values": torch.randn(2, 3, 256, 256)}]
    if "input_values" in accepted:
        firsts += [{"input_values": torch.randn(2, 4000)}, {"input_values": torch.randn(2, 1, 4000)}]
    if "input_features" in accepted:
        audio = getattr(config, "encoder_config", None) or config
        bins = getattr(audio, "num_mel_bins", None) or getattr(audio, "input_feat_per_channel", 80)
        frames = 2 * getattr(audio, "max_source_positions", 32)
        firsts += [
            {"input_features": torch.randn(2, bins, frames)},
            {"input_features": torch.randn(2, 64, bins)},
        ]
    second = {"decoder_input_ids": _TOKENS} if "decoder_input_ids" in accepted else {}
    return [first | second for first in firsts if first.keys() - {"attention_mask"} <= accepted.keys()]


def _runs(model: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> bool:
    try:
        outputs = _outputs(model, inputs)
    except Exception:
        return False
    return bool(outputs) and not any(each.isnan().any() for each in outputs)


@torch.no_grad()
def _outputs(model: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    # Some models draw random numbers even when they are evaluated.
    torch.manual_seed(0)
    result = model(**inputs)
    values = result.values() if isinstance(result, Mapping) else result
    return list(islice((each for each in values if isinstance(each, torch.Tensor)), 3))
