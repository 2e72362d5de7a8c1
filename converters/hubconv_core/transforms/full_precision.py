"""Reads a part as floats, for the transforms that move its tensors to another layout."""

from hubconv_core.source.model import Part
from hubconv_core.transforms.all_in_one import other_component_names
from hubconv_core.transforms.dequantize import dequantized, refuse_unread


def in_full_precision(part: Part) -> Part:
    """Decodes the part, or refuses it if its form is not known. A checkpoint's other components stay."""
    part = dequantized(part)
    refuse_unread(part, other_component_names(part))
    return part
