"""Text encoders as ComfyUI reads them: its names, and for some the tokenizer as a tensor."""

import posixpath
import re
from dataclasses import replace

from hubconv_core.errors import HubconvError
from hubconv_core.models.family import TextEncoderNames
from hubconv_core.source.model import Part
from hubconv_core.source.tree import join
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import by_new_name

_MAX_TOKENIZER_BYTES = 64_000_000


def is_text_encoder(part: Part) -> bool:
    return part.is_transformers and part.family.comfyui_text_encoder is not None


def as_comfyui_text_encoder(part: Part) -> Part:
    names = part.family.comfyui_text_encoder or TextEncoderNames()
    tensors = part.checkpoint.tensors
    named = [
        (_renamed(name, names), tensor)
        for name, tensor in tensors.items()
        if not name.startswith(names.unused)
    ]
    if "encoder.embed_tokens.weight" in tensors and "shared.weight" not in tensors:
        named.append(("shared.weight", tensors["encoder.embed_tokens.weight"]))
    if names.tokenizer:
        named.append(("spiece_model", _tokenizer(part, names.tokenizer)))
    return replace(part.with_tensors(by_new_name(named)), match=replace(part.match, has_comfyui_names=True))


def _renamed(name: str, names: TextEncoderNames) -> str:
    for pattern, prefix in names.prefixes:
        if found := re.match(pattern, name):
            return prefix + name[found.end() :]
    return name


def _tokenizer(part: Part, file_name: str) -> Tensor:
    parent, own = posixpath.split(part.weights.folder)
    for folder in (part.weights.folder, join(parent, own.replace("text_encoder", "tokenizer"))):
        blob = part.weights.tree.files.get(join(folder, file_name))
        if blob and blob.size <= _MAX_TOKENIZER_BYTES:
            return Tensor.of_file(blob)
    raise HubconvError(
        f"ComfyUI reads this model's tokenizer from the weights file, but the source has no {file_name}.",
        "Copy it from the original model into the folder of the weights.",
    )
