"""Converts one tiny denoiser for diffusers, loads the result by the code on its card, and runs it."""

import contextlib
import copy
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor

import hubconv
from benchmarks.census.denoiser_configs import class_named, tiny_config
from benchmarks.census.denoiser_inputs import Inputs, candidate_inputs
from benchmarks.census.judging import Outcome, Verdict, is_close

# The most that any one tensor may be off after loading. In fp8, layerwise casting also rounds small biases.
TOLERANCES = {"fp8": 0.07, "gguf:q8_0": 0.015}
# Both sides compute in bf16 with the same values, but not always by the same kernels.
_OUTPUT_TOLERANCE = 0.01


@dataclass(frozen=True)
class Subject:
    """A tiny model as diffusers loads it in bf16 from `folder`, with inputs if any were found."""

    model: Any
    folder: Path
    inputs: Inputs | None


def judge_class(class_name: str) -> dict[str, Verdict]:
    with tempfile.TemporaryDirectory() as folder:
        subject = saved_denoiser(class_name, Path(folder, "source"))
        return {target: judge_denoiser(subject, target) for target in TOLERANCES}


def saved_denoiser(class_name: str, folder: Path, **settings: object) -> Subject:
    torch.manual_seed(0)
    kind = class_named(class_name)
    model = kind.from_config(tiny_config(class_name) | settings)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Layers that start as zeros or ones would hide a fault.
            is_gain = weight.ndim == 1 and name.endswith("weight")
            weight.normal_(mean=1 if is_gain else 0, std=0.1)
    model.save_pretrained(folder)
    model = kind.from_pretrained(folder, dtype=torch.bfloat16)
    return Subject(model, folder, next((each for each in candidate_inputs(model) if runs(model, each)), None))


def judge_denoiser(subject: Subject, target: str) -> Verdict:
    output = subject.folder.with_name(target.partition(":")[0])
    try:
        converting = hubconv.convert(
            subject.folder, target, loader="diffusers", output=output, overwrite=True
        )
    except hubconv.HubconvError as refusal:
        return Verdict(Outcome.REFUSED, str(refusal))
    (result,) = converting.outputs
    converted = sum(group.source_bytes for group in result.converted)
    share = converted / (converted + sum(group.source_bytes for group in result.kept))
    try:
        fault = _fault(subject, _loaded_by_its_card(output, subject.folder), TOLERANCES[target])
    except Exception as error:
        fault = f"diffusers fails: {error!r}"
    outcome = Outcome.WRONG if fault else Outcome.RIGHT
    return Verdict(outcome, fault[:300], share, was_run=subject.inputs is not None)


def _loaded_by_its_card(output: Path, source: Path) -> Any:
    card = (output / "README.md").read_text()
    code = re.findall(r"```python\n(.*?)```", card, re.DOTALL)[0]
    scope: dict[str, Any] = {}
    with contextlib.chdir(output):
        exec(code.replace(f"path/to/{source.name}", str(Path("..", source.name))), scope)
    return scope["model"]


def _fault(subject: Subject, loaded: Any, tolerance: float) -> str:
    """Compares each loaded tensor with the source's, and the output with that of the source given them."""
    weights = {name: dequantize_gguf_tensor(each) for name, each in loaded.state_dict(keep_vars=True).items()}
    for name, expected in subject.model.state_dict().items():
        if weights[name].is_meta or not is_close(
            weights[name].detach().to(expected.dtype), expected, tolerance
        ):
            return f"{name} is loaded with other values"
    if subject.inputs is None:
        return ""
    twin = copy.deepcopy(subject.model)
    twin.load_state_dict(weights)
    pairs = zip(_outputs(loaded, subject.inputs), _outputs(twin, subject.inputs), strict=True)
    return "" if all(is_close(*pair, _OUTPUT_TOLERANCE) for pair in pairs) else "It computes otherwise"


def runs(model: torch.nn.Module, inputs: Inputs) -> bool:
    try:
        outputs = _outputs(model, inputs)
    except Exception:
        return False
    return bool(outputs) and all(each.isfinite().all() and each.any() for each in outputs)


@torch.no_grad()
def _outputs(model: torch.nn.Module, inputs: Inputs) -> list[torch.Tensor]:
    # Some models change their inputs, and some draw random numbers.
    torch.manual_seed(0)
    return list(_tensors_in(model(**copy.deepcopy(inputs))))


def _tensors_in(result: object) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, Mapping | list | tuple):
        for each in result.values() if isinstance(result, Mapping) else result:
            yield from _tensors_in(each)
