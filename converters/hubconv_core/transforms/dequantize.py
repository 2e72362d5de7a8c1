"""Scaled fp8, read back as the values that its loader computes with."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hubconv_core.dtypes import FULL_PRECISION, Bytes, Floats
from hubconv_core.errors import HubconvError
from hubconv_core.tensor import Checkpoint, Computed, Reader, Tensor
from hubconv_core.transforms.views import Run, covering_rows, stored_as

_FP8 = ("F8_E4M3", "F8_E5M2")
# ComfyUI and compressed-tensors; ComfyUI's older form; block-wise. All three multiply.
_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv")
# They say how to run a quantized layer, and mean nothing once it is not.
_RUNTIME = ("comfy_quant", "input_scale", "scale_input", "activation_scale", "output_scale")
_MODEL_WIDE = ("scaled_fp8", "k_scale", "v_scale", "q_scale")
# With these, codes times scales are not the weights.
_CORRECTIONS = ("weight_zero_point", "weight_g_idx", "pre_quant_scale", "weight_scale_2")
COMPANIONS = (*_SCALES, *_RUNTIME, *_CORRECTIONS)
QUANTIZATION_METADATA = "_quantization_metadata"


class Scaled(Computed):
    dtype = "F32"

    def __init__(self, codes: Tensor, scale: Tensor, block: tuple[int, int]) -> None:
        self.codes, self.scale, self._block = codes, scale, block
        self.wholes = (scale,)

    def inputs(self, elements: range) -> Iterator[Run]:
        yield self.codes, elements

    def scales(self, reader: Reader, elements: range) -> Floats:
        """One for each element, or one for all."""
        scales = reader.whole_values(self.scale)
        if scales.size == 1:
            return scales
        (height, width), columns = self._block, self.codes.shape[-1]
        rows, within = covering_rows(elements, columns)
        grid = scales.reshape(-1, -(-columns // width))[np.arange(rows.start, rows.stop) // height]
        return np.repeat(grid, width, axis=1)[:, :columns].reshape(-1)[within]

    def read(self, reader: Reader, elements: range) -> Bytes:
        return (self.codes.values(reader, elements) * self.scales(reader, elements)).view(np.uint8)


def dequantize(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint | None:
    """None if it holds no scaled fp8. Layers in a form that is not understood stay as they are."""
    tensors, settings = dict(checkpoint.tensors), config.get("quantization_config")
    settings = settings if isinstance(settings, dict) else {}
    dtype = {"float16": "F16", "float32": "F32"}.get(
        str(config.get("dtype") or config.get("torch_dtype")), "BF16"
    )
    for name, codes in checkpoint.tensors.items():
        layer = name.removesuffix("weight")
        scale = next((tensors[layer + suffix] for suffix in _SCALES if layer + suffix in tensors), None)
        if codes.dtype not in _FP8 or layer == name or scale is None or scale.dtype not in FULL_PRECISION:
            continue
        if settings.get("transform_config") or any(layer + suffix in tensors for suffix in _CORRECTIONS):
            continue
        scaled = Scaled(codes, scale, _block(codes, scale, settings))
        tensors[name] = Tensor(name, dtype, codes.shape, codes.extent, scaled)
        for suffix in COMPANIONS:
            tensors.pop(layer + suffix, None)
    if len(tensors) == len(checkpoint.tensors):
        return None
    # ComfyUI's older form leaves some fp8 tensors without a scale, and reads those as they are.
    unscaled = tuple(name.removesuffix("scaled_fp8") for name in tensors if name.endswith("scaled_fp8"))
    for name, tensor in list(tensors.items()):
        if name.rpartition(".")[2] in _MODEL_WIDE:
            del tensors[name]
        elif tensor.dtype in _FP8 and name.startswith(unscaled):
            tensors[name] = stored_as(tensor, dtype)
    metadata = {key: value for key, value in checkpoint.metadata.items() if key != QUANTIZATION_METADATA}
    return Checkpoint(tensors, metadata)


def _block(codes: Tensor, scale: Tensor, settings: Mapping[str, Any]) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    if scale.count == 1:
        return 1, 1
    if len(codes.shape) == 2 and len(scale.shape) in (1, 2) and scale.count and codes.count:
        (rows, columns), grid = codes.shape, (*scale.shape, 1)[:2]
        # A stated size comes first: edge blocks are partial, so the shapes alone can fit several.
        for block in [*_stated_blocks(settings), (1, columns), (128, 128)]:
            if (-(-rows // block[0]), -(-columns // block[1])) == grid:
                return block
        if rows % grid[0] == columns % grid[1] == 0:
            return rows // grid[0], columns // grid[1]
    raise HubconvError(
        f"{scale.name} {list(scale.shape)} does not fit {codes.name} {list(codes.shape)}. "
        "Convert the full-precision original."
    )


def _stated_blocks(settings: Mapping[str, Any]) -> Iterator[tuple[int, int]]:
    groups = settings.get("config_groups")
    schemes = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if isinstance(groups, dict)
        else []
    )
    for size in [
        settings.get("weight_block_size"),
        *(s.get("block_structure") for s in schemes if isinstance(s, dict)),
    ]:
        if (
            isinstance(size, list)
            and len(size) == 2
            and all(type(side) is int and 0 < side <= 65536 for side in size)
        ):
            yield size[0], size[1]
