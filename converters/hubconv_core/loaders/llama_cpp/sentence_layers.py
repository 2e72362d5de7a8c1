"""What sentence-transformers does around a model to embed a text, as far as a GGUF can state it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gguf import Keys, PoolingType

from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import json_file
from hubconv_core.loaders.llama_cpp.architecture import Architecture
from hubconv_core.loaders.llama_cpp.changes import check_length
from hubconv_core.loaders.llama_cpp.stated import ModelKeys
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model, Part
from hubconv_core.source.sentence_models import MODULES_FILE, SETTINGS_FILE, SentenceModule
from hubconv_core.source.tree import join
from hubconv_core.tensor import Tensor

# llama.cpp normalizes embeddings by default.
_COMPUTED_ORDER = re.compile(r"Transformer Pooling( Dense)*( Normalize)?")
POOLING_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_OLD_MODE_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}
# llama.cpp names a Dense layer after its usual place among the modules.
_FIRST_DENSE = 2


def pooling_keys(modules: Sequence[SentenceModule], files: Mapping[str, Blob]) -> ModelKeys:
    """Gives the key that makes llama.cpp pool as the model does."""
    kinds = [module.kind for module in modules]
    if not _COMPUTED_ORDER.fullmatch(" ".join(kinds)):
        raise _not_computed(f"{MODULES_FILE} runs {some_of(kinds[1:], 6)} after the model")
    settings = module_settings(modules[1], files)
    modes = _modes(settings)
    if len(modes) != 1 or modes[0] not in POOLING_MODES:
        raise _not_computed(
            f"The model pools its tokens by {some_of(modes) or 'a method that is not stated'}"
        )
    if settings.get("include_prompt") is False and POOLING_MODES[modes[0]] is PoolingType.MEAN:
        raise _not_computed("The model leaves the prompt out of its mean")
    return {Keys.LLM.POOLING_TYPE: int(POOLING_MODES[modes[0]])}


def dense_layers(
    modules: Sequence[SentenceModule], model: Model, architecture: Architecture
) -> tuple[dict[str, Tensor], ModelKeys]:
    """Gives the tensors and keys of the Dense layers that follow the pooling."""
    folders = [module.folder for module in modules if module.kind == "Dense"]
    if len(folders) > architecture.dense_layers:
        raise _not_computed(
            f"{MODULES_FILE} runs Dense after the model, more often than llama.cpp's {architecture.kind} can"
        )
    tensors: dict[str, Tensor] = {}
    keys: ModelKeys = {}
    width = architecture.width
    for number, folder in enumerate(folders, _FIRST_DENSE):
        role = f"dense_{number}"
        own = _dense_tensors(_part_in(folder, model), may_have_bias=architecture.dense_has_bias)
        tensors |= {f"{role}.{kind}": replace(each, name=f"{role}.{kind}") for kind, each in own.items()}
        check_length(own["weight"], -1, width)
        keys[f"{{arch}}.{role}_feat_in"] = width
        width = own["weight"].shape[0]
        keys[f"{{arch}}.{role}_feat_out"] = width
    if width != architecture.width and len(folders) > 1:
        raise _not_computed("The second Dense layer does not end at the model's width")
    if width != architecture.width:
        keys[Keys.LLM.EMBEDDING_LENGTH_OUT] = width
    return tensors, keys


def notes_on_input(files: Mapping[str, Blob]) -> Iterator[str]:
    """Tells of what sentence-transformers does to a text before the tokenizer, and llama.cpp does not."""
    if SETTINGS_FILE in files:
        prompts = json_file.read_object(files[SETTINGS_FILE]).get("prompts")
        stated = prompts.items() if isinstance(prompts, dict) else ()
        for name, prompt in stated:
            if name in ("query", "document", "passage") and prompt:
                yield f"llama.cpp adds no prompt, so put this before each {name}: {str(prompt)[:300]!r}"
    model_settings = files.get("sentence_bert_config.json")
    if model_settings and json_file.read_object(model_settings).get("do_lower_case"):
        yield "sentence-transformers puts this model's input in lower case, so do that for llama.cpp."


def module_settings(module: SentenceModule, files: Mapping[str, Blob]) -> Mapping[str, object]:
    path = join(module.folder, "config.json")
    return json_file.read_object(files[path]) if path in files else {}


def _part_in(folder: str, model: Model) -> Part:
    for part in model.set_aside:
        if part.folder == folder:
            return part
    raise HubconvError(
        f"{MODULES_FILE} names a Dense layer in {folder[:200]}, which has no weights.", "Download it again."
    )


def _dense_tensors(part: Part, *, may_have_bias: bool) -> dict[str, Tensor]:
    activation = str(part.config.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation != "Identity" or part.config.get("use_residual"):
        raise _not_computed(f"The Dense layer in {part.folder} is more than a linear map")
    tensors = {name.removeprefix("linear."): each for name, each in part.checkpoint.tensors.items()}
    allowed = {"weight", "bias"} if may_have_bias else {"weight"}
    if "weight" not in tensors or not tensors.keys() <= allowed:
        raise _not_computed(f"The Dense layer in {part.folder} holds {some_of(part.checkpoint.tensors)}")
    return tensors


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
