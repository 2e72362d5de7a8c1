"""What else a repo holds around a transformers model, which the user may have meant or may miss."""

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from hubconv_core.blob import Blob
from hubconv_core.errors import some_of
from hubconv_core.models.catalogue import catalogued
from hubconv_core.models.placement import Placement
from hubconv_core.models.recognition import is_transformers
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model
from hubconv_core.source.side_files import SAME_WEIGHTS, is_pickle
from hubconv_core.source.tree import Tree, join
from hubconv_core.source.weight_sets import STANDARD_STEMS, WeightSet
from hubconv_core.tables.containers import Container

_TOKENIZER_FILE = re.compile(
    r"(tokenizer|special_tokens_map|added_tokens|vocab|merges|spiece|chat_template)(_config)?\.(json|txt|model|jinja)"
)
_LEAST_KINDS_OF_TENSOR = 3


def under_standard_name(weights: WeightSet) -> WeightSet:
    """Takes weights of any name for the model that the config beside them describes, if they fit it."""
    is_checkpoint = weights.container in (Container.SAFETENSORS, Container.PICKLE)
    if not is_checkpoint or weights.config or weights.is_adapter:
        return weights
    renamed = replace(weights, name=STANDARD_STEMS[0])
    blueprint = catalogued(renamed.config["model_type"]) if is_transformers(renamed.config) else None
    if not blueprint:
        return weights
    placement = Placement(blueprint, renamed.config, weights.checkpoint.tensors)
    return renamed if len(placement.main.names) >= _LEAST_KINDS_OF_TENSOR else weights


def tokenizer_at_the_top(tree: Tree, side_files: dict[str, Blob]) -> dict[str, Blob]:
    """Gives the repo's tokenizer, for a model in a folder that has none, such as a trainer's checkpoint."""
    if any(map(_TOKENIZER_FILE.fullmatch, side_files)):
        return {}
    return {path: blob for path, blob in tree.files.items() if _TOKENIZER_FILE.fullmatch(path)}


def notes_on_other_weights(
    main: WeightSet, sets: Sequence[WeightSet], left_out: Collection[str]
) -> Iterator[str]:
    beside = [each for each in sets if each.folder == main.folder and each.stem != main.stem]
    if any(each.is_adapter for each in beside):
        yield (
            "The adapter beside the model was left out, and the model's weights were taken to include it. If "
            "they do not, give the adapter's file to --lora."
        )
    further = [
        each.label
        for each in beside
        if each.container is Container.SAFETENSORS or is_pickle(each.label)
        if each.label in left_out and not SAME_WEIGHTS.match(posixpath.basename(each.label))
    ]
    if further:
        yield (
            f"These weights beside the model were left out: {some_of(further)}. Copy any that its code loads."
        )


def advice_on_layout(model: Model) -> Phrase | None:
    """Says how to convert a transformers model that is not where its loaders look for it."""
    part = model.primary_parts[0]
    weights = part.weights
    if model.is_pipeline or len(model.primary_parts) > 1 or part.match.is_denoiser or part.is_adapter:
        return None
    if part.is_transformers and part.folder:
        return Phrase(
            "The model is in a folder. Use --component={} to convert it as a model.", weights.folder
        )
    above = join(posixpath.dirname(weights.folder), "config.json")
    if weights.folder and not part.config and above in weights.tree.files:
        return Phrase("If {} describes {}, move them into one folder.", above, weights.label)
    return None
