"""Calibrated weights in Model-Optimizer's layout, which SGLang, vLLM and `load_quantized` read."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hubconv_core import __version__
from hubconv_core.dtypes import Bytes
from hubconv_core.encoders.base import Encoder, WithExtras
from hubconv_core.encoders.fp8 import E4M3, TensorScaledFp8
from hubconv_core.encoders.int8 import Int8
from hubconv_core.encoders.microscaled import Nvfp4
from hubconv_core.errors import HubconvError
from hubconv_core.formats.calibration import DOWN, SMOOTHING, UP, Calibration, Format
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item, Output
from hubconv_core.source.model import Part
from hubconv_core.targets.calibrated import calibrated_parts, format_for, input_scale
from hubconv_core.targets.job import KEPT_BY_USER, Job
from hubconv_core.targets.linear import NOT_CALIBRATED
from hubconv_core.targets.packaging import Encoding, package
from hubconv_core.tensor import Computed, Reader, Tensor
from hubconv_core.transforms.views import Run, constant, covering_rows

_ALGORITHMS = {
    ("int8", "max"): "W8A8_SQ_PER_CHANNEL",
    ("int8", "smoothquant"): "W8A8_SQ_PER_CHANNEL",
    ("fp8", "max"): "FP8",
    ("fp4", "max"): "NVFP4",
    ("fp4", "svdquant"): "NVFP4_SVD",
}


def plan(job: Job, calibration: Calibration) -> Output:
    format, algorithm = format_for(job), calibration.record.algorithm
    components = {part.weights: name for part, name in calibrated_parts(job.model, calibration).items()}
    layers = {
        weights: calibration.record.components[name].layers.values() for weights, name in components.items()
    }
    has_linears = {weights for weights, own in layers.items() if any(len(layer.shape) == 2 for layer in own)}
    if not has_linears:
        raise HubconvError(
            "Only convolutions were calibrated, and this layout holds Linear layers alone.",
            "Use the checkpoint or ONNX export.",
        )
    notes = [
        f"{part.folder} was not calibrated, and is copied."
        for part in job.model.primary_parts
        if part.weights not in components
    ]
    if any(len(layer.shape) > 2 for own in layers.values() for layer in own):
        notes.append(
            "This layout holds no quantized convolutions, so they stay in full precision. The evidence had "
            "them quantized."
        )
    if (format, algorithm) not in _ALGORITHMS:
        notes.append(
            f"Model-Optimizer has no {format} with {algorithm}, so only hubconv.load_quantized reads this."
        )
    if algorithm != "max":
        notes.append(
            "The weight error is of the smoothed weights"
            + ", less their low-rank part" * (algorithm == "svdquant")
            + "."
        )
    job = replace(
        job,
        model=replace(
            job.model,
            parts=tuple(replace(part, primary=part.weights in has_linears) for part in job.model.parts),
        ),
    )

    def encode(part: Part) -> Encoding:
        items = _items(job, part, calibration, components[part.weights])
        return Encoding(
            items, {**part.config, "quantization_config": _config(items, format, calibration)}, notes
        )

    return package(
        job,
        encode,
        f"Linear weights and inputs in {job.target.name}, calibrated with {algorithm}, in Model-Optimizer's "
        "layout",
    )


def _items(job: Job, part: Part, calibration: Calibration, component: str) -> list[Item]:
    format, record = format_for(job), calibration.record
    encoders: dict[Format, Encoder] = {
        "int8": Int8(scale_is_column=False),
        "fp8": TensorScaledFp8(E4M3),
        "fp4": Nvfp4("modelopt", bool(job.recipe.scale_search), record.block_size),
    }
    items = [
        Item(constant(name, peak), kept="attention scale")
        for name, peak in record.components[component].attention.items()
    ]
    groups: dict[str, list[Item]] = defaultdict(list)
    for tensor, keep in job.tensors(part):
        name = tensor.name.removesuffix(".weight")
        layer = (
            record.components[component].layers.get(name)
            if name != tensor.name and len(tensor.shape) == 2
            else None
        )
        if keep or not layer:
            items.append(Item(tensor, kept=KEPT_BY_USER if keep else NOT_CALIBRATED))
        elif reason := encoders[format].misfit(tensor):
            items.append(Item(tensor, kept=reason))
        else:
            corrections = calibration.corrections(component, name)
            extras = (
                constant("input_scale", input_scale(layer.input_peak, format)),
                *(replace(t, name=kind) for kind, t in corrections.items()),
            )
            weight = replace(tensor, computed=_Residual(tensor, corrections)) if corrections else tensor
            groups[layer.group].append(Item(weight, WithExtras(encoders[format], extras)))
    if not groups:
        raise HubconvError(
            f"No calibrated layer of {part.weights.label} is left to quantize.",
            Phrase("Narrow --keep, or calibrate for {}.", format),
        )
    if format != "fp4":
        return items + [item for group in groups.values() for item in group]
    return items + [
        replace(item, scale_group=tuple(each.tensor for each in group))
        for group in groups.values()
        for item in group
    ]


class _Residual(Computed):
    """What is left to quantize: the weight over its smoothing, less the low-rank part."""

    dtype = "F32"

    def __init__(self, weight: Tensor, corrections: Mapping[str, Tensor]) -> None:
        self._weight, self._corrections = weight, corrections
        self.wholes = tuple(corrections.values())

    def settings(self) -> Sequence[object]:
        return "residual", self._weight, list(self._corrections.items())

    def inputs(self, elements: range) -> Iterator[Run]:
        yield self._weight, elements

    def read(self, reader: Reader, elements: range) -> Bytes:
        given = {
            kind: reader.whole_values(tensor).reshape(tensor.shape)
            for kind, tensor in self._corrections.items()
        }
        rows, _ = covering_rows(elements, self._weight.shape[1])
        with np.errstate(all="ignore"):
            values = self._weight.values(reader, elements).reshape(len(rows), -1) / given.get(SMOOTHING, 1)
            if UP in given:
                values -= given[UP][rows.start : rows.stop] @ given[DOWN]
        return np.ravel(values).view(np.uint8)


def _config(items: Sequence[Item], format: Format, calibration: Calibration) -> dict[str, Any]:
    algorithm = calibration.record.algorithm
    kept = [
        item.tensor.name
        for item in items
        if item.kept and len(item.tensor.shape) > 1 and item.tensor.name.endswith(".weight")
    ]
    # A tied head has no tensor of its own.
    ignored = {name.removesuffix(".weight") for name in kept} | (
        {"lm_head"} if any("embed_tokens" in name for name in kept) else set()
    )
    config: dict[str, Any] = {
        "quant_method": "modelopt",
        # Under a known name, other loaders would ignore the extra tensors.
        "quant_algo": _ALGORITHMS.get((format, algorithm), f"HUBCONV_{format}_{algorithm}".upper()),
        "producer": {"name": "hubconv", "version": __version__},
        "ignore": sorted(ignored),
    }
    if format == "int8":
        return config
    blocks = {"group_size": calibration.record.block_size} if format == "fp4" else {}
    scheme = {"dynamic": False, "num_bits": 4 if blocks else 8, "type": "float", **blocks}
    group: dict[str, Any] = {"weights": scheme, "input_activations": scheme, "targets": ["Linear"]}
    if ranks := [spec.shape[0] for item in items for spec in item.specs if spec.name.endswith(DOWN)]:
        group |= {"lora_rank": ranks[0], "pre_quant_scale": True, "has_zero_point": False}
    return config | blocks | {"config_groups": {"group_0": group}}
