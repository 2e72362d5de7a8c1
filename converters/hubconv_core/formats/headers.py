"""Lists the tensors of a weights file of any kind, reading no more than its header."""

from collections.abc import Callable, Mapping

from hubconv_core.blob import Blob
from hubconv_core.formats import safetensors, torch_pickle
from hubconv_core.formats.png import manifest_path
from hubconv_core.formats.png import reading as png_reading
from hubconv_core.tables.containers import Container
from hubconv_core.tensor import Checkpoint


def read_header(blob: Blob, container: Container, neighbours: Mapping[str, Blob]) -> Checkpoint:
    """Reads the file as that kind. A picture's manifest may be among its `neighbours`."""
    readers: dict[Container, Callable[[Blob], Checkpoint]] = {
        Container.SAFETENSORS: safetensors.read,
        Container.GGUF: _read_gguf,
        Container.PNG: lambda picture: png_reading.read(picture, neighbours.get(manifest_path(picture.name))),
        Container.PICKLE: torch_pickle.read,
    }
    return readers[container](blob)


def _read_gguf(blob: Blob) -> Checkpoint:
    # Other files never pay for importing gguf.
    from hubconv_core.formats import gguf

    return gguf.read(blob)
