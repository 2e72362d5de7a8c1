"""The schemes that transformers reads through compressed-tensors."""

from hubconv_core.loaders.compressed_tensors.forms import FORMS
from hubconv_core.loaders.compressed_tensors.transformers_reader import TRANSFORMERS_READER
from hubconv_core.loaders.compressed_tensors.vllm_reader import VLLM_READER
from hubconv_core.loaders.compressed_tensors.writer import CompressedTensorsWriter


class ScaledWriter(CompressedTensorsWriter):
    reader = TRANSFORMERS_READER
    other_reader = VLLM_READER


QUANTIZED_WRITERS = dict.fromkeys(FORMS, ScaledWriter)
