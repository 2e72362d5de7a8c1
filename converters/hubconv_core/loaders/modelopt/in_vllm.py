"""Which outputs in Model-Optimizer's layout vLLM reads (its quantization/modelopt.py, in version 0.36)."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from hubconv_core.loaders.compressed_tensors.vllm_layers import VllmLayers, layers_of
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import NVFP4

# Each `quant_algo` of ours that vLLM takes, and the `group_size` that its kernels need.
_ALGORITHMS = {"FP8": None, "NVFP4": NVFP4.block}


def vllm_reads(part: Part, items: Sequence[Item], settings: Mapping[str, Any]) -> bool:
    """Tells whether vLLM would load these items rightly, under that `quantization_config`."""
    if (settings["quant_algo"], settings.get("group_size")) not in _ALGORITHMS.items():
        return False
    layers = layers_of(part)
    if not part.is_transformers or part.folder or not layers.model or not layers.model.was_loaded:
        return False
    matrices = [item for item in items if len(item.tensor.shape) > 1]
    if not all(_is_found(layers, item) for item in matrices):
        return False
    # The parts of a fused layer must all be kept, or all share their overall scale.
    forms: dict[str, set[object]] = defaultdict(set)
    for item in matrices:
        if first := layers.joined_as(item.tensor.name):
            forms[first].add(None if item.kept else item.scale_group)
    return all(len(each) == 1 for each in forms.values())


def _is_found(layers: VllmLayers, item: Item) -> bool:
    """Tells whether vLLM learns from this layout's `ignore` whether the weight is quantized."""
    name = item.tensor.name
    if layers.stack_of(name):
        return False
    if item.kept:
        return not layers.endings_for(name)
    layer = layers.layer(name)
    return layer is not None and layer.takes_scales
