"""Reads what a class of vLLM says about itself, for the models of which no tiny one can be loaded."""

import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import ModuleType

from hubconv_core.models.vllm_models import VllmModel

# An entry of a list in `load_weights`: the fused layer, one of its parts, and that part's place.
_STACKED = re.compile(r"""\(\s*"\.?([\w.]+)",\s*"\.?([\w.]+)",\s*(?:"[qkv]"|\d|\([\d, ]+\))\s*,?\s*\)""")
_MODEL_MODULE = re.compile(r"vllm\.(model_executor\.)?models\.(?!interfaces)")
_EXPERTS = ("experts", "w13")


def listed_classes() -> dict[str, str]:
    """Gives the module of each class that vLLM lists. Draft models for speculative decoding are left out."""
    from vllm.model_executor.models import registry

    others = {*registry._SPECULATIVE_DECODING_MODELS, *registry._TRANSFORMERS_BACKEND_MODELS}
    return {name: module for name, (module, _) in registry._VLLM_MODELS.items() if name not in others}


def read_class(name: str) -> VllmModel:
    from vllm.model_executor.models.registry import ModelRegistry

    model_class = ModelRegistry.models[name].load_model_cls()
    own = _model_modules(model_class.__mro__)
    # Many models are put together from the classes of others.
    borrowed = _model_modules(value for module in own for value in vars(module).values())
    source = "\n".join(map(inspect.getsource, dict.fromkeys([*own, *borrowed])))
    parts: dict[str, dict[str, None]] = defaultdict(dict)
    for fused, part in _fusions(model_class, source):
        parts[fused.strip(".").rpartition(".")[2]][part.strip(".").rpartition(".")[2]] = None
    groups = (tuple(names) for fused, names in sorted(parts.items()) if fused not in _EXPERTS)
    return VllmModel(fused_layers=tuple(dict.fromkeys(group for group in groups if len(group) > 1)))


def _model_modules(values: Iterable[object]) -> list[ModuleType]:
    """Lists the modules of vLLM's models in which any classes among these values are defined."""
    names = dict.fromkeys(value.__module__ for value in values if isinstance(value, type))
    return [sys.modules[name] for name in names if _MODEL_MODULE.match(name)]


def _fusions(model_class: type, source: str) -> Iterator[tuple[str, str]]:
    for fused, names in (getattr(model_class, "packed_modules_mapping", None) or {}).items():
        yield from ((fused, name) for name in names)
    mapper = getattr(model_class, "hf_to_vllm_mapper", None)
    for name, (fused, _) in getattr(mapper, "orig_to_new_stacked", {}).items():
        yield fused, name
    yield from _STACKED.findall(source)
