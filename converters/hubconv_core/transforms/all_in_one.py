"""Tells the denoiser in an all-in-one file from the text encoders, VAE and so on that are beside it."""

from collections.abc import Collection

from hubconv_core.models.prefixes import OTHER_COMPONENTS, TEXT_ENCODERS_PREFIX, USUAL_PREFIX
from hubconv_core.models.recognition import Match
from hubconv_core.source.model import Part, quantization_settings


def other_component_names(part: Part) -> frozenset[str]:
    """Gives the names of the part's tensors that are not its denoiser's."""
    if part.is_transformers or quantization_settings(part.config):
        return frozenset()
    return names_beside_denoiser(part.checkpoint.tensors, part.match)


def names_beside_denoiser(names: Collection[str], match: Match) -> frozenset[str]:
    for prefix in filter(None, (match.prefix, USUAL_PREFIX)):
        if any(name.startswith(prefix) for name in names):
            # A name with no dot is a marker for the whole file, such as `scaled_fp8`.
            return frozenset(name for name in names if "." in name and not name.startswith(prefix))
    if match.is_denoiser:
        return frozenset(name for name in names if name.startswith(OTHER_COMPONENTS))
    return frozenset()


def component_of(name: str) -> str:
    """Gives the start of the name that all the tensors of one component share."""
    depth = 2 if name.startswith(TEXT_ENCODERS_PREFIX) else 1
    return ".".join(name.split(".")[:depth])
