"""Finds the layers that a compressed-tensors config must tell the loader to leave alone."""

import re
from collections.abc import Sequence

from hubconv_core.errors import HubconvError
from hubconv_core.models.family import Family
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.tensor import Spec

# The loader matches its own module names, which differ from the file's in these prefixes.
_WRAPPERS = re.compile(r"^((model|language_model|bert|roberta|distilbert|electra|mpnet)\.)+")
# Covers tied heads and new task heads, which are Linear modules with no tensor in the file.
_OUTSIDE_BLOCKS = r"(?!.*\.\d+\.).*"
_EXPERT = re.compile(r"(.*\.experts)\.")


def is_expert(tensor: Spec) -> bool:
    return bool(_EXPERT.match(tensor.name))


def _module(item: Item) -> str:
    return item.tensor.name.removesuffix(".weight")


def _as_loaded(module: str, family: Family) -> str:
    for old, new in family.modules_on_load.items():
        module = module.replace(old, new)
    return module


def ignore_list(items: Sequence[Item], family: Family) -> list[str]:
    """Gives patterns for every Linear that the loader builds and that has no scale."""
    quantized = [_module(item) for item in items if not item.kept]
    kept = [_module(i) for i in items if i.kept and len(i.tensor.shape) == 2 and _module(i) != i.tensor.name]
    broad = [
        pattern
        for pattern in (_OUTSIDE_BLOCKS, *family.renamed_on_load)
        if not any(map(re.compile(pattern).match, quantized))
    ]
    covered = re.compile("|".join(broad) or "(?!)")
    modules = dict.fromkeys([*kept, *(_as_loaded(name, family) for name in kept)])
    tails = {module: _WRAPPERS.sub("", module) for module in modules if not covered.match(module)}
    depths = {tail.count(".") + 1 for tail in tails.values()}
    endings = {".".join(name.split(".")[-depth:]) for depth in depths for name in quantized}
    ignore = ["lm_head"] if "lm_head" not in quantized else []
    ignore += [f"re:{pattern}" for pattern in broad]
    ignore += [
        module if tail in endings else rf"re:(.*\.)?{re.escape(tail)}$" for module, tail in tails.items()
    ]
    return ignore


def check_experts_agree(items: Sequence[Item]) -> None:
    layers: dict[str, bool] = {}
    for item in items:
        name = item.tensor.name
        expert = _EXPERT.match(name)
        if not expert or len(item.tensor.shape) < 2:
            continue
        if layers.setdefault(expert[1], bool(item.kept)) != bool(item.kept):
            raise HubconvError(
                f"Only part of {expert[1]} would be quantized, but the loader stacks a layer's experts into "
                "one tensor.",
                Phrase("Keep all of them (--keep={}) or none.", expert[1]),
            )
