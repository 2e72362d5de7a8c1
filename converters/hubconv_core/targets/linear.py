"""Picks the Linear weights for a quantizer, and refuses models that it would mostly miss."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from hubconv_core.encoders.base import Encoder
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.globs import Globs
from hubconv_core.models.family import CONVOLUTION, NOT_UNDERSTOOD
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.targets.job import KEPT_BY_USER, Job
from hubconv_core.tensor import Spec, Tensor
from hubconv_core.transforms.experts import split_experts

_FUSED = [
    re.compile(rf"(.*\.)(?:{names})\.weight")
    for names in (
        "[qkv]_proj",
        "gate_proj|up_proj",
        "w[13]",
        "in_proj_(?:qkv|z)",
        "q_a_proj|kv_a_proj_with_mqa",
        "to_[qkv]",
        "add_[qkv]_proj",
    )
]
NOT_CALIBRATED = "not calibrated"
_REMEDY = "Describe its layers with --family FILE (see docs/families.md), or use --to fp8-plain or bf16."


def quantize_linears(job: Job, part: Part, encoder_for: Callable[[Tensor], Encoder | None]) -> list[Item]:
    """`encoder_for` gives None for a layer that has no calibration."""
    family = part.match.family
    # Only transformers and vLLM put split experts together again.
    fused = Globs(family.fused_experts if job.loader == "transformers" else ())
    measured = Globs(family.measured_by_comfyui if job.loader == "comfyui" else ())

    def item_for(weight: Tensor) -> Item:
        if (encoder := encoder_for(weight)) is None:
            return Item(weight, kept=NOT_CALIBRATED)
        if reason := encoder.misfit(weight):
            return Item(weight, kept=reason)
        item = Item(weight, encoder)
        if item.specs[0].shape != weight.shape and measured.match(weight.name, part.match.prefix):
            return Item(weight, kept="ComfyUI detects the model by its width")
        return item

    items: list[Item] = []
    for tensor, keep in job.tensors(part):
        reason = KEPT_BY_USER if keep else family.reason_to_keep(tensor, part.match.prefix)
        is_fused = reason == NOT_UNDERSTOOD and fused.match(tensor.name)
        if is_fused and (experts := split_experts(tensor, family.expert_names)):
            items += map(item_for, experts)
        else:
            items.append(Item(tensor, kept=reason) if reason else item_for(tensor))
    check_coverage(job, part, items)
    return items


def fused_name(weight: Spec) -> str | None:
    """The same for the layers that vLLM joins into one matrix."""
    for number, pattern in enumerate(_FUSED):
        if found := pattern.fullmatch(weight.name):
            return f"{found[1]}{number}"
    return None


def sharing_scales(items: Sequence[Item]) -> list[Item]:
    """A joined matrix can have only one overall scale."""
    names = [fused_name(item.tensor) if item.encoder.needs_peak else None for item in items]
    groups: dict[str | None, list[Tensor]] = defaultdict(list)
    for name, item in zip(names, items, strict=True):
        groups[name].append(item.tensor)
    return [
        replace(item, scale_group=tuple(groups[name])) if name else item
        for name, item in zip(names, items, strict=True)
    ]


def check_coverage(job: Job, part: Part, items: Sequence[Item]) -> None:
    converted = sum(item.tensor.size for item in items if not item.kept)
    unknown = sorted((i.tensor for i in items if i.kept == NOT_UNDERSTOOD), key=lambda tensor: -tensor.size)
    unknown_size = sum(tensor.size for tensor in unknown)
    examples = some_of(f"{tensor.name} {list(tensor.shape)}" for tensor in unknown)
    kind = part.config.get("model_type")
    subject = f"{part.weights.label}" + (f" (model type {kind})" if isinstance(kind, str) else "")
    if sum(item.tensor.size for item in items if item.kept == CONVOLUTION) > 9 * (converted + unknown_size):
        raise HubconvError(
            f"{subject} is nearly all convolutions, and {job.target.name} converts only Linear layers.",
            Phrase("Use --to=fp16 or bf16."),
        )
    if unknown_size > converted:
        raise HubconvError(
            f"Most matrices of {subject} would stay unconverted, because they are not known to be Linear "
            f"layers that {job.loader} can load quantized: {examples}.",
            _REMEDY,
        )
    if unknown and part.match.guessed and job.loader == "transformers":
        raise HubconvError(
            f"hubconv does not know {subject}, so it cannot tell how transformers loads {examples}, and a "
            "wrong guess would compute garbage.",
            _REMEDY,
        )
    if not converted:
        sizes: Counter[str] = Counter()
        for item in items:
            sizes[str(item.kept)] += item.tensor.size
        reasons = "; ".join(reason for reason, _ in sizes.most_common(3))
        remedy = "Narrow --keep." if KEPT_BY_USER in sizes else "Use --to fp8-plain or bf16."
        raise HubconvError(
            f"{subject} has no Linear layer to quantize.", f"Its tensors are: {reasons}.", remedy
        )
