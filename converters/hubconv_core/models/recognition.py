"""Which family a checkpoint belongs to, from its tensor names and config."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from hubconv_core.models.family import Family, built_in

_COMFYUI_PREFIXES = ("model.diffusion_model.", "model.model.", "net.", "model.", "")
_OTHER_PREFIXES: tuple[str, ...] = ("diffusion_model.", "transformer.", "unet.", "module.", "_orig_mod.")
_OTHER_PREFIXES += ("module.model.", "_orig_mod.model.", "model._orig_mod.", "module._orig_mod.")


@dataclass(frozen=True)
class Match:
    family: Family
    # What wraps the denoiser's names, as in a file that also holds a VAE.
    prefix: str = ""
    # The loaders that read these names as they are.
    loaders: frozenset[str] = frozenset()
    # The family is a fallback: nothing identified the model.
    guessed: bool = False
    # The names are ComfyUI's, under a trainer's prefix that it does not look for.
    wrapped_comfyui: bool = False

    @property
    def is_denoiser(self) -> bool:
        return bool(self.loaders)


def recognise(names: Container[str], config: Mapping[str, Any], chosen: Family | None = None) -> Match:
    if chosen:
        return _by_signature(chosen, names) or Match(chosen)
    families = built_in()
    model_type = config.get("model_type")
    for family in families.values():
        if model_type in family.model_types:
            return Match(family)
    for family in families.values():
        if match := _by_signature(family, names):
            return match
    return Match(families["generic-transformers" if is_transformers(config) else "generic"], guessed=True)


def is_transformers(config: Mapping[str, Any]) -> bool:
    # Wan's own config.json has a `model_type` too.
    return isinstance(config.get("model_type"), str) and "_class_name" not in config


def _by_signature(family: Family, names: Container[str]) -> Match | None:
    for prefix in _COMFYUI_PREFIXES + _OTHER_PREFIXES:
        loaders: set[str] = {
            signature.loader
            for signature in family.signatures
            if all(prefix + name in names for name in signature.present)
            and not any(prefix + name in names for name in signature.absent)
        }
        if loaders:
            if prefix in _OTHER_PREFIXES:
                return Match(family, prefix, frozenset(["native"]), wrapped_comfyui="comfyui" in loaders)
            return Match(family, prefix, frozenset(loaders))
    return None
