"""The kinds of file that hold weights."""

from enum import Enum


class Container(Enum):
    """A kind of weights file, with its usual suffix."""

    SAFETENSORS = ".safetensors"
    GGUF = ".gguf"
    PNG = ".png"
    # It is only ever a source.
    PICKLE = ".bin"
