"""Which family a checkpoint belongs to, from its tensor names and config."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from hubconv_core.models.blueprint import Blueprint
from hubconv_core.models.catalogue import catalogued, catalogued_denoiser
from hubconv_core.models.family import (
    Family,
    NameStyle,
    Signature,
    built_in,
    catalogue_family,
    general_families,
)
from hubconv_core.models.prefixes import COMFYUI_PREFIXES, TRAINERS_PREFIXES


@dataclass(frozen=True)
class Match:
    """A checkpoint's family, and how its tensors are named."""

    family: Family
    # What wraps the denoiser's names, as in a file that also holds a VAE.
    prefix: str = ""
    # Whether the signature of a denoiser was found.
    is_denoiser: bool = False
    # Whether it is a text encoder in one file, with no config, as ComfyUI loads it.
    is_text_encoder: bool = False
    # Whether those loaders read the names as they are.
    has_comfyui_names: bool = False
    has_diffusers_names: bool = False
    # The names are ComfyUI's, under a trainer's prefix that it does not look for.
    wrapped_comfyui: bool = False
    # The family is a fallback: nothing identified the model.
    guessed: bool = False
    # What transformers or diffusers builds for it. A model with a family of the user's choice has none.
    blueprint: Blueprint | None = None

    def with_blueprint(self, blueprint: Blueprint) -> "Match":
        family = catalogue_family().with_traits_of(self.family) if self.guessed else self.family
        return replace(self, family=family, guessed=False, blueprint=blueprint)

    def with_denoiser_blueprint(self, blueprint: Blueprint) -> "Match":
        """Adds what diffusers builds. A guessed family stays a guess, but takes the name of the class."""
        if not self.guessed:
            return replace(self, blueprint=blueprint)
        family = self.family.model_copy(update={"title": blueprint.model_type})
        return replace(self, family=family, blueprint=blueprint)


def recognise(names: Container[str], config: Mapping[str, Any], chosen: Family | None = None) -> Match:
    """Finds the family by tensor names, or else by the config's model type. `chosen` overrides both."""
    known = _by_model_type(config)
    if chosen:
        match = _by_signature([chosen], names, config) or Match(chosen)
    else:
        match = _by_names(names, config, known)
    traits = known or relative_of(config)
    if traits and traits is not match.family and not match.is_denoiser:
        match = replace(match, family=match.family.with_traits_of(traits))
    if chosen is None and (blueprint := catalogued_denoiser(config)):
        return match.with_denoiser_blueprint(blueprint)
    replaces_catalogue = chosen is not None and chosen is not catalogue_family()
    if replaces_catalogue or match.is_denoiser or not is_transformers(config):
        return match
    blueprint = catalogued(config["model_type"])
    return match.with_blueprint(blueprint) if blueprint else match


def relative_of(config: Mapping[str, Any]) -> Family | None:
    """Finds the entry that lists this model type or class among its `relatives`."""
    classes = config.get("architectures")
    labels = [config.get("model_type"), *(classes[:1] if isinstance(classes, list) else [])]
    for family in general_families().values():
        if any(fnmatchcase(str(label), glob) for label in labels for glob in family.relatives):
            return family
    return None


def _by_model_type(config: Mapping[str, Any]) -> Family | None:
    families = general_families().values()
    return next((each for each in families if config.get("model_type") in each.model_types), None)


def _by_names(names: Container[str], config: Mapping[str, Any], known: Family | None) -> Match:
    """Finds a family by its signature. Failing that, gives the `known` one or a fallback."""
    is_known_type = known or (is_transformers(config) and catalogued(config["model_type"]))
    families = general_families() if is_known_type else built_in()
    if match := _by_signature(families.values(), names, config):
        return match
    if known:
        return Match(known)
    fallback = "generic-transformers" if is_transformers(config) else "generic"
    return Match(general_families()[fallback], guessed=True)


def is_transformers(config: Mapping[str, Any]) -> bool:
    # Wan's own config.json has a `model_type` too.
    return isinstance(config.get("model_type"), str) and "_class_name" not in config


def _by_signature(
    families: Collection[Family], names: Container[str], config: Mapping[str, Any]
) -> Match | None:
    denoisers = [family for family in families if not family.comfyui_text_encoder]
    if found := _most_specific(denoisers, names, config, (*COMFYUI_PREFIXES, "", *TRAINERS_PREFIXES)):
        styles = found.styles
        match = Match(found.family, found.prefix, is_denoiser=True)
        if found.prefix in TRAINERS_PREFIXES:
            return replace(match, wrapped_comfyui=NameStyle.COMFYUI in styles)
        return replace(
            match,
            has_comfyui_names=NameStyle.COMFYUI in styles,
            has_diffusers_names=NameStyle.DIFFUSERS in styles,
        )
    # Most language models are named like some text encoder, so a config has the last word.
    if is_transformers(config):
        return None
    encoders = [family for family in families if family.comfyui_text_encoder]
    if found := _most_specific(encoders, names, config, [""]):
        return Match(found.family, is_text_encoder=True, has_comfyui_names=NameStyle.COMFYUI in found.styles)
    return None


@dataclass(frozen=True)
class _Found:
    family: Family
    prefix: str
    signatures: list[Signature]

    @property
    def styles(self) -> set[NameStyle]:
        return {signature.loader for signature in self.signatures}

    @property
    def names_matched(self) -> int:
        return max(len(signature.present) for signature in self.signatures)


def _most_specific(
    families: Iterable[Family], names: Container[str], config: Mapping[str, Any], prefixes: Sequence[str]
) -> _Found | None:
    """Finds the family whose signature lists the most names, since a variant has all that its parent has."""
    found = []
    for family in families:
        suitable = [signature for signature in family.signatures if signature.suits(config)]
        for prefix in prefixes:
            if signatures := [each for each in suitable if each.is_among(names, prefix)]:
                found.append(_Found(family, prefix, signatures))
                break
    return max(found, key=lambda each: each.names_matched, default=None)
