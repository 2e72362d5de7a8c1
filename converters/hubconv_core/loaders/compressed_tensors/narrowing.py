"""Stores an fp32 model's unquantized matrices in bf16, or its 8-bit form could be larger than its 16-bit one.

bf16 has fp32's range, so it is safe without a look at the values, and it errs far less than 8 bits do.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hubconv_core.encoder import Cast
from hubconv_core.loaders.compressed_tensors.stacked_experts import stack_of
from hubconv_core.models.blueprint import Role
from hubconv_core.models.family import CONVOLUTION, ROUTER
from hubconv_core.models.layer_choice import FUSED_EXPERTS
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import BF16, FP16, FP32
from hubconv_core.writers.base import KEPT_BY_USER

_TO_BF16 = Cast(BF16.dtype)
# A router or a codebook chooses the largest of several values, which rounding can change.
_NEVER_NARROWED = (None, KEPT_BY_USER, ROUTER, "codebook")


def narrowed(part: Part, items: Sequence[Item]) -> list[Item]:
    return [replace(item, encoder=_TO_BF16) if _may_narrow(part, item) else item for item in items]


def _may_narrow(part: Part, item: Item) -> bool:
    if item.tensor.dtype != FP32.dtype or len(item.tensor.shape) < 2 or item.kept in _NEVER_NARROWED:
        return False
    role = part.role_of(item.tensor)
    # In a quantized model, transformers does not cast what it joins or splits back to the model's type.
    if role in (None, Role.REARRANGED) or stack_of(part, item.tensor):
        return False
    # What else a model keeps in a matrix, such as a filter bank or decay rates, may need its precision.
    return role is not Role.OTHER or item.kept in (CONVOLUTION, FUSED_EXPERTS)


def narrowing_notes(items: Sequence[Item]) -> Iterator[str]:
    if any(item.encoder is _TO_BF16 for item in items):
        yield "The source is fp32. Its embeddings and other unquantized weight matrices are stored in bf16."
    if sum(item.size for item in items) > sum(2 * item.tensor.count for item in items):
        yield "So much of this model stays unquantized that the output is larger than a bf16 copy would be."


def with_stated_dtype(part: Part) -> Mapping[str, Any]:
    """Gives a config that says what to compute in. transformers would otherwise go by the first tensor."""
    if part.config.get("dtype") or part.config.get("torch_dtype"):
        return part.config
    counts: Counter[str] = Counter()
    for tensor in part.checkpoint.tensors.values():
        counts[tensor.dtype] += tensor.count
    return {**part.config, "dtype": max((FP32, BF16, FP16), key=lambda each: counts[each.dtype]).torch_name}
