"""The model that is run: the source as transformers would load it, after any merge and LoRAs."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path

from hubconv_core.blob import Blob
from hubconv_core.errors import Cancelled, HubconvError, missing_extra
from hubconv_core.loaders.choice import WrongLoader
from hubconv_core.planner import Planner
from hubconv_core.source.model import Model
from hubconv_core.source.tokenizer_files import MAX_TOKENIZER_BYTES
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.schemes import FP32
from hubconv_core.tables.targets import TARGETS
from hubconv_core.transforms.to_mlx import why_not_generating
from hubconv_core.units import format_size

_LOADER = "transformers"
_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|[\w.-]+\.model")
_BESIDE_IT = re.compile(
    r"(tokenizer_config|special_tokens_map|added_tokens)\.json|merges\.txt|chat_template\.jinja"
)


class CannotRun(HubconvError):
    """This model cannot be run here, whatever memory or disk there is."""

    @classmethod
    def because(cls, failure: str, error: Exception) -> "CannotRun":
        said = " ".join(str(error).split())[:200]
        return cls(f"{failure} ({type(error).__name__}: {said}).", "A newer transformers may know it.")


def language_model_in(planner: Planner, name: str) -> Model:
    """Refuses what headers can rule out. It imports no torch."""
    target = TARGETS[FP32.name]
    try:
        planner.plan(target, _LOADER, Recipe())
        model = planner.model_for(target, _LOADER)
    except Cancelled:
        raise
    except WrongLoader:
        raise _no_language_model(name) from None
    except HubconvError as refusal:
        raise CannotRun(refusal.cause, *refusal.remedies) from refusal
    part = model.primary_parts[0]
    if why_not_generating(part) or part.config.get("is_encoder_decoder"):
        raise _no_language_model(name)
    return model


def check_runnable(model: Model) -> None:
    if not any(map(_VOCABULARY.fullmatch, tokenizer_files_of(model))):
        raise CannotRun(
            f"{model.name} has no tokenizer.", "Save the tokenizer beside the weights with `save_pretrained`."
        )
    if not find_spec("torch") or not find_spec("transformers"):
        refusal = missing_extra("measure", "Running a model")
        raise CannotRun(refusal.cause, *refusal.remedies)


def tokenizer_files_of(model: Model) -> dict[str, Blob]:
    return {
        name: blob
        for name, blob in model.side_files.items()
        if (_VOCABULARY.fullmatch(name) or _BESIDE_IT.fullmatch(name)) and blob.size <= MAX_TOKENIZER_BYTES
    }


def check_scratch(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise HubconvError(
            f"There is too little scratch space to run the model: {format_size(needed)} is needed in the "
            f"folder for temporary files, and {format_size(free)} is free.",
            "Free some, or set TMPDIR to a folder on a larger disk.",
        )


def not_finite(label: str) -> CannotRun:
    return CannotRun(f"{label} computes NaN or infinity.", "Check that the weights are not damaged.")


def _no_language_model(name: str) -> CannotRun:
    return CannotRun(f"hubconv runs only language models that continue a text, and {name} is none.")
