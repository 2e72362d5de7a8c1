"""The tensors of a tower as a table: where each comes from, what shape it has there, and what it becomes."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hubconv_core.dtypes import FULL_PRECISION, Bytes, size_of
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.tensor import Computed, Reader, Tensor
from hubconv_core.tensor_views import Run, by_new_name

Change = Callable[[Tensor], Tensor]
# SigLIP's pooling head, and buffers that older versions of transformers saved. No image passes through them.
_UNUSED = re.compile(r"\w+\.head\..*|.*\.(inv_freq|position_ids)")


@dataclass(frozen=True)
class Slot:
    """One tensor of the mmproj."""

    source: str
    name: str
    # As the source stores it, before the change.
    shape: tuple[int, ...]
    change: Change = lambda tensor: tensor


def linear(source: str, name: str, rows: int, columns: int, *, bias: bool = True) -> list[Slot]:
    weight = Slot(f"{source}.weight", f"{name}.weight", (rows, columns))
    return [weight, Slot(f"{source}.bias", f"{name}.bias", (rows,))] if bias else [weight]


def norm(source: str, name: str, width: int, *, bias: bool = True) -> list[Slot]:
    kinds = ("weight", "bias") if bias else ("weight",)
    return [Slot(f"{source}.{kind}", f"{name}.{kind}", (width,)) for kind in kinds]


def under(source: str, name: str, slots: Iterable[Slot]) -> list[Slot]:
    """Puts a prefix before both names of each slot."""
    return [replace(slot, source=f"{source}.{slot.source}", name=f"{name}.{slot.name}") for slot in slots]


def in_blocks(source: str, name: str, count: int, slots: Sequence[Slot]) -> list[Slot]:
    """Repeats one block's slots for each of the numbered blocks under those prefixes."""
    blocks = (under(f"{source}.{number}", f"{name}.{number}", slots) for number in range(count))
    return [slot for block in blocks for slot in block]


def filled(slots: Sequence[Slot], source: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives each slot its tensor. The source must hold exactly those that the slots name."""
    wanted = dict.fromkeys(slot.source for slot in slots)
    if missing := [name for name in wanted if name not in source]:
        raise HubconvError(
            f"The source lacks {some_of(missing)}, which config.json implies.", "Download it again."
        )
    spare = [each.name for name, each in source.items() if name not in wanted and not _UNUSED.fullmatch(name)]
    if spare:
        raise HubconvError(
            f"llama.cpp's mmproj has no place for {some_of(spare)}.", "Choose a target other than GGUF."
        )
    for slot in slots:
        tensor = source[slot.source]
        if tensor.shape != slot.shape or tensor.dtype not in FULL_PRECISION:
            raise HubconvError(
                f"{tensor.name} is {tensor.dtype} {list(tensor.shape)}, where config.json implies floats of "
                f"the shape {list(slot.shape)}.",
                "Check that the config belongs to these weights.",
            )
    return by_new_name((slot.name, slot.change(source[slot.source])) for slot in slots)


def reshape(*shape: int) -> Change:
    return lambda tensor: replace(tensor, shape=shape)


def permute(view: tuple[int, ...], axes: tuple[int, ...], shape: tuple[int, ...]) -> Change:
    """Gives the change that NumPy would write as `tensor.reshape(view).transpose(axes).reshape(shape)`."""
    return lambda tensor: replace(tensor, shape=shape, computed=_Permuted(tensor, view, axes))


def as_patch_kernel(width: int, patch: int) -> Change:
    """Turns a Linear layer over a patch's RGB triples into the kernel of a convolution."""
    return permute((width, patch, patch, 3), (0, 3, 1, 2), (width, 3, patch, patch))


class _Permuted(Computed):
    """It holds its whole input, which in a tower is some tens of megabytes at most."""

    def __init__(self, tensor: Tensor, view: tuple[int, ...], axes: tuple[int, ...]) -> None:
        self._tensor = tensor
        self._view = view
        self._axes = axes
        self.dtype = tensor.read_dtype
        self.wholes = (tensor,)

    def settings(self) -> Sequence[object]:
        return "permuted", self._tensor, self._view, self._axes

    def inputs(self, elements: range) -> Iterator[Run]:
        yield from ()

    def read(self, reader: Reader, elements: range) -> Bytes:
        stored = reader.whole(self._tensor).view(f"u{size_of(self.dtype, 1)}").reshape(self._view)
        return stored.transpose(self._axes).flat[elements.start : elements.stop].view(np.uint8)
