"""Finds the weights that a LoRA's module name means, in any component and under either naming."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hubconv_core.models.all_in_one import DENOISER_NAMES
from hubconv_core.transforms.lora.components import Component
from hubconv_core.transforms.lora.namings import Naming
from hubconv_core.transforms.lora.slots import Slot

# Wrappers that trainers and library versions add or drop.
_WRAPPER = re.compile(r"(?:^|_)(?:(?:base|text|diffusion)_)?model(?=_)|(?:^|_)_orig_mod(?=_)")
# These prefixes say that a key is for the denoiser, and not for which.
_DENOISER = re.compile(
    r"(?:lora_(?:prior_)?unet|lora_transformer|lycoris|transformer|unet|module|net|(?:pipe_)?dit)_"
)
_FURTHER_DENOISER = re.compile(r"(?!lora_)[a-z]+_transformer|transformer_\d+")
_NUMBERED_ENCODER = re.compile(r"(?:lora_(?:prior_)?te(?P<kohya>\d?)|text_encoder(?:_(?P<folder>\d))?)_")
_COMFYUI_ENCODER = re.compile(r"text_encoders_(?:(?P<name>.+?)_)??transformer_")
_T5_LAYER = "encoder_block_"

_Index = Mapping[str, list[list[Slot]]]


@dataclass(frozen=True)
class Address:
    component: Component
    slots: list[Slot]


def _key(module: str) -> str:
    """Gives the form in which names are compared: without wrappers, and with kohya's underscores for dots."""
    return _WRAPPER.sub("", module.replace(".", "_")).lstrip("_")


def _index(naming: Naming) -> _Index:
    """Lists the slots by key. A parameter that is no layer's weight goes by its whole name."""
    layers: dict[str, list[list[Slot]]] = defaultdict(list)
    parameters: dict[str, list[list[Slot]]] = defaultdict(list)
    for name, slots in naming.items():
        found = layers if name.endswith(".weight") else parameters
        readings = found[_key(name.removesuffix(".weight"))]
        if slots not in readings:
            readings.append(slots)
    return {**parameters, **layers}


class Addresses:
    """The addresses of one LoRA's modules. `main` are the components that unmarked keys may be for."""

    def __init__(
        self, components: Sequence[Component], main: Sequence[Component], modules: Sequence[str]
    ) -> None:
        self._main = main
        self._encoders = [each for each in components if each.is_text_encoder]
        self._indices: dict[Component, tuple[_Index, _Index]] = {}
        self._by_prefix: dict[str, list[Component]] = defaultdict(list)
        for component in components:
            if component in main or not component.is_main:
                for prefix in {_key(f"{name}_") for name in component.names if name not in DENOISER_NAMES}:
                    self._by_prefix[prefix].append(component)
        # In a LoRA for two denoisers at once, `transformer.` is the first one's name.
        heads = {module.partition(".")[0] for module in modules}
        self._transformer_is_a_name = any(map(_FURTHER_DENOISER.fullmatch, heads))
        self._hits = {module: self._look_up(module) for module in modules}
        self._votes_for_other_naming: Counter[Component] = Counter()
        for component, key in (hit for hits in self._hits.values() for hit in hits):
            own, other = self._indices[component]
            self._votes_for_other_naming[component] += (key in other) - (key in own)

    def find(self, module: str) -> list[Address]:
        """Lists each way to read the module's name. More than one means that it is ambiguous."""
        addresses = []
        for component, key in self._hits[module]:
            first, second = self._indices[component]
            # One name can mean different rows in the two namings. The LoRA's other names tell which it has.
            if self._votes_for_other_naming[component] > 0:
                first, second = second, first
            addresses += [Address(component, slots) for slots in first.get(key) or second[key]]
        return addresses

    def _look_up(self, module: str) -> list[tuple[Component, str]]:
        for spelling in self._spellings(module):
            for key, candidates in self._readings(_key(spelling)):
                if found := [(each, key) for each in candidates if self._has(each, key)]:
                    return found
        return []

    def _has(self, component: Component, key: str) -> bool:
        if component not in self._indices:
            own, other = component.namings
            self._indices[component] = _index(own), _index(other)
        return any(key in index for index in self._indices[component])

    def _spellings(self, module: str) -> Iterator[str]:
        yield module
        for family in (each.part.family for each in self._main if each.part.family.spellings):
            for name in (f"{module}.weight", module):
                yield family.as_comfyui_spells(name).removesuffix(".weight")

    def _readings(self, key: str) -> Iterator[tuple[str, Sequence[Component]]]:
        """Yields the key without each prefix that it may have, and the components that this prefix means."""
        yield key, self._main
        for prefix, named in self._by_prefix.items():
            if key.startswith(prefix):
                yield _key(key.removeprefix(prefix)), named
        if found := _DENOISER.match(key):
            is_a_name = self._transformer_is_a_name and found[0] == "transformer_"
            candidates = [each for each in self._main if not is_a_name or "transformer" in each.names]
            yield _key(key[found.end() :]), candidates
        if found := _NUMBERED_ENCODER.match(key):
            rest = _key(key[found.end() :])
            number = found["kohya"] or found["folder"] or "1"
            yield rest, self._encoders_called("text_encoder" if number == "1" else f"text_encoder_{number}")
            # kohya's `lora_te_` is a model's only encoder, and trainers disagree on the number of Flux's T5.
            if rest.startswith(_T5_LAYER) or (found["kohya"] == "" and len(self._encoders) == 1):
                yield rest, self._encoders
        if found := _COMFYUI_ENCODER.match(key):
            rest = _key(key[found.end() :])
            name = found["name"] or ""
            yield rest, self._encoders_called(name)
            # The CLIPs have the same layers, so only their names tell them apart.
            if not name.startswith("clip_"):
                yield rest, self._encoders

    def _encoders_called(self, name: str) -> list[Component]:
        return [each for each in self._encoders if name in each.names]
