"""A further GGUF that an architecture always has, which llama.cpp loads beside the language model.

It has the language model's type. A vision model's mmproj does not, and is in `vision/`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from hubconv_core.source.model import Model, Part
from hubconv_core.tensor import Checkpoint


@dataclass(frozen=True, kw_only=True)
class CompanionFile:
    # It starts the file's name, and `--component` chooses the file by it.
    name: str
    # Whether llama.cpp's usual loader reads it. It then gets the mix's finer types, and may be split.
    is_language_model: bool = False
    # Whether its loader takes every matrix quantized, whatever the name.
    quantizes_every_matrix: bool = False


@dataclass(frozen=True, kw_only=True)
class Companion(CompanionFile):
    """One that every model of an architecture has."""

    # Makes its tensors and keys from the source's main part and the model around it.
    build: Callable[[Part, Model], Checkpoint]


# The layers for multi-token prediction, which llama.cpp drafts tokens with.
DRAFT = CompanionFile(name="mtp", is_language_model=True)
