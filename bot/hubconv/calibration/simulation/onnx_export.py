"""ONNX with standard Q/DQ nodes. torch traces placeholders, since it has no type for fp4 to trace with."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from torch import nn
from torch.utils import _pytree as pytree

from hubconv.calibration.simulation.layers import Quantizer, quantizers_of
from hubconv.calibration.simulation.numerics import ONNX_DOMAIN
from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase

_OPSET = 23
_IR_VERSION_WITH_FP4 = 11
_CODE_TYPES = {"int8": TensorProto.INT8, "fp8": TensorProto.FLOAT8E4M3FN, "fp4": TensorProto.FLOAT4E2M1}
_FLOAT_TYPES = {
    "torch.float32": TensorProto.FLOAT,
    "torch.float16": TensorProto.FLOAT16,
    "torch.bfloat16": TensorProto.BFLOAT16,
}
Call = tuple[Sequence[Any], Mapping[str, Any]]


class _TensorsOnly(nn.Module):
    """The model as a function of one call's tensors. Its other arguments are fixed."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model = model
        parameters = inspect.signature(type(model).forward).parameters
        named = dict(zip(list(parameters)[1:], call[0], strict=False)) | dict(call[1])
        paths_and_leaves, self._structure = pytree.tree_flatten_with_path(named)
        self._leaves = [leaf for _, leaf in paths_and_leaves]
        self.examples = {
            "_".join(str(getattr(key, "key", getattr(key, "idx", ""))) for key in path): leaf.clone()
            for path, leaf in paths_and_leaves
            if torch.is_tensor(leaf)
        }

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self._leaves]
        result = self.model(**pytree.tree_unflatten(leaves, self._structure))
        return tuple(leaf for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf))


def export_onnx(model: nn.Module, call: Call, around: torch.dtype, path: Path) -> None:
    """Writes the model as ONNX, with its inputs shaped as in that call.

    `around` is the type that Q takes and DQ gives. The weights go beside `path`, with `_data` added.
    """
    wrapper = _TensorsOnly(model, call).eval()
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                wrapper,
                tuple(wrapper.examples.values()),
                input_names=list(wrapper.examples),
                output_names=["output"],
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise HubconvError(
            f"torch cannot export {type(model).__name__} to ONNX.",
            Phrase("Leave --onnx-dir out; --verbose shows the cause."),
        ) from error
    proto = program.model_proto
    nodes = list(_Rewriter(proto.graph, quantizers_of(model), around).nodes())
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    # These hold stack traces, with local paths.
    for entry in (
        proto.graph,
        *proto.graph.node,
        *proto.graph.value_info,
        *proto.graph.input,
        *proto.graph.output,
    ):
        del entry.metadata_props[:]
    standard = [entry for entry in proto.opset_import if entry.domain != ONNX_DOMAIN]
    del proto.opset_import[:]
    proto.opset_import.extend(standard)
    proto.ir_version = max(proto.ir_version, _IR_VERSION_WITH_FP4)
    onnx.save_model(proto, path, save_as_external_data=True, location=f"{path.name}_data")
    path.with_name(f"{path.name}_data").touch()


class _Rewriter:
    def __init__(
        self, graph: onnx.GraphProto, quantizers: Mapping[str, Quantizer], around: torch.dtype
    ) -> None:
        self._graph = graph
        self._quantizers = quantizers
        self._around = around
        self._made: list[onnx.NodeProto] = []
        self._count = 0

    def nodes(self) -> Iterator[onnx.NodeProto]:
        for node in self._graph.node:
            if node.domain != ONNX_DOMAIN:
                yield node
                continue
            settings = {entry.name: entry.s.decode() or entry.i for entry in node.attribute}
            if node.op_type == "Weight":
                result = self._weight(self._quantizers[settings["layer"]])
            else:
                result = self._round_trip(
                    node.input[0], node.input[1], settings["dtype"], settings["format"], settings["block"]
                )
            self._cast(result, str(self._around), settings["dtype"])
            self._made[-1].output[0] = node.output[0]
            yield from self._made
            self._made = []

    def _round_trip(self, values: str, scale: str, dtype: str, format: str, block: int) -> str:
        values = self._cast(values, dtype, str(self._around))
        scale = self._cast(scale, "torch.float32", str(self._around))
        if block:
            codes = self._node(
                "QuantizeLinear", values, scale, axis=-1, block_size=block, output_dtype=_CODE_TYPES[format]
            )
            return self._node("DequantizeLinear", codes, scale, axis=-1, block_size=block)
        zero = self._constant(torch.zeros((), dtype=torch.uint8), _CODE_TYPES[format])
        return self._node("DequantizeLinear", self._node("QuantizeLinear", values, scale, zero), scale, zero)

    def _weight(self, quantizer: Quantizer) -> str:
        stored = quantizer.stored()
        kind = _CODE_TYPES[quantizer.format]
        codes = stored["weight"]
        name = f"{quantizer.name}.weight"
        if not quantizer.block:
            scale = self._constant(stored["weight_scale"].to(self._around), _FLOAT_TYPES[str(self._around)])
            zero = self._constant(torch.zeros_like(stored["weight_scale"], dtype=torch.uint8), kind)
            return self._node("DequantizeLinear", self._constant(codes, kind, name), scale, zero, axis=0)
        # The overall scale is too small for fp16, so it is applied in float32 first.
        factors = (
            self._constant(stored["weight_scale"], _CODE_TYPES["fp8"]),
            self._constant(stored["weight_scale_2"], TensorProto.FLOAT),
        )
        scales = self._cast(self._node("DequantizeLinear", *factors), "torch.float32", str(self._around))
        unpacked = self._constant(codes, kind, name, (*codes.shape[:-1], 2 * codes.shape[-1]))
        weight = self._node("DequantizeLinear", unpacked, scales, axis=-1, block_size=quantizer.block)
        if codes.ndim == 2:
            return weight
        return self._node("Transpose", weight, perm=[0, codes.ndim - 1, *range(1, codes.ndim - 1)])

    def _cast(self, value: str, dtype: str, wanted: str) -> str:
        return value if dtype == wanted else self._node("Cast", value, to=_FLOAT_TYPES[wanted])

    def _node(self, operation: str, *inputs: str, **attributes: Any) -> str:
        name = self._new_name(operation)
        self._made.append(helper.make_node(operation, inputs, [name], name, **attributes))
        return name

    def _constant(
        self, tensor: torch.Tensor, kind: int, label: str = "constant", shape: Sequence[int] | None = None
    ) -> str:
        name = self._new_name(label)
        data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        self._graph.initializer.append(
            TensorProto(name=name, data_type=kind, dims=shape or tensor.shape, raw_data=data)
        )
        return name

    def _new_name(self, label: str) -> str:
        self._count += 1
        return f"{label}/{self._count}"
