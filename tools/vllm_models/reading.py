"""Reads what a class of vLLM says about itself, for the models of which no tiny one can be loaded."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator

from hubconv_core.models.vllm_models import VllmModel

# An entry of a list in `load_weights`: the fused layer, one of its parts, and that part's place.
_STACKED = re.compile(r"""\(\s*"\.?([\w.]+)",\s*"\.?([\w.]+)",\s*(?:"[qkv]"|\d|\([\d, ]+\))\s*,?\s*\)""")
_EXPERTS = ("experts", "w13")


def listed_classes() -> dict[str, str]:
    """Gives the module of each class that vLLM lists. Draft models for speculative decoding are left out."""
    from vllm.model_executor.models import registry

    others = {*registry._SPECULATIVE_DECODING_MODELS, *registry._TRANSFORMERS_BACKEND_MODELS}
    return {name: module for name, (module, _) in registry._VLLM_MODELS.items() if name not in others}


def read_class(name: str) -> VllmModel:
    from vllm.model_executor.models.registry import ModelRegistry

    model_class = ModelRegistry.models[name].load_model_cls()
    modules = {inspect.getmodule(base) for base in model_class.__mro__}
    own = [module for module in modules if module and re.match(r"vllm\..*models\.", module.__name__)]
    source = "\n".join(inspect.getsource(each) for each in own if "interfaces" not in each.__name__)
    parts: dict[str, dict[str, None]] = defaultdict(dict)
    for fused, part in _fusions(model_class, source):
        parts[fused.strip(".").rpartition(".")[2]][part.strip(".").rpartition(".")[2]] = None
    groups = (tuple(names) for fused, names in sorted(parts.items()) if fused not in _EXPERTS)
    return VllmModel(fused_layers=tuple(dict.fromkeys(group for group in groups if len(group) > 1)))


def _fusions(model_class: type, source: str) -> Iterator[tuple[str, str]]:
    for fused, names in (getattr(model_class, "packed_modules_mapping", None) or {}).items():
        yield from ((fused, name) for name in names)
    mapper = getattr(model_class, "hf_to_vllm_mapper", None)
    for name, (fused, _) in getattr(mapper, "orig_to_new_stacked", {}).items():
        yield fused, name
    yield from _STACKED.findall(source)
