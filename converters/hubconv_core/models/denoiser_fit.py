"""Lays a diffusers folder's tensors against the blueprint of its class, and says how far to trust that."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from hubconv_core.models.blueprint import ALWAYS, Blueprint, pattern_of
from hubconv_core.models.comparison import Differences, compare
from hubconv_core.models.family import NOT_UNDERSTOOD
from hubconv_core.models.layer_choice import DenoiserLayerChoice, Neighbours
from hubconv_core.models.placement import Placement
from hubconv_core.tensor import Spec

# diffusers' `from_pretrained` still reads the older names in some attention layers.
OLD_ATTENTION_NAMES = {
    ".query.": ".to_q.",
    ".key.": ".to_k.",
    ".value.": ".to_v.",
    ".proj_attn.": ".to_out.0.",
}
# `fuse_qkv_projections` adds these beside the layers that they repeat.
_FUSED_COPY = re.compile(r"\.to_(added_)?q?kv\.")
_VERSION_KEY = "_diffusers_version"
_RELEASE = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})")
# A checkpoint with fewer of its class's kinds of tensor is an excerpt, or has another library's names.
_LEAST_SHARE_OF_KINDS = 0.25


class DenoiserFit:
    def __init__(self, blueprint: Blueprint, config: Mapping[str, Any], tensors: Mapping[str, Spec]) -> None:
        assert blueprint.diffusers is not None
        self.blueprint = blueprint
        self.placement = Placement(blueprint, _as_diffusers_reads(config), tensors, blueprint.model_type)
        self._traits = blueprint.diffusers
        self._config = config
        self._tensors = tensors
        self._layer_choice = DenoiserLayerChoice(self._traits.sensitive, Neighbours(tensors))

    @cached_property
    def unplaced_share(self) -> float:
        """Gives the share of the checkpoint's values that the class is not known to have a place for."""
        unplaced = sum(self._tensors[name].count for name in self.placement.unplaced)
        return unplaced / max(1, sum(tensor.count for tensor in self._tensors.values()))

    @property
    def explains_most(self) -> bool:
        return self.unplaced_share < 0.5

    def reason_to_keep(self, tensor: Spec) -> str | None:
        """Says why a tensor with two or more dimensions must stay. Returns None for a weight to quantize."""
        place = self.placement.place_of(tensor.name)
        return self._layer_choice.reason_to_keep(tensor, place) if place else NOT_UNDERSTOOD

    @cached_property
    def differences(self) -> Differences:
        """Compares the tensors with those that the config implies, under whichever prefix they have."""
        found = compare(self.placement, self._tensors)
        unused = found.unused
        if not self.blueprint.is_exact:
            # The catalogue may never have seen the layers that some settings only add together.
            unused = [name for name in unused if self.placement.place_of(name)]
        return replace(found, stray_prefix="", unused=unused)

    @property
    def was_saved_by_diffusers(self) -> bool:
        """Tells a folder that `save_pretrained` wrote from one that was put together by hand."""
        main = self.placement.main
        needed = [name for group in main.section.groups if group.when == ALWAYS for name in group.names]
        found = [name for name in needed if name in main.names]
        return _VERSION_KEY in self._config and len(found) >= _LEAST_SHARE_OF_KINDS * len(needed)

    @property
    def is_sure_of_faults(self) -> bool:
        """Tells whether the differences are faults beyond doubt, which only then are a reason to refuse."""
        if not self.differences.are_faults or not self.was_saved_by_diffusers:
            return False
        # A newer release may have settings that change the tensors.
        if _release(self._config[_VERSION_KEY]) > _release(self._traits.version):
            return False
        if self.differences.misshapen:
            return True
        if self._has_stand_ins:
            return False
        # Settings can remove a kind of layer, or a bias, in ways that the catalogue never saw.
        return (
            self.blueprint.is_exact or self._lacks_a_weight_that_others_have or not self._has_unusual_switch
        )

    @property
    def _lacks_a_weight_that_others_have(self) -> bool:
        main = self.placement.main
        weights = (name for name in self.differences.missing if name.endswith(".weight"))
        return any(pattern_of(name.removeprefix(main.prefix)) in main.names for name in weights)

    def loaded_names(self) -> dict[str, str]:
        """Gives the name that `from_pretrained` loads each tensor under, less the tensors that it drops."""
        dropped = re.compile("|".join(self.blueprint.unused) or "(?!)")
        unplaced = self.placement.unplaced
        ignored = {name for name in unplaced if dropped.search(name)}
        if not self.differences.missing:
            ignored.update(name for name in unplaced if _FUSED_COPY.search(name))
        return {name: self._current_name(name) for name in self._tensors if name not in ignored}

    def _current_name(self, name: str) -> str:
        for old, new in OLD_ATTENTION_NAMES.items():
            if (
                old in name
                and self.placement.place_of(name)
                and self.placement.place_for(name.replace(old, new))
            ):
                return name.replace(old, new)
        return name

    @property
    def _has_unusual_switch(self) -> bool:
        """Tells whether a setting that is no size differs from its default, other than an understood flag."""
        for key, value in self._config.items():
            if key.startswith("_") or key in self.blueprint.defaults:
                continue
            is_null_size = value is None and key not in self._traits.switches
            if is_null_size or value != self._traits.switches.get(key, value):
                return True
        return False

    @property
    def _has_stand_ins(self) -> bool:
        """Tells whether each missing layer has an unknown one beside it, as a `to_qkv` in place of `to_q`."""
        modules = {_module_around(name) for name in self.placement.unplaced} - {""}
        return all(_module_around(name) in modules for name in self.differences.missing)


def _as_diffusers_reads(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the settings for which diffusers takes its own default, whatever the config states."""
    ignored = config.get("_use_default_values")
    if not isinstance(ignored, list):
        return dict(config)
    return {key: value for key, value in config.items() if key not in ignored}


def _release(version: object) -> tuple[int, ...]:
    found = _RELEASE.match(str(version))
    return tuple(map(int, found.groups())) if found else ()


def _module_around(tensor_name: str) -> str:
    layer = tensor_name.rpartition(".")[0]
    return layer.rpartition(".")[0]
