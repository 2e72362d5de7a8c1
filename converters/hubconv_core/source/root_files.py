"""Judges the weights that lie in a pipeline's root, beside its folders."""

import re
from collections.abc import Collection, Sequence

from hubconv_core.models.recognition import Match, recognise
from hubconv_core.source.model import sign_of_quantization
from hubconv_core.source.weight_sets import WeightSet
from hubconv_core.tensor import Checkpoint, Tensor

_ADAPTER_TENSOR = re.compile(r"[._](lora[._](a|b|up|down)\b|lokr_w|hada_w)", re.IGNORECASE)
_CODES = ("I8", "U8")


def has_quantized_denoiser(weights: WeightSet) -> bool:
    """Tells whether the denoiser is quantized. An fp8 text encoder in the same file does not count."""
    tensors = _denoiser_tensors(weights)
    if any(tensor.dtype in _CODES and len(tensor.shape) == 2 for tensor in tensors.values()):
        return True
    return sign_of_quantization(Checkpoint(tensors, {}), weights.config) is not None


def is_lora(names: Collection[str]) -> bool:
    """Tells whether most of these tensors are a LoRA's. Its alphas and differences are the rest."""
    return 2 * sum(bool(_ADAPTER_TENSOR.search(name)) for name in names) > len(names)


def stands_for(single: WeightSet, denoisers: Sequence[WeightSet]) -> bool:
    """Tells whether a file in the root is the pipeline's denoiser again, and no less precise.

    A LoRA or a ControlNet can have the names by which a denoiser is recognised, so size counts too.
    """
    if any(map(_ADAPTER_TENSOR.search, single.checkpoint.tensors)):
        return False
    if not denoisers:
        return True
    if has_quantized_denoiser(single) and not all(map(has_quantized_denoiser, denoisers)):
        return False
    known = [weights for weights in denoisers if _match(weights).is_denoiser]
    return not known or any(_is_same_model(single, weights) for weights in known)


def _is_same_model(single: WeightSet, denoiser: WeightSet) -> bool:
    if _match(single).family.title != _match(denoiser).family.title:
        return False
    # Packed weights have fewer elements than parameters.
    return has_quantized_denoiser(single) or 2 * _parameters(single) > _parameters(denoiser)


def _match(weights: WeightSet) -> Match:
    return recognise(weights.checkpoint.tensors, weights.config)


def _denoiser_tensors(weights: WeightSet) -> dict[str, Tensor]:
    prefix = _match(weights).prefix
    return {name: tensor for name, tensor in weights.checkpoint.tensors.items() if name.startswith(prefix)}


def _parameters(weights: WeightSet) -> int:
    return sum(tensor.count for tensor in _denoiser_tensors(weights).values())
