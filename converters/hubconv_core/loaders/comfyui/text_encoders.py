"""Text encoders as ComfyUI reads them: its names, and for some the tokenizer as a tensor.

The names and sizes in the family files follow comfy/sd.py and comfy/text_encoders/ of v0.29.0.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.base import Fit
from hubconv_core.loaders.comfyui.quantized import QUANTIZED_WRITERS
from hubconv_core.loaders.comfyui.text_encoder_sizes import (
    LAYER,
    Measurements,
    check_settings,
    note_on_other_size,
)
from hubconv_core.loaders.comfyui.text_encoder_tokenizers import notes_on_other_vocabulary, tokenizer_tensor
from hubconv_core.loaders.gguf_kinds import is_text_encoder_gguf
from hubconv_core.models.family import Family
from hubconv_core.models.recognition import Match, relative_of
from hubconv_core.models.text_encoders import EncoderSize, TextEncoderNames
from hubconv_core.source.model import Model, Part, refuse_quantized
from hubconv_core.source.weight_sets import STANDARD_STEMS
from hubconv_core.tables.containers import Container
from hubconv_core.tables.targets import Target
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import by_new_name
from hubconv_core.transforms.dequantize import dequantized

# transformers may save T5's tied embedding under either name, and ComfyUI reads the second.
_T5_EMBEDDINGS = ("encoder.embed_tokens.weight", "shared.weight")


def is_text_encoder(part: Part) -> bool:
    if part.weights.container is Container.GGUF:
        return is_text_encoder_gguf(part)
    names = part.family.comfyui_text_encoder
    if names is None or part.is_adapter:
        return False
    if part.match.is_text_encoder:
        return True
    return part.is_transformers and (not names.only_these_sizes or _size_of(part) is not None)


def text_encoder_fit(part: Part, target: Target) -> Fit | str:
    """Says how well ComfyUI takes the text encoder as that target, or else why it does not."""
    is_gguf = target.container is Container.GGUF
    if part.weights.container is Container.GGUF:
        return Fit.ON_REQUEST if is_gguf else "a text encoder's GGUF can only be requantized"
    names = _names_of(part)
    size = _size_of(part)
    applies_scales = names.applies_scales and (size is None or size.applies_scales)
    if not applies_scales and target.name in QUANTIZED_WRITERS:
        title = size.title if size else _own_family(part).title
        return f"ComfyUI ignores the scales of {title}, and would compute garbage (fp8-plain has none)"
    if is_gguf:
        return Fit.AFTER_RENAMING if names.gguf_architecture else "ComfyUI-GGUF is not known to load it"
    if part.is_transformers:
        return Fit.AFTER_RENAMING
    # A file like this was more likely saved for other code, and its other loader takes every target.
    has_lost_its_config = size is None and part.weights.stem in STANDARD_STEMS
    if has_lost_its_config or not applies_scales:
        return Fit.ON_REQUEST
    return Fit.AS_IT_IS if part.match.has_comfyui_names else Fit.AFTER_RENAMING


def with_text_encoder_names(model: Model) -> Model:
    """Gives each text encoder ComfyUI's names and its tokenizer. A file that has them stays as it is."""
    notes: list[str] = []
    parts = [_as_comfyui_loads_it(part, notes) if is_text_encoder(part) else part for part in model.parts]
    return model.with_parts(parts, *notes)


def _as_comfyui_loads_it(part: Part, notes: list[str]) -> Part:
    if part.weights.container is Container.GGUF:
        return replace(part, match=replace(part.match, is_text_encoder=True, has_comfyui_names=True))
    names = _names_of(part)
    size = _size_of(part)
    had_names = part.match.has_comfyui_names
    if not had_names:
        part = _renamed_part(part, size, notes)
    tensors = part.checkpoint.tensors
    has_tokenizer = names.tokenizer_tensor in tensors or (size is not None and size.has_own_tokenizer)
    if not names.tokenizer or has_tokenizer:
        return part
    rows = Measurements.of(tensors).vocabulary
    if tokenizer := tokenizer_tensor(part.weights, names, rows):
        if size and rows:
            notes += notes_on_other_vocabulary(tokenizer, rows)
        return part.with_tensors(by_new_name([*tensors.items(), (names.tokenizer_tensor, tokenizer)]))
    cause = f"ComfyUI reads the tokenizer from the weights file, but the source has no {names.tokenizer}."
    remedy = "Copy it from the original model beside the weights, and convert their folder."
    if not had_names:
        raise HubconvError(cause, remedy, "For a pipeline, give its whole folder, and name the component.")
    # Custom nodes load such a file with a tokenizer of their own.
    notes.append(f"{cause} {remedy}")
    return part


def _renamed_part(part: Part, size: EncoderSize | None, notes: list[str]) -> Part:
    # Another library's scales would be parted from their weights, or mean nothing to ComfyUI.
    part = dequantized(part)
    refuse_quantized(part)
    names = _names_of(part)
    tensors = _renamed(part.checkpoint.tensors, names, size)
    if size:
        check_settings(part, names, size)
    elif names.sizes:
        notes.append(note_on_other_size(part, names, Measurements.of(tensors)))
    match = Match(_own_family(part), is_text_encoder=True, has_comfyui_names=True)
    return replace(part.with_tensors(tensors), match=match)


def _own_family(part: Part) -> Family:
    """Gives a relative its family's layer rules, since those of the catalogue need transformers' names."""
    if part.family.linear:
        return part.family
    return relative_of(part.config) or part.family


def _names_of(part: Part) -> TextEncoderNames:
    return part.family.comfyui_text_encoder or TextEncoderNames()


def _size_of(part: Part) -> EncoderSize | None:
    names = _names_of(part)
    renamed = {_new_name(name, names.prefixes): tensor for name, tensor in part.checkpoint.tensors.items()}
    return Measurements.of(_with_shared_embedding(renamed)).size_among(names)


def _renamed(
    tensors: Mapping[str, Tensor], names: TextEncoderNames, size: EncoderSize | None
) -> dict[str, Tensor]:
    prefixes = (*size.prefixes, *names.prefixes) if size else names.prefixes
    named = [
        (_new_name(name, prefixes), tensor)
        for name, tensor in _with_shared_embedding(tensors).items()
        if not name.startswith(names.unused)
    ]
    return by_new_name((name, tensor) for name, tensor in named if not _is_never_run(name, size))


def _with_shared_embedding(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    own, shared = _T5_EMBEDDINGS
    if own in tensors and shared not in tensors:
        return {**tensors, shared: tensors[own]}
    return tensors


def _new_name(name: str, prefixes: Iterable[tuple[str, str]]) -> str:
    for pattern, prefix in prefixes:
        if found := re.match(pattern, name):
            return found.expand(prefix) + name[found.end() :]
    return name


def _is_never_run(name: str, size: EncoderSize | None) -> bool:
    if size is None or size.used_layers is None:
        return False
    layer = LAYER.match(name)
    return layer is not None and int(layer[1]) >= size.used_layers
