"""The `quantization_config` that tells transformers and vLLM which layers have scales."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hubconv_core.errors import HubconvError
from hubconv_core.families.family import Family
from hubconv_core.plan import Item

# The loader matches its own module names, which differ from the file's in these prefixes.
_WRAPPERS = re.compile(r"^((model|language_model|bert|roberta|distilbert|electra|mpnet)\.)+")
# Covers tied heads and new task heads, which are Linear modules with no tensor in the file.
_OUTSIDE_BLOCKS = r"(?!.*\.\d+\.).*"
_EXPERT = re.compile(r"(.*\.experts)\.")
_FUSED_BY_VLLM = re.compile(r"(.*\.)(?:[qkv]|(gate|up))_proj$")


def quantization_config(items: Sequence[Item], family: Family) -> dict[str, Any]:
    _check_experts_agree(items)
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
    group = {
        "targets": ["Linear"],
        "format": "float-quantized",
        "input_activations": None,
        "weights": weights,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": _ignore_list(items, family),
    }


def vllm_notes(items: Sequence[Item]) -> list[str]:
    groups: dict[tuple[str, bool], set[bool]] = defaultdict(set)
    for item in items:
        if fused := _FUSED_BY_VLLM.match(_module(item)):
            groups[fused[1], bool(fused[2])].add(bool(item.kept))
    if any(len(kinds) > 1 for kinds in groups.values()):
        return ["vLLM cannot load this: it fuses q, k and v, and gate and up, and --keep took only some."]
    return []


def _module(item: Item) -> str:
    return item.tensor.name.removesuffix(".weight")


def _ignore_list(items: Sequence[Item], family: Family) -> list[str]:
    """Every Linear that the loader builds must either have a scale or be matched here."""
    quantized = [_module(item) for item in items if not item.kept]
    kept = [_module(i) for i in items if i.kept and len(i.tensor.shape) == 2 and _module(i) != i.tensor.name]
    broad = [
        pattern
        for pattern in (_OUTSIDE_BLOCKS, *family.renamed_on_load)
        if not any(map(re.compile(pattern).match, quantized))
    ]
    covered = re.compile("|".join(broad) or "(?!)")
    endings = {name[dot.start() :] for name in quantized for dot in re.finditer(r"^|(?<=\.)", name)}
    ignore = ["lm_head"] if "lm_head" not in quantized else []
    ignore += [f"re:{pattern}" for pattern in broad]
    for module in kept:
        if not covered.match(module):
            tail = _WRAPPERS.sub("", module)
            ignore.append(module if tail in endings else rf"re:(.*\.)?{re.escape(tail)}$")
    return ignore


def _check_experts_agree(items: Sequence[Item]) -> None:
    layers: dict[str, bool] = {}
    for item in items:
        name = item.tensor.name
        expert = _EXPERT.match(name)
        if not expert or len(item.tensor.shape) < 2:
            continue
        if layers.setdefault(expert[1], bool(item.kept)) != bool(item.kept):
            raise HubconvError(
                f"Only part of {expert[1]} would be quantized, but the loader stacks a layer's experts into "
                f"one tensor. Keep all of them (--keep '{expert[1]}') or none."
            )
