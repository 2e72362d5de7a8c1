"""What vLLM makes of compressed-tensors, and where it fails."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.loaders.compressed_tensors.forms import Form
from hubconv_core.loaders.compressed_tensors.ignored_layers import ending_of, ending_with, endings_in
from hubconv_core.loaders.compressed_tensors.reader import Draft, Reader
from hubconv_core.loaders.compressed_tensors.vllm_layers import VllmLayers, layers_of
from hubconv_core.loaders.compressed_tensors.vllm_limits import (
    MISFITS,
    expert_refusals,
    layer_misfit,
    scheme_refusals,
)
from hubconv_core.models.family import NOT_UNDERSTOOD
from hubconv_core.models.placement import class_in
from hubconv_core.models.vllm_models import VLLM_VERSION
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import FP8
from hubconv_core.tensor import Spec
from hubconv_core.writers.linear import kept_as, remedies_for_unknown_layers, with_model_type, with_shapes


class _Vllm(Reader):
    loader = "vllm"
    title = "vLLM"

    def knows(self, part: Part) -> bool:
        return layers_of(part).model is not None

    def refusals(self, draft: Draft) -> Iterator[HubconvError]:
        part, items, form = draft.part, draft.items, draft.form
        layers = layers_of(part)
        yield from _model_refusals(draft)
        yield from scheme_refusals(form)
        quantized = [item for item in items if not item.kept]
        for item in quantized:
            if reason := layer_misfit(part, form, item.tensor):
                yield HubconvError(
                    f"vLLM cannot load {item.tensor.name} in {form.scheme.name}: {reason}.",
                )
                break
        yield from _partly_kept(layers, items)
        yield from expert_refusals(form, [item for item in quantized if layers.stack_of(item.tensor.name)])
        if clashing := _clashing_endings(layers, items):
            yield HubconvError(
                f"vLLM cannot tell the kept {some_of(clashing)} from a quantized layer of the same name.",
                Phrase("Name both in --keep, or neither."),
            )

    def fused_group(self, part: Part, weight_name: str) -> str | None:
        return layers_of(part).scale_group(weight_name)

    def misfit(self, part: Part, form: Form, weight: Spec) -> str | None:
        return layer_misfit(part, form, weight)

    def further_ignored(self, part: Part, items: Sequence[Item], ignored: Sequence[str]) -> list[str]:
        endings = {ending for entry in ignored if (ending := ending_of(entry))}
        broad = [entry[3:] for entry in ignored if entry.startswith("re:") and not ending_of(entry)]
        covered = re.compile("|".join(broad) or "(?!)")
        return [
            ending_with(ending)
            for ending in _kept_endings(layers_of(part), items)
            if not covered.match(ending) and endings.isdisjoint(endings_in(ending))
        ]

    def notes(self, draft: Draft) -> list[str]:
        counts = Counter(item.kept for item in draft.items if item.kept in MISFITS)
        return [
            f"Weights that stay unquantized because {reason}: {count}." for reason, count in counts.items()
        ]


def unknown_class(part: Part) -> str:
    """Says that vLLM has no model for the part, as a sentence without its full stop."""
    name = class_in(part.config) or str(part.config.get("model_type"))[:200]
    return f"vLLM {VLLM_VERSION} has no model for {name}"


def _model_refusals(draft: Draft) -> Iterator[HubconvError]:
    part, target = draft.part, draft.form.scheme.name
    model = layers_of(part).model
    if model is None:
        yield HubconvError(f"{unknown_class(part)}.")
    elif target in model.failing_targets:
        yield HubconvError(
            f"vLLM does not load {with_model_type(part)} rightly in {target}.",
            Phrase("Use --to=bf16." if FP8.name in model.failing_targets else "Use --to=fp8 or bf16."),
        )
    if part.match.guessed and (unknown := kept_as(draft.items, NOT_UNDERSTOOD)):
        yield HubconvError(
            f"hubconv does not know {with_model_type(part)}, so it cannot tell how vLLM loads "
            f"{with_shapes(unknown)}, and a wrong guess would compute garbage.",
            *remedies_for_unknown_layers(part),
        )


def _partly_kept(layers: VllmLayers, items: Sequence[Item]) -> Iterator[HubconvError]:
    """Yields a refusal if vLLM would hold kept and quantized weights in one tensor."""

    def holder(item: Item) -> str | None:
        return layers.stack_of(item.tensor.name) or layers.joined_as(item.tensor.name)

    kept = {holder(item): item for item in _kept_matrices(items)}
    kept.pop(None, None)
    for item in items if kept else ():
        if item.kept or (other := kept.get(holder(item))) is None:
            continue
        stack = layers.stack_of(item.tensor.name)
        yield HubconvError(
            f"vLLM cannot load this: it fuses {other.tensor.name}, which is kept, with {item.tensor.name}, "
            "which is quantized.",
            Phrase("Keep all of them (--keep={}) or none.", stack)
            if stack
            else Phrase("Name all the parts of a fused layer in --keep, or none."),
        )
        return


def _kept_matrices(items: Sequence[Item]) -> Iterator[Item]:
    # Experts that are fused in the checkpoint have their biases in a matrix.
    return (
        each for each in items if each.kept and len(each.tensor.shape) > 1 and "bias" not in each.tensor.name
    )


def _kept_endings(layers: VllmLayers, items: Sequence[Item]) -> list[str]:
    """Lists the kept layers and experts under vLLM's names for them, where those are not the checkpoint's."""
    names = [item.tensor.name for item in _kept_matrices(items)]
    stacks = dict.fromkeys(filter(None, map(layers.stack_of, names)))
    endings = [ending for name in names for ending in layers.endings_for(name)]
    endings += [ending for stack in stacks for ending in layers.endings_for_stack(stack)]
    return list(dict.fromkeys(endings))


def _clashing_endings(layers: VllmLayers, items: Sequence[Item]) -> list[str]:
    """Lists the entries that `ignore` needs and that would also match a quantized layer."""
    needed = set(_kept_endings(layers, items))
    clashing: set[str] = set()
    for item in items if needed else ():
        if not item.kept:
            name = item.tensor.name
            for module in (name.removesuffix(".weight"), *layers.endings_for(name)):
                clashing |= needed.intersection(endings_in(module))
    return sorted(clashing)


VLLM_READER = _Vllm()
