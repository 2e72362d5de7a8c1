"""Turns a CLIP text model's tensors from OpenCLIP's layout into that of transformers, and back."""

from collections.abc import Iterator, Mapping

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.models.clip_names import (
    PROJECTION,
    TRANSPOSED_PROJECTION,
    open_clip_name,
    transformers_names,
)
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import by_new_name, some_rows, stacked, transposed

# Each loader makes these buffers itself.
_BUFFERS = ("text_model.embeddings.position_ids", "attn_mask")
# OpenCLIP's image tower, which a few checkpoints keep beside the text model.
_IMAGE_MODEL = "visual."
# The projection is in memory while it is transposed. The largest published one has 1280 x 1280 values.
_MAX_PROJECTION_VALUES = 1 << 24


def in_transformers_layout(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives a CLIP text model under transformers' names, whichever of the two layouts it has."""
    return by_new_name(_as_transformers_tensors(tensors))


def _as_transformers_tensors(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors.items():
        others = transformers_names(name)
        if others[0] in _BUFFERS or name.startswith(_IMAGE_MODEL):
            continue
        if name == TRANSPOSED_PROJECTION:
            yield PROJECTION, _transposed_projection(tensor)
        elif name == PROJECTION and TRANSPOSED_PROJECTION in tensors:
            # Merging tools leave both, and ComfyUI then reads the other one.
            continue
        elif len(others) == 1:
            yield others[0], tensor
        else:
            yield from zip(others, _thirds(tensor), strict=True)


def _thirds(fused: Tensor) -> list[Tensor]:
    if not fused.shape or fused.shape[0] % 3:
        raise HubconvError(
            f"{fused.name} has shape {list(fused.shape)}, so it is not CLIP's q, k and v.",
            "Check the source.",
        )
    height = fused.shape[0] // 3
    return [some_rows(fused.name, fused, range(n * height, (n + 1) * height)) for n in range(3)]


def _transposed_projection(matrix: Tensor) -> Tensor:
    if len(matrix.shape) != 2 or not 0 < matrix.count <= _MAX_PROJECTION_VALUES:
        raise HubconvError(
            f"{matrix.name} has shape {list(matrix.shape)}, so it is not CLIP's projection.",
            "Check the source.",
        )
    return transposed(matrix)


def in_open_clip_layout(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives a CLIP text model under OpenCLIP's names. `tensors` is in transformers' layout."""
    originals = {name: open_clip_name(name) for name in tensors}
    if unknown := [name for name, original in originals.items() if original is None]:
        raise HubconvError(f"OpenCLIP has no place for {some_of(unknown)}.", "Check that it is a CLIP model.")
    return by_new_name(
        (original, _open_clip_tensor(original, tensors))
        for original in dict.fromkeys(originals.values())
        if original
    )


def _open_clip_tensor(original: str, tensors: Mapping[str, Tensor]) -> Tensor:
    names = transformers_names(original)
    pieces = [tensors[name] for name in names if name in tensors]
    if original == TRANSPOSED_PROJECTION:
        return _transposed_projection(pieces[0])
    if len(names) == 1:
        return pieces[0]
    if len(pieces) < len(names) or len({piece.shape for piece in pieces}) > 1 or not pieces[0].shape:
        raise HubconvError(
            f"{original} is made of {', '.join(names)}, which are not all there or do not fit.",
            "Check the source.",
        )
    return stacked(original, pieces)
