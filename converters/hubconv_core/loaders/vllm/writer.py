"""Writes compressed-tensors for vLLM, and says where SGLang, which the same option stands for, differs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.compressed_tensors.forms import Inputs
from hubconv_core.loaders.compressed_tensors.reader import Draft
from hubconv_core.loaders.compressed_tensors.transformers_reader import TRANSFORMERS_READER
from hubconv_core.loaders.compressed_tensors.vllm_layers import layers_of
from hubconv_core.loaders.compressed_tensors.vllm_reader import VLLM_READER
from hubconv_core.loaders.compressed_tensors.writer import CompressedTensorsWriter
from hubconv_core.models.layer_choice import FUSED_EXPERTS
from hubconv_core.models.vllm_models import EXPERT_NAMES
from hubconv_core.plan import Item, Output
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import FP8_BLOCK, MXFP8, W8A8
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.experts import are_transposed, split_experts
from hubconv_core.writers.base import Candidate


class VllmWriter(CompressedTensorsWriter):
    reader = VLLM_READER
    other_reader = TRANSFORMERS_READER
    # Whether it has split experts that transformers reads only in 3-D tensors, which take no scales.
    _has_split_for_vllm = False

    def candidates(self, part: Part) -> Iterable[Candidate]:
        model = layers_of(part).model
        for each in super().candidates(part):
            may_split = each.obstacle == FUSED_EXPERTS and model and model.reads_split_experts
            if may_split and (pieces := _split(part, each.tensor)):
                self._has_split_for_vllm = True
                yield Candidate(each.tensor, pieces=pieces)
            else:
                yield each

    def refusal_of_other(self, draft: Draft) -> HubconvError | None:
        if self._has_split_for_vllm and _has_quantized_experts(draft.part, draft.items):
            return HubconvError("transformers reads no scales for this model's experts.")
        return super().refusal_of_other(draft)

    def package(self, assigned: Mapping[Part, Sequence[Item]]) -> Output:
        output = super().package(assigned)
        if self._has_split_for_vllm:
            return replace(output, hints=replace(output.hints, expert_names=EXPERT_NAMES))
        return output

    def notes_for(self, part: Part, items: Sequence[Item]) -> list[str]:
        return [*super().notes_for(part, items), *_sglang_notes(Draft(part, items, self.form))]

    def advice_for_other(self, part: Part) -> list[str]:
        return [] if self._has_split_for_vllm else super().advice_for_other(part)


def _split(part: Part, fused: Tensor) -> list[Tensor]:
    is_transposed = are_transposed(fused.name, part.checkpoint.tensors)
    return split_experts(fused, EXPERT_NAMES, is_transposed=is_transposed)


def _has_quantized_experts(part: Part, items: Sequence[Item]) -> bool:
    return any(layers_of(part).stack_of(item.tensor.name) for item in items if not item.kept)


def _sglang_notes(draft: Draft) -> Iterator[str]:
    """Yields what SGLang 1.0 has no scheme for (sglang/srt/layers/quantization/compressed_tensors/)."""
    form = draft.form
    if form.scheme is MXFP8:
        yield "SGLang does not load this, since it needs MXFP8's inputs quantized too. Use fp8 there."
    if form.scheme is FP8_BLOCK and form.inputs is Inputs.UNTOUCHED:
        yield "SGLang does not load this, since it needs fp8-block's inputs quantized too."
    if form.scheme is W8A8 and _has_quantized_experts(draft.part, draft.items):
        yield "SGLang does not load w8a8 experts on NVIDIA's or AMD's GPUs. Use fp8 there."
