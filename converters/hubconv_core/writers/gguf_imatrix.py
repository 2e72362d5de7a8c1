"""The importance matrix as part of a GGUF output: its copy beside the weights, and the keys that name it."""

import re
from collections.abc import Iterable

from hubconv_core.blob import Blob
from hubconv_core.plan import IMATRIX_FORMAT, Item, PlannedFile
from hubconv_core.schemes.gguf_blocks import GgufEncoder
from hubconv_core.source.side_files import is_licence
from hubconv_core.source.weight_sets import is_imatrix_name
from hubconv_core.tables.schemes import GGUF_SCHEMES
from hubconv_core.writers.common import file_name_from

_PLAIN_NAME = re.compile(r"[\w.-]{1,100}\.(gguf|dat|imatrix)", re.ASCII | re.IGNORECASE)


def is_guided(items: Iterable[Item]) -> bool:
    """Tells whether an importance matrix decides any of these tensors' bytes."""
    encoders = (item.encoder for item in items if isinstance(item.encoder, GgufEncoder))
    return any(each.importance and GGUF_SCHEMES[each.dtype].uses_importance for each in encoders)


def published_name(imatrix: Blob) -> str:
    """Keeps the file's name, unless an app could then take it for a model."""
    name = file_name_from([imatrix.name], "")
    is_gguf = imatrix.read(0, 4) == b"GGUF"
    could_be_a_model = name.lower().endswith(".gguf") and not is_imatrix_name(name)
    if _PLAIN_NAME.fullmatch(name) and not could_be_a_model and not is_licence(name):
        return name
    return "imatrix.gguf" if is_gguf else "imatrix.dat"


def copy_of_imatrix(imatrix: Blob) -> PlannedFile:
    return PlannedFile.copy_of(imatrix, published_name(imatrix), format=IMATRIX_FORMAT)
