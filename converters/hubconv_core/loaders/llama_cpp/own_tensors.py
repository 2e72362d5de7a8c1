"""Finds a language model's tensors among those of a source, which may hold a vision tower too."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from hubconv_core.loaders.llama_cpp.architecture import Architecture
from hubconv_core.tensor import Tensor

# Multimodal models and trainers wrap a language model in these.
_WRAPPERS = "model|language_model|text_model"
_TOWER = re.compile(r"vis(ion|ual)\w*\.")


@dataclass
class OwnTensors:
    # Each is under its name within that module.
    body: dict[str, Tensor] = field(default_factory=dict)
    head: dict[str, Tensor] = field(default_factory=dict)
    # The module `mtp`, for multi-token prediction.
    prediction: dict[str, Tensor] = field(default_factory=dict)
    # The full names of all the rest.
    others: list[str] = field(default_factory=list)


def own_tensors(tensors: Mapping[str, Tensor], architecture: Architecture) -> OwnTensors:
    wrappers = re.compile(rf"(?:(?:{_WRAPPERS}|{architecture.body})\.)*")
    unused = re.compile(architecture.unused)
    heads = {**architecture.head_names, **architecture.classifier_names}
    embedding = next(saved for saved, name in architecture.outer_names.items() if name == "token_embd.weight")
    unwrapped = {name: wrappers.sub("", name, count=1) for name in tensors}
    prefixes = (name.removesuffix(embedding) for name, short in unwrapped.items() if short == embedding)
    prefix = next(prefixes, "")
    own = OwnTensors()
    for name, tensor in tensors.items():
        short = unwrapped[name]
        if unused.fullmatch(short):
            continue
        if short in heads:
            own.head[short] = tensor
        elif short.startswith("mtp."):
            own.prediction[short.removeprefix("mtp.")] = tensor
        elif name.startswith(prefix) and not _TOWER.match(name.removeprefix(prefix)):
            own.body[name.removeprefix(prefix)] = tensor
        else:
            own.others.append(name)
    return own
