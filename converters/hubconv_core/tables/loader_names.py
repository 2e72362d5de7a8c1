"""Finds the loader that `--for` names, as people type it."""

import re

from hubconv_core.errors import UsageError
from hubconv_core.phrases import Phrase
from hubconv_core.tables.loaders import PROGRAMS
from hubconv_core.tables.spelling import closest, quoted, squeezed
from hubconv_core.tables.target_spellings import GUESSES

LOADER_SPELLINGS = {squeezed(name): each.name for each in PROGRAMS for name in (each.name, *each.aliases)}

# Programs that hubconv does not write for, by a pattern for the squeezed name, with the nearest loader.
_NEAREST = {
    "tensorrt|^trt|^nim$|^nvidia$": ("modelopt", "NVIDIA's tools read that layout"),
    "^tgi$|textgenerationinference|aphrodite|lmdeploy|^server$": ("vllm", "it writes compressed-tensors"),
    "exllama|tabby|gpt4all|localai|oobabooga|textgen|^cpu$|ggml": ("llama.cpp", "most local apps read GGUF"),
    "^mac|^apple|^metal$|coreml": ("mlx", "it runs on Apple's chips"),
    "forge|a1111|automatic|invoke|swarm|fooocus|sdnext": ("comfyui", "it writes single files"),
    "^(py)?torch$": ("native", "it keeps the names for `load_state_dict`"),
    "^(peft|unsloth|trl|python)$": ("transformers", "it writes a folder for `from_pretrained`"),
}


def find_loader(name: str) -> str:
    """Gives the name of a loader, or of an app with several, as the tables spell it."""
    key = squeezed(name)
    if key in LOADER_SPELLINGS:
        return LOADER_SPELLINGS[key]
    raise UsageError(f"There is no loader called {quoted(name)}.", _remedy(key))


def _remedy(key: str) -> Phrase:
    if key in GUESSES:
        return Phrase("It is a format: use --to={}, and the loader follows.", GUESSES[key].name)
    for pattern, (loader, reason) in _NEAREST.items():
        if re.search(pattern, key):
            return Phrase("The nearest is --for={}: {}.", loader, reason)
    if match := closest(key, LOADER_SPELLINGS):
        return Phrase("Did you mean --for={}?", LOADER_SPELLINGS[match])
    return Phrase(
        "Leave it out to follow the source, or use --for=vllm on a server, --for=mlx on a Mac, "
        "or --for=llama.cpp for an app that reads GGUF."
    )
