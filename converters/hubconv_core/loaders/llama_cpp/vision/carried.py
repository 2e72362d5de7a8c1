"""Finds the mmproj that a GGUF repo holds for one of its language models."""

import re
from dataclasses import replace

from gguf import Keys

from hubconv_core.formats.gguf_keys import StoredKeys
from hubconv_core.loaders.llama_cpp.vision.mmproj import MMPROJ_ARCHITECTURE
from hubconv_core.source.gguf_names import type_in
from hubconv_core.source.mmproj_files import MMPROJ, is_mmproj_name
from hubconv_core.source.model import Part
from hubconv_core.source.weight_sets import WeightSet, find_weight_sets

_BEST_TYPES = ("F16", "FP16", "BF16", "F32", "FP32")
# Each takes a header read.
_MAX_TRIED = 4


def carried_mmproj(model: Part) -> Part | None:
    """Chooses among those beside the model or at the top, by name and by width. F16 is preferred."""
    weights = model.weights
    width = StoredKeys(weights.checkpoint.fields).count(Keys.LLM.EMBEDDING_LENGTH)
    if not width:
        return None
    candidates = [
        each
        for each in find_weight_sets(weights.tree)
        if is_mmproj_name(each.label) and each.folder in (weights.folder, "") and len(each.files) == 1
        if _model_name(weights).startswith(_model_name(each))
    ]
    candidates.sort(key=lambda each: (-len(_model_name(each)), each.folder != weights.folder, _rank(each)))
    for each in candidates[:_MAX_TRIED]:
        if _projects_to(width, StoredKeys(each.checkpoint.fields)):
            return replace(model, weights=each, checkpoint=each.checkpoint, was_quantized=False)
    return None


def _model_name(weights: WeightSet) -> str:
    """Gives the letters and digits of a file's name that tell its model. `mmproj-model-f16` has none."""
    name = weights.name.upper().replace(type_in(weights.name) or "", "").lower()
    return "".join(word for word in re.findall(r"[^\W_]+", name) if word not in (MMPROJ, "model"))


def _rank(weights: WeightSet) -> tuple[int, int]:
    """Sorts the float types first, and then the quantized ones from the largest."""
    dtype = type_in(weights.name)
    place = _BEST_TYPES.index(dtype) if dtype in _BEST_TYPES else len(_BEST_TYPES)
    return place, -weights.size


def _projects_to(width: int, keys: StoredKeys) -> bool:
    widths = map(keys.count, (Keys.ClipVision.PROJECTION_DIM, Keys.ClipAudio.PROJECTION_DIM))
    return keys.architecture == MMPROJ_ARCHITECTURE and width in widths
