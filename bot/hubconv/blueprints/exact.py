"""Builds one config's model without weights, and draws a blueprint that holds for that config alone."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from hubconv.blueprints.drafting import AsSeen, draft_section
from hubconv.blueprints.limits import in_proportion_to
from hubconv.blueprints.observation import Shape
from hubconv.blueprints.observing import observe
from hubconv_core.loaders.transformers.quantized import QUANTIZED_WRITERS
from hubconv_core.models.blueprint import Blueprint, ModelClass
from hubconv_core.models.placement import class_in

# These would have transformers fetch or run code, or build quantized layers.
_IGNORED_KEYS = re.compile(r"_.*|auto_map|custom_pipelines|.*_implementation|quantization_config|use_kernels")


def exact_blueprint(config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Blueprint | None:
    try:
        with quietly(), in_proportion_to(shapes):
            model = without_weights(config)
            observation = observe(model, shapes)
    except Exception:
        # A stranger's config can make a model's constructor fail in any way.
        return None
    sections = [draft_section(owner, [owned], AsSeen()) for owner, owned in observation.owners.items()]
    kind = ModelClass(sections=tuple(range(len(sections))), base_prefix=observation.base_prefix)
    return Blueprint(
        model_type=config["model_type"],
        sections=tuple(sections),
        classes={type(model).__name__: kind},
        unused=observation.unused,
        expert_names=observation.expert_names,
        has_transposed_experts=observation.has_transposed_experts,
        failing_targets=() if observation.may_be_quantized else tuple(QUANTIZED_WRITERS),
        is_exact=True,
    )


def without_weights(config: Mapping[str, Any], **options: Any) -> transformers.PreTrainedModel:
    # JSON has no infinity, so transformers saves it in a form of its own.
    values = transformers.PreTrainedConfig._decode_special_floats(harmless(config))
    settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(values)
    kind: Any = getattr(transformers, class_in(config), None) or _registered_class(class_in(config))
    if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
        kind = transformers.MODEL_MAPPING[type(settings)]
    with torch.device("meta"):
        return kind._from_config(settings, attn_implementation="eager", **options)


def _registered_class(name: str) -> type | None:
    """Finds a model class that the calling program has defined."""
    pending = [transformers.PreTrainedModel]
    while pending:
        kind: type = pending.pop()
        if kind.__name__ == name:
            return kind
        pending += kind.__subclasses__()
    return None


def harmless(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in config.items():
        if not _IGNORED_KEYS.fullmatch(key):
            kept[key] = harmless(value) if isinstance(value, dict) else value
    return kept


@contextmanager
def quietly() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
