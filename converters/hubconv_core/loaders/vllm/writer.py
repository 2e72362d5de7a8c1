"""Writes compressed-tensors for vLLM, and says where SGLang, which the same option stands for, differs."""

from collections.abc import Iterator, Sequence

from hubconv_core.loaders.compressed_tensors.forms import Inputs
from hubconv_core.loaders.compressed_tensors.reader import Draft
from hubconv_core.loaders.compressed_tensors.transformers_reader import TRANSFORMERS_READER
from hubconv_core.loaders.compressed_tensors.vllm_layers import layers_of
from hubconv_core.loaders.compressed_tensors.vllm_reader import VLLM_READER
from hubconv_core.loaders.compressed_tensors.writer import CompressedTensorsWriter
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import FP8_BLOCK, MXFP8, W8A8


class VllmWriter(CompressedTensorsWriter):
    reader = VLLM_READER
    other_reader = TRANSFORMERS_READER

    def notes_for(self, part: Part, items: Sequence[Item]) -> list[str]:
        return [*super().notes_for(part, items), *_sglang_notes(Draft(part, items, self.form))]


def _sglang_notes(draft: Draft) -> Iterator[str]:
    """Yields what SGLang 1.0 has no scheme for (sglang/srt/layers/quantization/compressed_tensors/)."""
    form = draft.form
    if form.scheme is MXFP8:
        yield "SGLang does not load this, since it needs MXFP8's inputs quantized too. Use fp8 there."
    if form.scheme is FP8_BLOCK and form.inputs is Inputs.UNTOUCHED:
        yield "SGLang does not load this, since it needs fp8-block's inputs quantized too."
    stack_of = layers_of(draft.part).stack_of
    if form.scheme is W8A8 and any(stack_of(item.tensor.name) for item in draft.items if not item.kept):
        yield "SGLang does not load w8a8 experts on NVIDIA's or AMD's GPUs. Use fp8 there."
