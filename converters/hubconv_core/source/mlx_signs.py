"""The signs that MLX saved a checkpoint. Its values may then be other than transformers expects."""

from dataclasses import replace

from hubconv_core.formats.safetensors import MLX_FORMAT
from hubconv_core.phrases import Phrase
from hubconv_core.tensor import Checkpoint

CONVERT_THE_ORIGINAL = Phrase(
    "Convert the model that it was made from, or use --for=native to keep MLX's names and values."
)


def is_saved_by_mlx(checkpoint: Checkpoint) -> bool:
    return checkpoint.metadata.get("format") == MLX_FORMAT or first_mlx_scales(checkpoint) is not None


def first_mlx_scales(checkpoint: Checkpoint) -> str | None:
    """Names the scales of a layer that is packed as MLX packs them, if there is one."""
    words = (name for name, each in checkpoint.tensors.items() if each.dtype == "U32")
    beside = (name.removesuffix("weight") + "scales" for name in words if name.endswith(".weight"))
    return next((name for name in beside if name in checkpoint.tensors), None)


def with_mark(checkpoint: Checkpoint) -> Checkpoint:
    """Says in the metadata that the tensors are MLX's, for when nothing else shows it any more."""
    return replace(checkpoint, metadata={**checkpoint.metadata, "format": MLX_FORMAT})


def without_mark(checkpoint: Checkpoint) -> Checkpoint:
    metadata = {key: value for key, value in checkpoint.metadata.items() if key != "format"}
    return replace(checkpoint, metadata=metadata)
