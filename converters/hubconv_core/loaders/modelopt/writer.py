"""Calibrated weights in the layout that `export_hf_checkpoint` of Model-Optimizer 0.49 writes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hubconv_core import __version__
from hubconv_core.dtypes import Bytes
from hubconv_core.encoder import Encoder, WithExtras
from hubconv_core.errors import HubconvError
from hubconv_core.formats.calibration_file import (
    DOWN,
    SMOOTHING,
    UP,
    Calibration,
    Component,
    read_calibration,
)
from hubconv_core.loaders.compressed_tensors.vllm_reader import VLLM_READER
from hubconv_core.loaders.modelopt.in_vllm import vllm_reads
from hubconv_core.loaders.stored import QUANTIZATION_CONFIG
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item, Output
from hubconv_core.schemes.fp8 import TensorScaledFp8
from hubconv_core.schemes.int8 import Int8
from hubconv_core.schemes.microscaled import Dialect
from hubconv_core.schemes.nvfp4 import Nvfp4
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import FP8, INT8, NVFP4
from hubconv_core.tensor import Computed, Reader, Tensor
from hubconv_core.tensor_views import Run, constant, covering_rows
from hubconv_core.transforms.dequantize import MODEL_OPTIMIZER_METHOD
from hubconv_core.writers.base import Candidate
from hubconv_core.writers.common import check_config_is_written
from hubconv_core.writers.input_scales import calibrated_parts, calibration_format, input_scale, with_evidence
from hubconv_core.writers.linear import NOT_CALIBRATED
from hubconv_core.writers.order import Order
from hubconv_core.writers.safetensors import SafetensorsWriter

_DIALECT = Dialect(label="modelopt")


@dataclass(frozen=True)
class Storage:
    """How Model-Optimizer stores one scheme."""

    encoder: Callable[[Order, Calibration], Encoder]
    # The config's `quant_algo` for each of hubconv's algorithms that Model-Optimizer has.
    algorithms: Mapping[str, str]
    # Every `quant_algo` for this scheme, hubconv's own too, holds one of these.
    words: tuple[str, ...]
    # The config describes a float's bits in a group of its own, and has no such group for integers.
    float_bits: int | None = None


def _nvfp4(order: Order, calibration: Calibration) -> Encoder:
    return Nvfp4(
        dialect=_DIALECT, searches=bool(order.recipe.scale_search), block=calibration.record.block_size
    )


STORAGES = {
    FP8: Storage(lambda *_: TensorScaledFp8(FP8.dtype), {"max": "FP8"}, ("FP8",), float_bits=8),
    INT8: Storage(
        lambda *_: Int8(scale_is_column=False),
        {"max": "W8A8_SQ_PER_CHANNEL", "smoothquant": "W8A8_SQ_PER_CHANNEL"},
        ("W8A8", "INT8"),
    ),
    NVFP4: Storage(_nvfp4, {"max": "NVFP4", "svdquant": "NVFP4_SVD"}, ("FP4",), float_bits=4),
}


class ModelOptWriter(SafetensorsWriter):
    """Quantizes the Linear layers that the calibration lists, in whichever parts they are."""

    def __init__(self, order: Order) -> None:
        check_config_is_written(order)
        if not order.recipe.calibration:
            raise HubconvError(
                "modelopt needs input scales.",
                Phrase("Run `hubconv calibrate`, and give its file to --calibration."),
            )
        self._calibration = read_calibration(order.recipe.calibration)
        self._record = self._calibration.record
        self._names = {
            part.weights: name for part, name in calibrated_parts(order.model, self._calibration).items()
        }
        self._uncalibrated = [part for part in order.model.primary_parts if part.weights not in self._names]
        parts = [replace(part, primary=self._has_linear_layers(part)) for part in order.model.parts]
        if not any(part.primary for part in parts):
            raise HubconvError(
                "Only convolutions were calibrated, and this layout holds Linear layers alone.",
                "Use the checkpoint or ONNX export.",
            )
        super().__init__(replace(order, model=order.model.with_parts(parts)))
        self._storage = STORAGES[order.scheme]
        self._encoder = self._storage.encoder(order, self._calibration)

    @property
    def description(self) -> str:
        return (
            f"Linear weights and inputs in {self.order.target.name}, calibrated with "
            f"{self._record.algorithm}, in Model-Optimizer's layout"
        )

    def candidates(self, part: Part) -> Iterable[Candidate]:
        for tensor in self.order.tensors(part):
            is_matrix = tensor.name.endswith(".weight") and len(tensor.shape) == 2
            if is_matrix and _layer_name(tensor) in self._component(part).layers:
                yield Candidate(tensor, self._encoder.misfit(tensor))
            else:
                yield Candidate(tensor, NOT_CALIBRATED)

    def item_for(self, part: Part, tensor: Tensor) -> Item:
        name = _layer_name(tensor)
        scale = input_scale(self._component(part).layers[name].input_peak, self.order.scheme)
        corrections = self._calibration.corrections(self._names[part.weights], name)
        extras = (
            constant("input_scale", scale),
            *(replace(each, name=kind) for kind, each in corrections.items()),
        )
        weight = replace(tensor, computed=_Residual(tensor, corrections)) if corrections else tensor
        return Item(weight, WithExtras(self._encoder, extras))

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        component = self._component(part)
        items = [
            Item(constant(name, peak), kept="attention scale") for name, peak in component.attention.items()
        ]
        groups: dict[str, list[Item]] = defaultdict(list)
        for item in super().assign(part, candidates):
            if item.kept:
                items.append(item)
            else:
                groups[component.layers[_layer_name(item.tensor)].group].append(item)
        if not groups:
            raise HubconvError(
                f"No calibrated layer of {part.weights.label} is left to quantize.",
                Phrase("Narrow --keep, or calibrate for {}.", calibration_format(self.order.scheme)),
            )
        for group in groups.values():
            # Layers that a loader fuses share the overall scale above their blocks' own.
            shared = tuple(item.tensor for item in group) if self._has_blocks else ()
            items += [replace(item, scale_group=shared) for item in group]
        return items

    def config_for(self, part: Part, items: Sequence[Item]) -> Mapping[str, Any]:
        algorithm = self._record.algorithm
        # Under a known name, other loaders would ignore the extra tensors.
        own_name = f"HUBCONV_{calibration_format(self.order.scheme)}_{algorithm}".upper()
        settings: dict[str, Any] = {
            "quant_method": MODEL_OPTIMIZER_METHOD,
            "quant_algo": self._storage.algorithms.get(algorithm, own_name),
            "producer": {"name": "hubconv", "version": __version__},
            "ignore": _ignored_layers(items),
        }
        if self._storage.float_bits:
            blocks = {"group_size": self._record.block_size} if self._has_blocks else {}
            numbers = {"dynamic": False, "num_bits": self._storage.float_bits, "type": "float", **blocks}
            group: dict[str, Any] = {"weights": numbers, "input_activations": numbers, "targets": ["Linear"]}
            if ranks := [spec.shape[0] for item in items for spec in item.specs if spec.name.endswith(DOWN)]:
                group |= {"lora_rank": ranks[0], "pre_quant_scale": True, "has_zero_point": False}
            settings |= {**blocks, "config_groups": {"group_0": group}}
        return {**part.config, QUANTIZATION_CONFIG: settings}

    def notes_for(self, part: Part, items: Sequence[Item]) -> list[str]:
        algorithm = self._record.algorithm
        notes = [f"{other.folder} was not calibrated, and is copied." for other in self._uncalibrated]
        layers = (
            layer for name in self._names.values() for layer in self._record.components[name].layers.values()
        )
        if any(len(layer.shape) > 2 for layer in layers):
            notes.append(
                "This layout holds no quantized convolutions, so they stay in full precision. The "
                "evidence had them quantized."
            )
        if algorithm not in self._storage.algorithms:
            format = calibration_format(self.order.scheme)
            notes.append(
                f"Model-Optimizer has no {format} with {algorithm}, so only hubconv.load_quantized reads "
                "this."
            )
        if algorithm == "smoothquant":
            notes.append("The weight error is of the smoothed weights.")
        if algorithm == "svdquant":
            notes.append("The weight error is of the smoothed weights, less their low-rank part.")
        return notes

    def package(self, assigned: Mapping[Part, Sequence[Item]]) -> Output:
        output = with_evidence(super().package(assigned), self.order, self._calibration)
        part, items = next(iter(assigned.items()))
        if vllm_reads(part, items, self.config_for(part, items)[QUANTIZATION_CONFIG]):
            return replace(output, hints=replace(output.hints, also_read_by=(VLLM_READER.loader,)))
        return output

    @property
    def _has_blocks(self) -> bool:
        return self.order.scheme.block > 1

    def _component(self, part: Part) -> Component:
        return self._record.components[self._names[part.weights]]

    def _has_linear_layers(self, part: Part) -> bool:
        if part.weights not in self._names:
            return False
        return any(len(layer.shape) == 2 for layer in self._component(part).layers.values())


def _layer_name(weight: Tensor) -> str:
    return weight.name.removesuffix(".weight")


def _ignored_layers(items: Sequence[Item]) -> list[str]:
    kept = (item.tensor for item in items if item.kept)
    names = {
        _layer_name(tensor) for tensor in kept if len(tensor.shape) > 1 and tensor.name.endswith(".weight")
    }
    if any("embed_tokens" in name for name in names):
        # A tied head has no tensor of its own.
        names.add("lm_head")
    return sorted(names)


class _Residual(Computed):
    """What is left to quantize: the weight over its smoothing, less the low-rank part."""

    dtype = "F32"

    def __init__(self, weight: Tensor, corrections: Mapping[str, Tensor]) -> None:
        self._weight = weight
        self._corrections = corrections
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
