"""Writes compressed-tensors for one loader, in a way that the other reads too wherever that is possible."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from hubconv_core.encoder import Encoder
from hubconv_core.errors import HubconvError
from hubconv_core.loaders.compressed_tensors.fitting import group_size_for, misfits_among, weights_of
from hubconv_core.loaders.compressed_tensors.forms import FORMS, Form, Inputs
from hubconv_core.loaders.compressed_tensors.ignored_layers import ignore_list
from hubconv_core.loaders.compressed_tensors.narrowing import narrowed, narrowing_notes, with_stated_dtype
from hubconv_core.loaders.compressed_tensors.reader import Draft, Reader
from hubconv_core.loaders.compressed_tensors.stacked_experts import stack_of
from hubconv_core.loaders.stored import QUANTIZATION_CONFIG
from hubconv_core.models.generation import generates_text
from hubconv_core.phrases import Phrase, as_flag
from hubconv_core.plan import Item, Output
from hubconv_core.source.model import Part
from hubconv_core.source.sentence_models import sentence_class
from hubconv_core.tensor import Tensor
from hubconv_core.writers.base import KEPT_BY_USER, Candidate
from hubconv_core.writers.common import check_config_is_written
from hubconv_core.writers.linear import LinearWriter, with_model_type, with_shapes
from hubconv_core.writers.order import Order


class CompressedTensorsWriter(LinearWriter):
    """Writes any of `FORMS`. A subclass names the loader that it is for, and the other one."""

    splits_experts = True
    reader: Reader
    other_reader: Reader
    # Assigning sets these two, since they depend on the layers. The second is None if the other reads it.
    form: Form
    _others_refusal: HubconvError | None

    def __init__(self, order: Order) -> None:
        check_config_is_written(order)
        super().__init__(order)

    @property
    def weights_description(self) -> str:
        return self.form.description

    @property
    def description(self) -> str:
        inputs = ", and inputs scaled at run time" if self.form.inputs is Inputs.DYNAMIC else ""
        return f"{super().description}{inputs} (compressed-tensors)"

    def check_takes_input_scales(self) -> None:
        """Accepts a calibration, since compressed-tensors applies input scales."""

    def input_scale_tensor(self, scale: float) -> Tensor:
        return self.form.input_scale_tensor(scale)

    def encoder_for(self, part: Part, weight: Tensor) -> Encoder:
        importance = self.importance_of(part, weight) if self.form.scheme.uses_importance else None
        encoder = self.form.encoder(importance)
        if encoder.needs_peak and not self.reader.reads_overall_scale(part, weight):
            return self.form.encoder(importance, has_overall_scale=False)
        return encoder

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        draft = self._draft(part, candidates)
        other = self.other_reader
        refusal = next(self.reader.refusals(draft), None)
        self._others_refusal = self.refusal_of_other(draft)
        if refusal is None:
            return list(draft.items)
        if self._others_refusal:
            raise refusal
        remedy = Phrase("For {}, use --for={}.", other.title, other.loader)
        raise HubconvError(refusal.cause, *refusal.remedies, remedy)

    def refusal_of_other(self, draft: Draft) -> HubconvError | None:
        return next(self.other_reader.refusals(draft), None)

    def form_for(self, part: Part, weights: Sequence[Tensor]) -> Form:
        """Makes the choices that hold for the whole model, in which these weights are to be quantized."""
        recipe = self.order.recipe
        kind = FORMS[self.order.target.name]
        inputs = kind.usual_inputs(
            generates_text=self._generates_text(part), weights_only=recipe.weights_only
        )
        return kind(
            inputs=Inputs.CALIBRATED if recipe.calibration else inputs,
            group_size=group_size_for(kind.scheme, weights, recipe.group_size),
            searches=recipe.scale_search is not False,
            avoids_packing=self.reader.needs_unpacked_weights(part),
            needs_packing=self.reader.needs_packed_weights(part, weights),
        )

    def config_for(self, part: Part, items: Sequence[Item]) -> Mapping[str, Any]:
        ignore = ignore_list(items, part.family)
        for reader in self._readers:
            ignore += reader.further_ignored(part, items, ignore)
        settings = self.form.quantization_config(ignore)
        config: Mapping[str, Any] = {**with_stated_dtype(part), QUANTIZATION_CONFIG: settings}
        for reader in self._readers:
            config = reader.completed(Draft(part, items, self.form), config)
        return config

    def notes_for(self, part: Part, items: Sequence[Item]) -> list[str]:
        notes = [*super().notes_for(part, items), *narrowing_notes(items)]
        notes += self.reader.notes(Draft(part, items, self.form))
        if self._others_refusal and self.other_reader.knows(part):
            cause = self._others_refusal.cause.worded(as_flag)
            notes.append(" ".join([cause, *self.advice_for_other(part)]))
        return notes

    def advice_for_other(self, part: Part) -> list[str]:
        """Gives a sentence that names the other loader, if the same request would succeed for that."""
        other = self.other_reader
        swapped = copy(self)
        swapped.reader = other
        swapped.other_reader = self.reader
        try:
            draft = swapped._draft(part, swapped.candidates(part))
        except HubconvError:
            return []
        if any(other.refusals(draft)):
            return []
        return [f"For {other.title}, convert with --for {other.loader}."]

    def package(self, assigned: Mapping[Part, Sequence[Item]]) -> Output:
        output = super().package(assigned)
        hints = replace(
            output.hints,
            also_read_by=tuple(reader.loader for reader in self._readers[1:]),
            has_dynamic_inputs=self.form.inputs is Inputs.DYNAMIC,
        )
        return replace(output, hints=hints)

    @property
    def _readers(self) -> list[Reader]:
        """Lists the loaders that read this output, with the one that it is for first."""
        return [self.reader] if self._others_refusal else [self.reader, self.other_reader]

    def _draft(self, part: Part, candidates: Iterable[Candidate]) -> Draft:
        """Chooses the form, and assigns every tensor."""
        wanted = [
            Candidate(each.tensor, KEPT_BY_USER) if self.order.keeps(part, each.tensor) else each
            for each in candidates
        ]
        self.form = self.form_for(part, [weight for each in wanted for weight in weights_of(each)])
        items = super().assign(part, self._without_misfits(part, wanted))
        return Draft(part, self._sharing_scales(part, narrowed(part, items)), self.form)

    def _generates_text(self, part: Part) -> bool:
        model = self.order.model
        # Many embedding models and rerankers keep the class of the language model that they were made from.
        if sentence_class(model.side_files, part.config, model.card_library):
            return False
        return generates_text(part.config, part.placement)

    def _without_misfits(self, part: Part, candidates: Sequence[Candidate]) -> list[Candidate]:
        encoder = self.form.encoder()
        reasons = misfits_among(
            candidates,
            misfit=lambda weight: encoder.misfit(weight) or self.reader.misfit(part, self.form, weight),
            groups_of=lambda weight: filter(None, (self._fused_group(part, weight), stack_of(part, weight))),
        )
        total = sum(each.tensor.count for each in candidates if not each.obstacle)
        if self.form.has_wide_blocks and 2 * sum(tensor.count for tensor in reasons) > total:
            raise HubconvError(
                f"Most matrices of {with_model_type(part)} do not fit {self.order.target.name} "
                f"({next(iter(reasons.values()))}): {with_shapes(reasons)}.",
                Phrase("Use --to=fp8 or int8, which have a scale for each row."),
            )
        return [
            Candidate(each.tensor, reasons[each.tensor]) if each.tensor in reasons else each
            for each in candidates
        ]

    def _fused_group(self, part: Part, weight: Tensor) -> str | None:
        return self.reader.fused_group(part, weight.name) or self.other_reader.fused_group(part, weight.name)

    def _sharing_scales(self, part: Part, items: Sequence[Item]) -> list[Item]:
        """Gives the layers that are joined into one matrix the same overall scale, since it has only one."""
        labels = [self._fused_group(part, item.tensor) if item.encoder.needs_peak else None for item in items]
        groups: dict[str | None, list[Tensor]] = defaultdict(list)
        for label, item in zip(labels, items, strict=True):
            groups[label].append(item.tensor)
        return [
            replace(item, scale_group=tuple(groups[label])) if label else item
            for label, item in zip(labels, items, strict=True)
        ]
