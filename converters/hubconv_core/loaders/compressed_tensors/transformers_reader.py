"""What transformers 5.27 makes of compressed-tensors, and where it fails."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.compressed_tensors.forms import PACKED_INTEGERS, PLAIN_INTEGERS, Inputs
from hubconv_core.loaders.compressed_tensors.ignored_layers import names_on_load
from hubconv_core.loaders.compressed_tensors.reader import Draft, Reader
from hubconv_core.loaders.compressed_tensors.stacked_experts import (
    has_quantized_stacks,
    kept_joined_tensors,
    partly_kept_stacks,
    stack_of,
)
from hubconv_core.loaders.stored import QUANTIZATION_CONFIG
from hubconv_core.models.family import NOT_UNDERSTOOD
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import BF16, FP8_BLOCK, MXFP8, NVFP4
from hubconv_core.tensor import Spec
from hubconv_core.writers.linear import kept_as, remedies_for_unknown_layers, with_model_type, with_shapes
from hubconv_core.writers.whole_model import with_dtype

# With this, transformers expands the weights as it loads them, and leaves the inputs alone. Otherwise it
# waits for a call of the whole model, which an encoder-decoder's `generate` and sentence-transformers never
# make.
EXPANDS_ON_LOAD = "dequantize"


class _Transformers(Reader):
    loader = "transformers"
    title = "transformers"

    def refusals(self, draft: Draft) -> Iterator[HubconvError]:
        part, items, form = draft.part, draft.items, draft.form
        target = form.scheme.name
        if form.scheme is NVFP4 and form.inputs is Inputs.CALIBRATED and part.family.needs_unpacked_weights:
            yield HubconvError(
                f"transformers cannot load {part.family.title} with packed weights and input scales.",
                Phrase("Use --to=fp8 or int8, or leave --calibration out."),
            )
        if target in failing_targets(part):
            yield HubconvError(
                f"transformers does not load {with_model_type(part)} rightly in {target}.",
                Phrase("Use --to=fp8 or bf16."),
            )
        if part.match.guessed and (unknown := kept_as(items, NOT_UNDERSTOOD)):
            yield HubconvError(
                f"hubconv does not know {with_model_type(part)}, so it cannot tell how transformers loads "
                f"{with_shapes(unknown)}, and a wrong guess would compute garbage.",
                *remedies_for_unknown_layers(part),
            )
        yield from partly_kept_stacks(part, items)
        if form.is_packed:
            yield from kept_joined_tensors(part, items, target)
        if problem := _problem_with_experts(draft):
            yield HubconvError(problem, Phrase("Use --to=fp8, or --keep={}.", "*.experts"))

    def reads_overall_scale(self, part: Part, weight: Spec) -> bool:
        # It drops an expert's as it stacks them.
        return not stack_of(part, weight)

    def needs_unpacked_weights(self, part: Part) -> bool:
        return part.family.needs_unpacked_weights

    def needs_packed_weights(self, part: Part, weights: Iterable[Spec]) -> bool:
        return any(stack_of(part, weight) for weight in weights)

    def further_ignored(self, part: Part, items: Sequence[Item], ignored: Sequence[str]) -> list[str]:
        return names_on_load(items, part, ignored)

    def completed(self, draft: Draft, config: Mapping[str, Any]) -> Mapping[str, Any]:
        form = draft.form
        has_input_scales = form.inputs is Inputs.CALIBRATED
        if form.needs_bf16 and (has_input_scales or has_quantized_stacks(draft.part, draft.items)):
            config = with_dtype(config, BF16)
        # Only compressed-tensors' own layers apply calibrated input scales.
        if has_input_scales:
            return config
        return {**config, QUANTIZATION_CONFIG: {**config[QUANTIZATION_CONFIG], EXPANDS_ON_LOAD: True}}

    def notes(self, draft: Draft) -> list[str]:
        if draft.form.scheme is NVFP4 and has_quantized_stacks(draft.part, draft.items):
            return [
                "Experts have an overall scale of 1, since transformers ignores any other. That costs some "
                "precision."
            ]
        if draft.form.inputs is Inputs.DYNAMIC and draft.form.format == PACKED_INTEGERS:
            return ["The weights are packed four to an int32, as transformers needs for experts."]
        return []


def _problem_with_experts(draft: Draft) -> str | None:
    """Follows `CompressedTensorsDequantize` in integrations/compressed_tensors.py, which stacks them."""
    form = draft.form
    experts = (item for item in draft.items if not item.kept and stack_of(draft.part, item.tensor))
    if form.scheme is MXFP8 and any(experts):
        return "transformers cannot load experts in MXFP8."
    # It multiplies a whole matrix by its scales, which is right only if it has one block.
    if form.scheme is FP8_BLOCK and any(max(item.tensor.shape) > FP8_BLOCK.block for item in experts):
        return "transformers cannot load experts with a scale for each block."
    if form.format == PLAIN_INTEGERS and any(experts):
        return "transformers cannot load experts whose integers are not packed."
    if form.scheme is NVFP4 and any(item.encoder.needs_peak for item in experts):
        return "transformers ignores the overall scale of NVFP4 experts."
    return None


def failing_targets(part: Part) -> set[str]:
    """Lists the formats in which transformers is known not to load this model, or a model within it."""
    sections = part.placement.sections if part.placement else ()
    return {
        target for placed in sections if placed.is_expected for target in placed.blueprint.failing_targets
    }


TRANSFORMERS_READER = _Transformers()
