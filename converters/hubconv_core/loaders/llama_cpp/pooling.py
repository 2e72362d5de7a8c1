"""The layers that sentence-transformers runs after a model, as far as a GGUF can state them."""

from collections.abc import Mapping

from gguf import Keys, PoolingType

from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import json_file
from hubconv_core.loaders.llama_cpp.architecture import ModelKeys
from hubconv_core.phrases import Phrase
from hubconv_core.source.sentence_models import MODULES_FILE, sentence_modules
from hubconv_core.source.tree import join

# llama.cpp normalizes embeddings by default.
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")
_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_OLD_MODE_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}


def pooling_keys(files: Mapping[str, Blob]) -> ModelKeys:
    """Gives the key that makes llama.cpp embed as the model does. There is none for any other model."""
    modules = sentence_modules(files)
    if others := [module.kind for module in modules if module.kind not in _KNOWN_MODULES]:
        raise _not_computed(f"{MODULES_FILE} runs {some_of(others)} after the model")
    paths = [join(module.folder, "config.json") for module in modules if module.kind == "Pooling"]
    if not paths:
        return {}
    settings = json_file.read_object(files[paths[0]]) if paths[0] in files else {}
    modes = _modes(settings)
    if len(paths) > 1 or len(modes) != 1 or modes[0] not in _MODES:
        raise _not_computed(
            f"The model pools its tokens by {some_of(modes) or 'a method that is not stated'}"
        )
    if settings.get("include_prompt") is False and _MODES[modes[0]] is PoolingType.MEAN:
        raise _not_computed("The model leaves the prompt out of its mean")
    return {Keys.LLM.POOLING_TYPE: int(_MODES[modes[0]])}


def _modes(settings: Mapping[str, object]) -> list[str]:
    if stated := settings.get("pooling_mode"):
        return list(map(str, stated)) if isinstance(stated, list) else [str(stated)]
    # Older versions have a flag for each mode, and that for the mean is on unless it is stated.
    flags = {"pooling_mode_mean_tokens": True, **settings} if settings else {}
    chosen = [
        key.removeprefix("pooling_mode_") for key, is_on in flags.items() if is_on and "pooling_mode_" in key
    ]
    return [_OLD_MODE_NAMES.get(name, name) for name in chosen]


def _not_computed(cause: str) -> HubconvError:
    return HubconvError(
        f"{cause}, and hubconv cannot put that in a GGUF, whose embeddings would then be wrong.",
        Phrase("Use --to=int8 or fp16, which sentence-transformers loads."),
    )
