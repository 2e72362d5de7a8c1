"""FP8 with no scales, which transformers casts back as it loads any model."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.compressed_tensors.narrowing import narrowed, narrowing_notes, with_stated_dtype
from hubconv_core.loaders.compressed_tensors.transformers_reader import failing_targets
from hubconv_core.loaders.transformers.quantized import ScaledWriter
from hubconv_core.models.blueprint import Role
from hubconv_core.models.layer_choice import FUSED_EXPERTS, NOT_LINEAR, UNSCALABLE
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item, Output
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.writers.base import Candidate, Writer
from hubconv_core.writers.order import Order
from hubconv_core.writers.unscaled import LargeTensorWriter, UnscaledLinearWriter

# Tables of decay rates and of position biases are narrower than this.
_NARROWEST_MATRIX = 32


def fp8_writer(order: Order) -> Writer:
    """Gives scales to every model that transformers can load mostly scaled."""
    part = order.model.primary_parts[0]
    if order.recipe.calibration or _takes_scales(part, order.target.name):
        return ScaledWriter(order)
    return _WithoutScales(order)


def _takes_scales(part: Part, target: str) -> bool:
    if not part.placement:
        return True
    sizes: Counter[bool] = Counter()
    for tensor in part.checkpoint.tensors.values():
        reason = part.reason_to_keep(tensor)
        if reason is None or (reason == FUSED_EXPERTS and part.role_of(tensor) is Role.EXPERTS):
            sizes[True] += tensor.size
        elif reason in UNSCALABLE:
            sizes[False] += tensor.size
    return sizes[True] >= sizes[False] and target not in failing_targets(part)


def _is_weight_matrix(tensor: Tensor, reason: str | None) -> bool:
    """Tells whether a tensor that takes no scale is multiplied with inputs all the same."""
    if reason == NOT_LINEAR:
        return min(tensor.shape[0], tensor.count // tensor.shape[0]) >= _NARROWEST_MATRIX
    return reason in UNSCALABLE


class _WithoutScales(UnscaledLinearWriter):
    def candidates(self, part: Part) -> Iterable[Candidate]:
        for each in super().candidates(part):
            yield Candidate(each.tensor) if _is_weight_matrix(each.tensor, each.obstacle) else each

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        return narrowed(part, super().assign(part, candidates))

    def config_for(self, part: Part, items: Sequence[Item]) -> Mapping[str, Any]:
        return with_stated_dtype(part)

    def notes_for(self, part: Part, items: Sequence[Item]) -> list[str]:
        note = (
            "transformers cannot load most of this model with scales, so its weights have none. Small "
            "weights lose more precision that way: see the measured error."
        )
        # A lone file has no config to apply scales by.
        advice = [] if self.order.file_name else ScaledWriter(self.order).advice_for_other(part)
        return [" ".join([note, *advice]), *narrowing_notes(items)]

    def package(self, assigned: Mapping[Part, Sequence[Item]]) -> Output:
        output = super().package(assigned)
        return replace(output, hints=replace(output.hints, is_unscaled=True))


class PlainWriter(LargeTensorWriter):
    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        items = super().assign(part, candidates)
        cast = [item.tensor for item in items if not item.kept]
        convolutions = sum(tensor.size for tensor in cast if len(tensor.shape) == 4)
        if convolutions > 0.9 * sum(tensor.size for tensor in cast):
            raise HubconvError(
                f"{part.weights.label} is nearly all convolutions, and unscaled fp8 can ruin such a network.",
                Phrase("Use --to=fp16, or --for=native to cast it anyway."),
            )
        return items
