"""Tells which quantized layers of a source an output copied, and which it decoded.

Both are right, and versions differ in which they do. A copy is compared byte for byte, and the rest by value.
"""

from collections.abc import Collection
from dataclasses import replace

from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.formats.safetensors import QUANTIZATION_METADATA
from hubconv_core.models.recognition import recognise
from hubconv_core.source.model import Part, quantization_settings
from hubconv_core.tables.targets import Target
from hubconv_core.tensor import Checkpoint
from hubconv_core.transforms.all_in_one import names_beside_denoiser, other_component_names
from hubconv_core.transforms.dequantize import with_layers_decoded
from hubconv_core.transforms.markers import with_marker_tensors
from hubconv_core.transforms.scaled_layers import tensors_beside
from hubconv_core.transforms.unscaled_fp8 import OLDER_MARKER


def as_converted(part: Part, output: Checkpoint) -> Part:
    """Gives the source's part with each layer decoded that the output does not hold as it was stored."""
    if quantization_settings(part.config):
        return part
    if QUANTIZATION_METADATA not in output.metadata:
        part = replace(part, checkpoint=with_marker_tensors(part.checkpoint))
    tensors = part.checkpoint.tensors

    def was_decoded(name: str) -> bool:
        found = output.tensors.get(name)
        if found is None:
            return name.endswith(OLDER_MARKER)
        lost_scales = tensors_beside(name, tensors) and not tensors_beside(name, output.tensors)
        return found.dtype != tensors[name].dtype or bool(lost_scales)

    narrow = (name for name, tensor in tensors.items() if tensor.dtype not in FULL_PRECISION)
    return with_layers_decoded(part, set(filter(was_decoded, narrow)))


def copied_names(output: Checkpoint, part: Part | None, target: Target) -> Collection[str]:
    """Names the output's tensors whose scales, if they have any, are the source's and not hubconv's."""
    if part is None:
        return names_beside_denoiser(output.tensors, recognise(output.tensors, {}))
    if not (part.primary and target.quantizes):
        return output.tensors
    tensors = part.checkpoint.tensors
    return {name for name in other_component_names(part) if tensors[name].dtype not in FULL_PRECISION}
