"""Text encoders as ComfyUI reads them: its names, and for some the tokenizer as a tensor."""

import posixpath
import re
from dataclasses import dataclass, replace

from hubconv_core.errors import HubconvError
from hubconv_core.source.model import Part
from hubconv_core.source.tree import join
from hubconv_core.tensor import Checkpoint, Tensor
from hubconv_core.transforms.views import by_new_name

_MAX_TOKENIZER_BYTES = 64_000_000


@dataclass(frozen=True)
class _Form:
    # The first pattern that matches the start of a name is replaced.
    prefixes: tuple[tuple[str, str], ...] = ()
    unused: tuple[str, ...] = ()
    tokenizer: str | None = None


_DECODER = (
    r"language_model\.model\.|(model\.)?language_model\.|(?=layers\.|embed_tokens\.|norm\.)",
    "model.",
)
_T5 = _Form(unused=("decoder.", "lm_head.", "encoder.embed_tokens."))
_GEMMA = _Form(
    (
        _DECODER,
        (r"(model\.)?vision_tower\.(vision_model\.)?", "vision_model."),
        (r"model\.(?=multi_modal_projector\.)", ""),
    ),
    unused=("lm_head.", "language_model.lm_head."),
    tokenizer="tokenizer.model",
)
_QWEN = _Form((_DECODER, (r"model\.(?=visual\.)", "")))
_FORMS = {
    "t5": _T5,
    "umt5": replace(_T5, tokenizer="spiece.model"),
    **dict.fromkeys(("gemma3", "gemma3_text"), _GEMMA),
    **dict.fromkeys(("qwen2", "qwen2_5_vl", "qwen3"), _QWEN),
}


def is_text_encoder(part: Part) -> bool:
    return part.library == "transformers" and part.config["model_type"] in _FORMS


def as_comfyui_text_encoder(part: Part) -> Part:
    form, tensors = _FORMS[part.config["model_type"]], part.checkpoint.tensors
    named = [
        (_renamed(name, form), tensor) for name, tensor in tensors.items() if not name.startswith(form.unused)
    ]
    if "encoder.embed_tokens.weight" in tensors and "shared.weight" not in tensors:
        named.append(("shared.weight", tensors["encoder.embed_tokens.weight"]))
    if form.tokenizer:
        named.append(("spiece_model", _tokenizer(part, form.tokenizer)))
    checkpoint = Checkpoint(by_new_name(named), part.checkpoint.metadata)
    return replace(part, checkpoint=checkpoint, match=replace(part.match, loaders=frozenset(["comfyui"])))


def _renamed(name: str, form: _Form) -> str:
    for pattern, prefix in form.prefixes:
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
