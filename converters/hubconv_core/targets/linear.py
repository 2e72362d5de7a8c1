"""Picks the Linear weights for a quantizer, and refuses models that it would mostly miss."""

from collections import Counter
from collections.abc import Sequence

from hubconv_core.encoders import Encoder
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.families.family import NOT_UNDERSTOOD
from hubconv_core.globs import Globs
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.targets.job import KEPT_BY_USER, Job
from hubconv_core.transforms.experts import split_experts

_REMEDY = "Describe its layers with --family FILE (see docs/families.md), or use --to fp8-plain or bf16."


def quantize_linears(job: Job, part: Part, encoder: Encoder) -> list[Item]:
    family = part.match.family
    # Only transformers and vLLM put split experts together again.
    fused = Globs(family.fused_experts if job.loader == "transformers" else ())
    items: list[Item] = []
    for tensor, keep in job.tensors(part):
        reason = KEPT_BY_USER if keep else family.reason_to_keep(tensor, part.match.prefix)
        is_fused = reason == NOT_UNDERSTOOD and fused.match(tensor.name)
        if is_fused and (experts := split_experts(tensor, family.expert_names)):
            items += [Item(expert, encoder) for expert in experts]
        else:
            items.append(Item(tensor, kept=reason) if reason else Item(tensor, encoder))
    check_coverage(job, part, items)
    return items


def check_coverage(job: Job, part: Part, items: Sequence[Item]) -> None:
    converted = sum(item.tensor.size for item in items if not item.kept)
    unknown = sorted((i.tensor for i in items if i.kept == NOT_UNDERSTOOD), key=lambda tensor: -tensor.size)
    unknown_size = sum(tensor.size for tensor in unknown)
    examples = some_of(f"{tensor.name} {list(tensor.shape)}" for tensor in unknown)
    kind = part.config.get("model_type")
    subject = f"{part.weights.label}" + (f" (model type {kind})" if isinstance(kind, str) else "")
    if unknown_size > converted:
        raise HubconvError(
            f"Most matrices of {subject} would stay unconverted, because they are not known to be Linear "
            f"layers that {job.loader} can load quantized: {examples}. {_REMEDY}"
        )
    if unknown and part.match.guessed and job.loader == "transformers":
        raise HubconvError(
            f"hubconv does not know {subject}, so it cannot tell how transformers loads {examples}, and a "
            f"wrong guess would compute garbage. {_REMEDY}"
        )
    if not converted:
        sizes: Counter[str] = Counter()
        for item in items:
            sizes[str(item.kept)] += item.tensor.size
        reasons = "; ".join(reason for reason, _ in sizes.most_common(3))
        remedy = "Narrow --keep." if KEPT_BY_USER in sizes else "Use --to fp8-plain or bf16."
        raise HubconvError(f"{subject} has no Linear layer to quantize. Its tensors are: {reasons}. {remedy}")
