"""Readers for other tools' quantized forms. Of these, hubconv also writes W4A16 and MLX's affine mode."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubconv_core.schemes.imported import bitsandbytes, grouped_integers, mlx_layers, mxfp4_experts
from hubconv_core.schemes.imported.decoded import Decoded
from hubconv_core.tensor import Tensor


def decoded_layers(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], dtype: str
) -> Iterator[Decoded]:
    """Yields each layer that is in one of these forms. `dtype` is the model's, for where it is kept."""
    for module in (grouped_integers, bitsandbytes, mxfp4_experts, mlx_layers):
        yield from module.layers_in(tensors, settings, dtype)
