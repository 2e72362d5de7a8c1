"""The part of a family file that makes a language model a text encoder for ComfyUI."""

from hubconv_core.models.entry import Entry


class TextEncoderNames(Entry):
    """How a transformers model's tensors become those of a text encoder in ComfyUI."""

    # Regular expressions with their replacements. The first that matches the start of a name is used.
    prefixes: tuple[tuple[str, str], ...] = ()
    # Tensors whose names start with one of these are left out.
    unused: tuple[str, ...] = ()
    # A file to store as the tensor `spiece_model`.
    tokenizer: str | None = None
