"""`hubconv.inspect`: what a source holds and what it can become, from headers alone."""

import os
from collections import Counter
from collections.abc import Sequence

from hubconv.job.access import Access
from hubconv.job.adapter_base import BaseNotFound
from hubconv.job.failures import explaining_os_errors
from hubconv.job.ladder import size_if_quantized
from hubconv.job.opening import open_alone, open_source
from hubconv.job.request import Selection
from hubconv.job.results import LORA_FAMILY, Inspection, PartSummary, TargetSummary, TensorSummary
from hubconv.job.survey import Survey
from hubconv_core.source.components import component_sizes
from hubconv_core.source.model import Part
from hubconv_core.source.selection import AmbiguousSource
from hubconv_core.tables.targets import TARGETS
from hubconv_core.transforms.from_mlx.reading import parameter_count
from hubconv_core.transforms.lora.adapter import is_lora


def inspect(
    source: str | os.PathLike[str],
    *,
    loader: str | None = None,
    revision: str | None = None,
    file: str | None = None,
    component: str | None = None,
    family: str | os.PathLike[str] | None = None,
    onto: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    skip_unmatched: bool = False,
    tensors: bool = False,
    hub_only: bool = False,
    token: str | bool | None = None,
) -> Inspection:
    """Summarizes a source, reading no weights. With `tensors`, it lists each one."""
    selection = Selection.of_arguments(locals())
    return _summarize(selection, Access(token, hub_only=hub_only), tensors=tensors)


@explaining_os_errors()
def _summarize(selection: Selection, access: Access, *, tensors: bool = False) -> Inspection:
    try:
        source = open_source(selection, access)
    except BaseNotFound as refusal:
        adapter = open_alone(selection, access)
        return Inspection(
            source=adapter.record,
            parts=[_part_summary(part, list_tensors=tensors) for part in adapter.model.parts],
            targets=[TargetSummary.refused(name, refusal.message) for name in TARGETS],
        )
    try:
        model = source.model
    except AmbiguousSource as ambiguity:
        candidates = {f"--{each.option} {each.value}": size for each, size in ambiguity.candidates.items()}
        return Inspection(source=source.record, candidates=candidates)
    survey = Survey(source.planner, selection.loader, size_if_quantized((source.base or source).model))
    return Inspection(
        source=source.record,
        base=source.base.record if source.base else None,
        parts=[_part_summary(part, list_tensors=tensors) for part in model.parts],
        loaders=source.planner.loaders(),
        targets=survey.targets(),
        groups=survey.groups(),
    )


def _part_summary(part: Part, *, list_tensors: bool) -> PartSummary:
    weights = part.weights
    tensors = list(weights.checkpoint.tensors.values())
    dtypes: Counter[str] = Counter()
    for tensor in tensors:
        dtypes[tensor.dtype] += tensor.count
    listed = (TensorSummary(name=t.name, dtype=t.dtype, shape=list(t.shape)) for t in tensors)
    return PartSummary(
        path=weights.label,
        role="model" if part.primary else "companion",
        family=LORA_FAMILY if is_lora(weights) else part.match.family.title,
        files=len(weights.files),
        bytes=weights.size,
        parameters=parameter_count(part),
        tensor_count=len(tensors),
        dtypes=dict(dtypes.most_common()),
        quantized=part.sign_of_quantization,
        metadata=dict(weights.checkpoint.metadata),
        tensors=list(listed) if list_tensors else None,
        components=component_sizes(part),
    )
