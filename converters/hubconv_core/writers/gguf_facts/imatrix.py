"""The importance matrix as part of a GGUF output: its copy beside the weights, and the keys that name it."""

import re
from collections.abc import Iterable
from pathlib import PureWindowsPath

from hubconv_core.blob import Blob
from hubconv_core.formats import gguf
from hubconv_core.formats.imatrix import ImportanceMatrix
from hubconv_core.plan import IMATRIX_FORMAT, Item, PlannedFile
from hubconv_core.schemes.gguf_blocks import GgufEncoder
from hubconv_core.source.gguf_names import is_imatrix_name
from hubconv_core.source.side_files import is_licence
from hubconv_core.tables.schemes import GGUF_SCHEMES
from hubconv_core.writers.common import file_name_from

IMATRIX_PREFIX = "quantize.imatrix."
# llama-quantize cuts the names to this length.
_LONGEST_NAME = 127
_PLAIN_NAME = re.compile(r"[\w.-]{1,100}\.(gguf|dat|imatrix)", re.ASCII | re.IGNORECASE)


def is_guided(items: Iterable[Item]) -> bool:
    """Tells whether an importance matrix decides any of these tensors' bytes."""
    encoders = (item.encoder for item in items if isinstance(item.encoder, GgufEncoder))
    return any(each.importance and GGUF_SCHEMES[each.dtype].uses_importance for each in encoders)


def published_name(imatrix: Blob) -> str:
    """Keeps the file's name, unless an app could then take it for a model."""
    name = file_name_from([imatrix.name], "")
    is_gguf = imatrix.read(0, 4) == b"GGUF"
    # llama.cpp looks for the word in lower case.
    could_be_a_model = name.lower().endswith(".gguf") and not ("imatrix" in name and is_imatrix_name(name))
    if _PLAIN_NAME.fullmatch(name) and not could_be_a_model and not is_licence(name):
        return name
    return "imatrix.gguf" if is_gguf else "imatrix.dat"


def copy_of_imatrix(imatrix: Blob) -> PlannedFile:
    return PlannedFile.copy_of(imatrix, published_name(imatrix), format=IMATRIX_FORMAT)


def imatrix_fields(file: Blob, imatrix: ImportanceMatrix) -> dict[str, bytes]:
    """Gives the keys that llama-quantize writes. They name files without their folders."""
    values: dict[str, gguf.Value] = {
        "file": published_name(file),
        # This class cuts at either kind of slash.
        "dataset": PureWindowsPath(imatrix.dataset).name[:_LONGEST_NAME],
        "entries_count": len(imatrix.entries),
        "chunks_count": imatrix.chunks,
    }
    return gguf.fields_of({IMATRIX_PREFIX + name: value for name, value in values.items() if value})
