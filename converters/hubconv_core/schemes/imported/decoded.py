"""What the readers of other tools' forms share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from hubconv_core.dtypes import Bytes
from hubconv_core.errors import HubconvError
from hubconv_core.tensor import Tensor


@dataclass(frozen=True)
class Decoded:
    """A weight that is computed from stored tensors, and takes their place."""

    weight: Tensor
    replaces: list[Tensor]


def found_among(tensors: Mapping[str, Tensor], prefix: str, endings: Iterable[str]) -> dict[str, Tensor]:
    return {ending: tensors[prefix + ending] for ending in endings if prefix + ending in tensors}


def unpacked(rows: Bytes, bits: int) -> Bytes:
    """Reads each row of bytes as a stream of unsigned numbers, the lowest bits first."""
    if bits == 8:
        return rows
    if bits == 4:
        return np.stack([rows & 15, rows >> 4], axis=-1).reshape(len(rows), -1)
    stream = np.unpackbits(rows, axis=1, bitorder="little")
    numbers = stream[:, : stream.shape[1] // bits * bits].reshape(len(rows), -1, bits)
    return np.packbits(numbers, axis=2, bitorder="little")[:, :, 0]


def damaged(tensor: Tensor, fault: str) -> HubconvError:
    return HubconvError(f"Tensor {tensor.name} {fault}.", "Convert the full-precision original.")
