"""The `quantization_config` that tells transformers and vLLM which layers have scales."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hubconv_core.errors import HubconvError
from hubconv_core.models.family import Family
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.targets.cast import with_dtype
from hubconv_core.targets.linear import fused_name
from hubconv_core.tensor import Spec

# The loader matches its own module names, which differ from the file's in these prefixes.
_WRAPPERS = re.compile(r"^((model|language_model|bert|roberta|distilbert|electra|mpnet)\.)+")
# Covers tied heads and new task heads, which are Linear modules with no tensor in the file.
_OUTSIDE_BLOCKS = r"(?!.*\.\d+\.).*"
_EXPERT = re.compile(r"(.*\.experts)\.")
# Each target's format, and how its weights are scaled.
_SCHEMES: dict[str, tuple[str, dict[str, object]]] = {
    "fp8": ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
    "int8": ("pack-quantized", {"num_bits": 8, "type": "int", "strategy": "channel"}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        {
            "num_bits": 4,
            "type": "float",
            "strategy": "tensor_group",
            "group_size": 16,
            "scale_dtype": "torch.float8_e4m3fn",
        },
    ),
    "mxfp8": (
        "mxfp8-quantized",
        {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    ),
}


def is_expert(tensor: Spec) -> bool:
    return bool(_EXPERT.match(tensor.name))


def quantized_config(
    part: Part, items: Sequence[Item], target: str, *, has_input_scales: bool
) -> dict[str, Any]:
    _check_experts_agree(items)
    if target == "mxfp8" and any(is_expert(item.tensor) and not item.kept for item in items):
        raise HubconvError(
            "transformers cannot load experts in MXFP8.", Phrase("Use --to=fp8, or --keep '*.experts'.")
        )
    # These two are expanded to bf16 whatever the rest of the model is.
    config = (
        with_dtype({"dtype": None, **part.config}, "bfloat16")
        if target in ("nvfp4", "mxfp8")
        else part.config
    )
    return {
        **config,
        "quantization_config": _quantization_config(items, part.match.family, target, has_input_scales),
    }


def _quantization_config(
    items: Sequence[Item], family: Family, target: str, has_input_scales: bool
) -> dict[str, Any]:
    format, scaling = _SCHEMES[target]
    format = (
        "int-quantized"
        if target == "int8" and (family.needs_unpacked_weights or has_input_scales)
        else format
    )
    weights = {**scaling, "symmetric": True, "dynamic": False}
    inputs = weights | ({"dynamic": "local"} if target == "nvfp4" else {"strategy": "tensor"})
    group = {
        "targets": ["Linear"],
        "format": format,
        "input_activations": inputs if has_input_scales else None,
        "weights": weights,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": _ignore_list(items, family),
    }


def loader_notes(items: Sequence[Item], target: str) -> list[str]:
    groups: dict[str, set[bool]] = defaultdict(set)
    for item in items:
        if fused := fused_name(item.tensor):
            groups[fused].add(bool(item.kept))
    notes = []
    if any(len(kinds) > 1 for kinds in groups.values()):
        notes.append(
            "vLLM cannot load this: it fuses q, k and v, and gate and up, and only some are quantized."
        )
    if target == "nvfp4" and any(is_expert(item.tensor) and not item.kept for item in items):
        notes.append(
            "Experts have an overall scale of 1, since transformers ignores any other. That costs some "
            "precision."
        )
    return notes


def _module(item: Item) -> str:
    return item.tensor.name.removesuffix(".weight")


def _as_loaded(module: str, family: Family) -> str:
    for old, new in family.modules_on_load.items():
        module = module.replace(old, new)
    return module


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
                "one tensor.",
                Phrase("Keep all of them (--keep '{}') or none.", expert[1]),
            )
