"""Reads stored tensors back as the values that a loader would compute with."""

from dataclasses import dataclass

from hubconv_core.blob import read_directly
from hubconv_core.dtypes import DECODABLE, Floats, to_float32
from hubconv_core.errors import HubconvError
from hubconv_core.tensor import Checkpoint, Tensor


@dataclass(frozen=True)
class Stored:
    tensor: Tensor
    scale: Tensor | None = None

    def scales(self, elements: range) -> Floats | None:
        """A column with one scale for each row among `elements`, or a single one for all."""
        if self.scale is None:
            return None
        columns = self.tensor.shape[-1]
        rows = (
            range(elements.start // columns, elements.stop // columns) if self.scale.count > 1 else range(1)
        )
        return to_float32(self.scale.read(read_directly, rows), self.scale.dtype).reshape(-1, 1)

    def values(self, elements: range) -> Floats:
        values = to_float32(self.tensor.read(read_directly, elements), self.tensor.dtype)
        scales = self.scales(elements)
        return values if scales is None else (values.reshape(scales.size, -1) * scales).reshape(-1)


def pair_with_scales(checkpoint: Checkpoint) -> dict[str, Stored]:
    """Each tensor with its scale. Scales and markers get no entry of their own."""
    stored = {name: Stored(tensor) for name, tensor in checkpoint.tensors.items()}
    for name, tensor in checkpoint.tensors.items():
        scale = checkpoint.tensors.get(f"{name}_scale")
        if not scale or not tensor.dtype.startswith("F8") or not tensor.count:
            continue
        per_row = len(tensor.shape) == 2 and scale.shape == (tensor.shape[0], 1)
        if scale.dtype not in DECODABLE or not tensor.shape or not (scale.count == 1 or per_row):
            raise HubconvError(f"{scale.name} does not fit the shape of {name}. Convert the source again.")
        stored[name] = Stored(tensor, scale)
        del stored[scale.name]
        stored.pop(name.removesuffix("weight") + "comfy_quant", None)
    return stored
