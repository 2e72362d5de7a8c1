"""A base for `--onto` that is a diffusers component's config.json, with no weights beside it."""

from dataclasses import dataclass
from functools import cached_property

from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file
from hubconv_core.models.denoiser_fit import DenoiserFit
from hubconv_core.models.recognition import recognise
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model, Part, without_quantization_settings
from hubconv_core.source.side_files import licences_of
from hubconv_core.source.tree import Tree, join
from hubconv_core.source.weight_sets import WeightSet, find_weight_sets
from hubconv_core.tables.containers import Container
from hubconv_core.tensor import Checkpoint

_CONFIG = "config.json"
_GIVE_WEIGHTS = Phrase("Give --onto the denoiser's folder, with its weights.")


@dataclass(frozen=True, eq=False)
class NoWeights(WeightSet):
    """Stands where the weights would be. Its one file is the config, which messages and receipts name."""

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint({}, {})


def has_only_config(base: Model) -> bool:
    return isinstance(base.parts[0].weights, NoWeights)


def config_only_model(tree: Tree, name: str, folder: str) -> Model | None:
    """Gives a model without tensors, or None unless the folder has diffusers' configs and no weights."""
    prefix = f"{folder}/" if folder else ""
    # A download of just the JSON files has an index, but none of its shards.
    stored = [each for each in find_weight_sets(tree) if each.files and each.container is not Container.PNG]
    if any(weights.label.startswith(prefix) for weights in stored):
        return None
    if join(folder, "model_index.json") in tree.files:
        raise HubconvError(
            f"{name} is a pipeline with configs, and no weights.",
            Phrase("Give --onto the folder of its denoiser, such as transformer or unet."),
        )
    path = join(folder, _CONFIG)
    config = json_file.read_object(tree.files[path]) if path in tree.files else {}
    if "_class_name" not in config:
        return None
    # Those settings describe weights that are not there.
    config = without_quantization_settings(config)
    match = recognise({}, config)
    if not match.blueprint or not match.blueprint.diffusers:
        raise HubconvError(
            f"{name} has no weights, and its {str(config['_class_name'])[:200]} is no diffusers denoiser "
            "whose tensors hubconv knows.",
            _GIVE_WEIGHTS,
        )
    if not DenoiserFit(match.blueprint, config, {}).differences.missing:
        raise HubconvError(
            f"{name} has no weights, and its {_CONFIG} states none of the model's sizes.", _GIVE_WEIGHTS
        )
    weights = NoWeights(tree, folder, "diffusion_pytorch_model", (path,), None, Container.SAFETENSORS)
    part = Part(weights, folder="", match=match, primary=True, checkpoint=weights.checkpoint, config=config)
    return Model(name, (part,), licences_of(tree.files) | {_CONFIG: tree.files[path]}, {}, ())
