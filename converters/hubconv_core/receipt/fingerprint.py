"""A hash that is equal for two plans only if they write the same bytes. No weights are read to find it."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hubconv_core import __version__
from hubconv_core.blob import Blob, Extent, read_directly
from hubconv_core.plan import Item, Output, PlannedFile
from hubconv_core.tensor import Procedure, Tensor

# A sample of a local file is this many windows, evenly spread. Up to 8 MiB, that is all of it.
_SAMPLE_WINDOWS = 512
_WINDOW_BYTES = 16 << 10


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    # False if it reads a file with no known hash, as a local model's. Then only converting shows the bytes.
    is_exact: bool
    # Whether any encoder or computed tensor in the plan is past its first revision.
    is_revised: bool


def fingerprint_of(output: Output) -> Fingerprint:
    """Hashes each file's name and header, and for each tensor its origin, transforms and encoder."""
    describer = _Describer(lambda blob: blob.digest)
    # A GGUF's sampling settings are among its model's keys, and not in its bare head.
    total = hashlib.sha256((output.model_keys or "").encode())
    for file in output.bare().files:
        total.update(repr((file.path, hashlib.sha256(bytes(file.head)).hexdigest())).encode())
        for item in file.items:
            total.update(describer.item(item).encode())
    return Fingerprint(total.hexdigest(), is_exact=describer.is_exact, is_revised=describer.is_revised)


def stamp_of(file: PlannedFile) -> str | None:
    """Gives a hash under which a file's unfinished bytes may be kept, or None if they must not be.

    It also covers the head's metadata, hubconv's version, and when each local input was last changed.
    """
    if file.assembler or file.by_product:
        return None
    describer = _Describer(lambda blob: blob.stamp)
    total = hashlib.sha256(repr((__version__, file.path, len(file.head))).encode())
    total.update(bytes(file.head))
    for item in file.items:
        total.update(describer.item(item).encode())
    return total.hexdigest() if describer.is_exact else None


def digest_of(value: object) -> str:
    """Hashes anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def content_of(blobs: Iterable[Blob]) -> str:
    """Gives a hash that differs only if the files do. A file with no known hash is only sampled."""
    listed = list(blobs)
    windows = max(_SAMPLE_WINDOWS // len(listed), 1)
    return digest_of(sorted(blob.digest or _sample(blob, windows) for blob in listed))


def _sample(blob: Blob, windows: int) -> str:
    total = hashlib.sha256(str(blob.size).encode())
    for offset in range(0, blob.size, max(blob.size // windows, _WINDOW_BYTES)):
        total.update(read_directly(Extent(blob, offset, min(_WINDOW_BYTES, blob.size - offset))).data)
    return total.hexdigest()


class _Describer:
    def __init__(self, identify: Callable[[Blob], str | None]) -> None:
        self._identify = identify
        self.is_exact = True
        self.is_revised = False
        # Thousands of tensors share one encoder.
        self._procedures: dict[Procedure, str] = {}

    def item(self, item: Item) -> str:
        group = ",".join(map(self._tensor, item.scale_group))
        return f"[{self._tensor(item.tensor)},{self._procedure(item.encoder)},[{group}]]"

    def _tensor(self, tensor: Tensor) -> str:
        origin = self._procedure(tensor.computed) if tensor.computed else self._extent(tensor.extent)
        return f"{tensor.dtype}{tensor.shape}{origin}"

    def _value(self, value: object) -> str:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, Procedure):
            return self._procedure(value)
        if isinstance(value, list | tuple):
            return f"[{','.join(map(self._value, value))}]"
        return repr(value)

    def _extent(self, extent: Extent) -> str:
        identity = self._identify(extent.blob)
        if identity is None:
            self.is_exact = False
        return f"{identity}+{extent.offset}"

    def _procedure(self, procedure: Procedure) -> str:
        if procedure not in self._procedures:
            if procedure.revision > 1:
                self.is_revised = True
            self._procedures[procedure] = digest_of([procedure.revision, self._value(procedure.settings())])
        return self._procedures[procedure]
