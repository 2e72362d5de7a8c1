"""Facts about an output that its card, its place in a repo and `verify` need."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, fields
from enum import StrEnum, auto
from typing import Any

# A receipt has these two under other keys.
_STORED_KEYS = {"class_name": "class", "components": "roles"}


class Use(StrEnum):
    """What llama.cpp does with a GGUF."""

    CHAT = auto()
    # It has no chat template.
    COMPLETION = auto()
    # An encoder and a decoder.
    TEXT_TO_TEXT = auto()
    EMBEDDING = auto()
    # An encoder that states no pooling.
    TOKEN_EMBEDDING = auto()
    RERANKING = auto()
    # An `mmproj` without its language model.
    PROJECTOR = auto()


@dataclass(frozen=True, kw_only=True)
class Hints:
    family: str = ""
    class_name: str = ""
    # The class of the diffusers pipeline, if it is one.
    pipeline: str = ""
    # The folders of the converted parts, and those together with any that a LoRA changed.
    folders: tuple[str, ...] = ()
    changed_folders: tuple[str, ...] = ()
    # What fused experts are named once they are split.
    expert_names: tuple[str, ...] = ()
    text_encoder: bool = False
    # `checkpoint` for a denoiser with its text encoders, or the component that was taken out of one.
    holds: str = ""
    custom_code: bool = False
    # What its class does, as a blueprint names it.
    task: str = ""
    # The class of sentence-transformers that loads it, if it was made for that library.
    sentence_class: str = ""
    # Whether it has no scales, although its target usually has them for this loader.
    is_unscaled: bool = False
    # The other loaders that read these same files, by their names in the table of loaders.
    also_read_by: tuple[str, ...] = ()
    # Whether the config has the loader quantize each layer's inputs as it runs, with no stored scales.
    has_dynamic_inputs: bool = False
    bits_per_weight: str = ""
    # Which of a model's several GGUF files were written, in the order of the files.
    components: tuple[str, ...] = ()
    # For a GGUF that diffusers loads: the source's folder with the config, if it has one.
    config_folder: str | None = None
    # For such a GGUF: whether its family had a name table. Receipts of hubconv 0.1.0 do not say.
    had_name_table: bool = False
    # What calibrating measured, and the file that shows it.
    evidence: str = ""
    evidence_picture: str = ""
    # The diffusers variant that its weights were published as.
    variant: str = ""
    # The rest are for llama.cpp, and receipts of hubconv 0.1.0 lack them. This is one of `Use`.
    use: str = ""
    # What its `mmproj` reads: `pictures`, `audio` or both.
    takes: tuple[str, ...] = ()
    context_length: int = 0
    # The size of its KV cache, and the number of tokens that it is for. That is 0 if the size is not known.
    cache_bytes: int = 0
    cache_context: int = 0
    # The name of a well-known format, or else the template itself.
    prompt_format: str = ""
    chat_template: str = ""
    # Each is a name and a number, such as `top_k 20`.
    sampling: tuple[str, ...] = ()

    def as_stored(self) -> dict[str, str]:
        """Gives the receipt's form: text alone, with commas in lists, and nothing that is not set."""
        stored = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if value == field.default:
                continue
            if isinstance(value, tuple):
                value = ",".join(value)
            stored[_key_of(field)] = "yes" if value is True else str(value)
        return stored

    @classmethod
    def from_stored(cls, stored: Mapping[str, str]) -> "Hints":
        values: dict[str, Any] = {}
        for field in fields(cls):
            if (text := stored.get(_key_of(field))) is None:
                continue
            if isinstance(field.default, tuple):
                values[field.name] = tuple(text.split(","))
            elif isinstance(field.default, bool):
                values[field.name] = True
            elif isinstance(field.default, int):
                values[field.name] = int(text) if text.isdecimal() and len(text) < 19 else 0
            else:
                values[field.name] = text
        return cls(**values)


def _key_of(field: Field[Any]) -> str:
    return _STORED_KEYS.get(field.name, field.name)
