"""Lays a checkpoint's weights against what vLLM builds for its class."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

from hubconv_core.loaders.compressed_tensors.ignored_layers import endings_in
from hubconv_core.models.blueprint import numbers_in, pattern_of, with_numbers
from hubconv_core.models.vllm_models import EXPERT_NAMES, Layer, VllmModel, vllm_model
from hubconv_core.source.model import Part
from hubconv_core.tensor import Spec

_EXPERTS = re.compile(r"(.*\.experts)\.")
_OTHER_EXPERT_NAMES = ("w1", "w3", "w2")
_FUSED_IN_EXPERTS = (EXPERT_NAMES[:2], _OTHER_EXPERT_NAMES[:2])


class VllmLayers:
    def __init__(self, part: Part) -> None:
        self.model = vllm_model(part.config)
        self._entry = self.model or VllmModel()
        self._family = part.family
        self._tensors = part.checkpoint.tensors
        # A plan asks about each weight several times, and a large model has thousands of experts.
        self._found: dict[str, Layer | None] = {}
        self._neighbours = _united([*self._entry.fused_layers, *part.family.fused_layers, *_FUSED_IN_EXPERTS])

    def layer(self, weight_name: str) -> Layer | None:
        """Gives what vLLM was seen to do with the weight, if a tiny model had one like it."""
        if weight_name not in self._found:
            self._found[weight_name] = self._entry.layers.get(self._entry.key_of(weight_name))
        return self._found[weight_name]

    def joined_as(self, weight_name: str) -> str | None:
        """Names the first of the layers that vLLM joins into one matrix with this weight, if it does."""
        if not weight_name.endswith(".weight"):
            return None
        if layer := self.layer(weight_name):
            return _in_the_block_of(weight_name, layer.fused_with) if layer.fused_with else None
        parent, dot, name = weight_name.removesuffix(".weight").rpartition(".")
        return f"{parent}.{self._neighbours[name][0]}" if dot and name in self._neighbours else None

    def scale_group(self, weight_name: str) -> str | None:
        """Labels the weights that share an overall scale: those that vLLM or the family file joins."""
        first = self.joined_as(weight_name)
        return self._family.fused_group(f"{first}.weight" if first else weight_name) or first

    def joined_with(self, weight: Spec) -> Sequence[Spec]:
        """Lists the parts of the matrix that this weight is in, from top to bottom where that is known."""
        return self._joined.get(self.joined_as(weight.name), ())

    def stack_of(self, tensor_name: str) -> str | None:
        """Names the module whose experts vLLM holds in one tensor, if this tensor belongs to them."""
        if layer := self.layer(tensor_name):
            return tensor_name.removesuffix(".weight").rpartition(".")[0] if layer.is_experts else None
        found = _EXPERTS.match(tensor_name)
        return found[1] if found else None

    def endings_for(self, weight_name: str) -> list[str]:
        """Gives what `ignore` must match to keep a layer, if the checkpoint's own name will not do."""
        layer = self.layer(weight_name)
        return [with_numbers(each, numbers_in(weight_name)) for each in layer.ignored_as] if layer else []

    def endings_for_stack(self, stack: str) -> list[str]:
        """Gives what `ignore` must match to keep a layer's experts."""
        seen = self._entry.experts_ignored_as.get(self._entry.block_key_of(stack), ())
        endings = [with_numbers(ending, numbers_in(stack)) for ending in seen]
        if not endings:
            endings = [f"{_without_wrappers(stack)}.0.{name}" for name in _OTHER_EXPERT_NAMES]
        # SGLang asks under the usual names, whatever the model calls them.
        first_expert = max(endings, key=len).rpartition(".")[0]
        return [*endings, *(f"{first_expert}.{name}" for name in EXPERT_NAMES)]

    @cached_property
    def _joined(self) -> dict[str | None, list[Spec]]:
        groups: dict[str | None, list[Spec]] = defaultdict(list)
        for name, tensor in self._tensors.items():
            if len(tensor.shape) == 2 and not _EXPERTS.match(name) and (first := self.joined_as(name)):
                groups[first].append(tensor)
        for weights in groups.values():
            weights.sort(key=self._position)
        return groups

    def _position(self, weight: Spec) -> int:
        if layer := self.layer(weight.name):
            return layer.position
        name = weight.name.split(".")[-2]
        return self._neighbours[name].index(name)


_LAYERS: WeakKeyDictionary[Part, VllmLayers] = WeakKeyDictionary()


def layers_of(part: Part) -> VllmLayers:
    if part not in _LAYERS:
        _LAYERS[part] = VllmLayers(part)
    return _LAYERS[part]


def _united(groups: Iterable[Sequence[str]]) -> dict[str, list[str]]:
    """Gives each layer's group. Groups that share a layer become one."""
    united: dict[str, list[str]] = {}
    for group in groups:
        earlier = (member for layer in group for member in united.get(layer, ()))
        members = list(dict.fromkeys([*earlier, *group]))
        united.update(dict.fromkeys(members, members))
    return united


def _in_the_block_of(weight_name: str, key: str) -> str:
    """Names the layer with that key, in the same block as the weight."""
    words = pattern_of(weight_name).split(".")
    block_length = max((number + 1 for number, word in enumerate(words) if word == "#"), default=0)
    return ".".join(weight_name.split(".")[:block_length]) + key.rpartition("#")[2]


def _without_wrappers(module: str) -> str:
    endings = endings_in(module)
    return next(each for each in endings if not each.startswith(("model.", "language_model.")))
