"""An embedding or a head. It has a row for each token, and so is too large to hold in memory."""

import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from hubconv_core.blob import Extent, LocalBlob
from hubconv_core.dtypes import Bytes, size_of
from hubconv_core.engine.reading import Watch, read_chunks
from hubconv_core.tensor import Reader, Tensor

_SLICE_ELEMENTS = 1 << 22


class DiskMatrix:
    def __init__(self, tensor: Tensor, scratch: Path, watch: Watch, device: torch.device) -> None:
        self.rows, self.columns = tensor.shape
        self._tensor = _copied_to(scratch, tensor, watch) if scratch_for(tensor) else tensor
        self._device = device

    def look_up(self, tokens: torch.Tensor) -> torch.Tensor:
        numbers, places = tokens.unique(return_inverse=True)
        if numbers[0] < 0 or numbers[-1] >= self.rows:
            raise IndexError(f"a token is outside the embedding's {self.rows:,} rows")
        return torch.cat([self._read(range(number, number + 1)) for number in numbers.tolist()])[places]

    def slices(self) -> Iterator[tuple[slice, torch.Tensor]]:
        step = max(_SLICE_ELEMENTS // self.columns, 1)
        for start in range(0, self.rows, step):
            rows = range(start, min(start + step, self.rows))
            yield slice(rows.start, rows.stop), self._read(rows)

    def _read(self, rows: range) -> torch.Tensor:
        values = self._tensor.values(Reader(), range(rows.start * self.columns, rows.stop * self.columns))
        return torch.from_numpy(np.reshape(values, (len(rows), self.columns))).to(self._device)


def scratch_for(tensor: Tensor) -> int:
    """Gives the disk space for a copy of the tensor, which one that lies on disk as it is does not need."""
    if isinstance(tensor.extent.blob, LocalBlob) and not tensor.computed:
        return 0
    return size_of(tensor.read_dtype, tensor.count)


def _copied_to(scratch: Path, tensor: Tensor, watch: Watch) -> Tensor:
    lock = threading.Lock()
    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:

        def write(_tensor: Tensor, elements: range, raw: Bytes) -> None:
            with lock:
                file.seek(size_of(tensor.read_dtype, elements.start))
                file.write(raw.data)

        read_chunks([tensor], write, watch)
    blob = LocalBlob(tensor.name, Path(file.name))
    return Tensor(tensor.name, tensor.read_dtype, tensor.shape, Extent(blob, 0, blob.size))
