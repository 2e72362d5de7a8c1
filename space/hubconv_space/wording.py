"""Words an error's options as the page's fields, and carries errors out of a worker process."""

from typing import Any

from hubconv import HubconvError
from hubconv_core.phrases import Phrase, Setting, as_flag

# The label of each option's field on the page.
LABELS = {
    "source": "Model",
    "to": "Formats",
    "for": "Loader",
    "onto": "Merge base",
    "lora": "LoRAs to bake in",
    "skip-unmatched": "Skip LoRA keys that match no weight",
    "component": "Component",
    "file": "Weights file",
    "keep": "Keep in full precision",
    "group-size": "Group size",
    "weights-only": "Leave fp8's activations in 16 bits",
    "repo": "Repo",
}
DESTINATIONS = {"push": "A new repo", "pr": "A pull request", "download": "A download"}
VISIBILITIES = {"auto": "As source", "private": "Private", "public": "Public", "gated": "Gated"}
_CHOICES = DESTINATIONS | VISIBILITIES


def as_field(setting: Setting) -> str:
    """Words a setting for a visitor, as in “Formats: fp16”."""
    if setting.option == "token":
        return "at the top of the page"
    if setting.option in _CHOICES:
        return f"“{_CHOICES[setting.option]}”"
    if setting.option not in LABELS:
        return f"the command line's {as_flag(setting)}"
    if setting.value is None:
        return f"“{LABELS[setting.option]}”"
    return f"“{LABELS[setting.option]}: {setting.value}”"


def error_as_json(error: HubconvError) -> list[Any]:
    """Gives the pieces of the error's message: text, or an option and its value."""
    return [
        piece if isinstance(piece, str) else [piece.option, piece.value] for piece in error.message.pieces
    ]


def error_from_json(pieces: list[Any]) -> HubconvError:
    restored = [piece if isinstance(piece, str) else Setting(*piece) for piece in pieces]
    return HubconvError(Phrase.joining("", restored))
