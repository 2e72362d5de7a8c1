"""Writes compressed-tensors for one loader, in a way that the other reads too wherever that is possible."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from hubconv_core.encoder import Encoder
from hubconv_core.errors import HubconvError
from hubconv_core.loaders.compressed_tensors.forms import FORMS, Form, Inputs
from hubconv_core.loaders.compressed_tensors.ignored_layers import ignore_list
from hubconv_core.loaders.compressed_tensors.narrowing import narrowed, narrowing_notes, with_stated_dtype
from hubconv_core.loaders.compressed_tensors.reader import Draft, Reader
from hubconv_core.loaders.stored import QUANTIZATION_CONFIG
from hubconv_core.plan import Item, Output
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.writers.base import Candidate
from hubconv_core.writers.common import check_config_is_written
from hubconv_core.writers.linear import LinearWriter
from hubconv_core.writers.order import Order


class CompressedTensorsWriter(LinearWriter):
    """Writes any of `FORMS`. A subclass names the loader that it is for, and the other one."""

    splits_experts = True
    reader: ClassVar[Reader]
    other_reader: ClassVar[Reader]

    def __init__(self, order: Order) -> None:
        check_config_is_written(order)
        super().__init__(order)

    @cached_property
    def form(self) -> Form:
        recipe = self.order.recipe
        return FORMS[self.order.target.name](
            inputs=Inputs.CALIBRATED if recipe.calibration else Inputs.UNTOUCHED,
            searches=recipe.scale_search is not False,
            avoids_packing=self.reader.needs_unpacked_weights(self.parts[0]),
        )

    @property
    def weights_description(self) -> str:
        return self.form.description

    @property
    def description(self) -> str:
        return f"{super().description} (compressed-tensors)"

    def check_takes_input_scales(self) -> None:
        """Accepts a calibration, since compressed-tensors applies input scales."""

    def input_scale_tensor(self, scale: float) -> Tensor:
        return self.form.input_scale_tensor(scale)

    def encoder_for(self, part: Part, weight: Tensor) -> Encoder:
        return self.form.encoder(has_overall_scale=self.reader.reads_overall_scale(part, weight))

    def item_for(self, part: Part, tensor: Tensor) -> Item:
        item = super().item_for(part, tensor)
        if not item.kept and (reason := self.reader.misfit(part, self.form, tensor)):
            return Item(tensor, kept=reason)
        return item

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        items = self._sharing_scales(part, narrowed(part, super().assign(part, candidates)))
        if refusal := self._refusal(self.reader, part, items):
            raise refusal
        return items

    def config_for(self, part: Part, items: Sequence[Item]) -> Mapping[str, Any]:
        ignore = ignore_list(items, part.family)
        for reader in self._readers(part, items):
            ignore += reader.further_ignored(part, items, ignore)
        config: Mapping[str, Any] = {
            **with_stated_dtype(part),
            QUANTIZATION_CONFIG: self.form.quantization_config(ignore),
        }
        for reader in self._readers(part, items):
            config = reader.completed(Draft(part, items, self.form), config)
        return config

    def notes_for(self, part: Part, items: Sequence[Item]) -> list[str]:
        notes = [*super().notes_for(part, items), *narrowing_notes(items)]
        notes += self.reader.notes(Draft(part, items, self.form))
        if refusal := self._refusal(self.other_reader, part, items):
            notes.append(str(refusal.cause))
        return notes

    def package(self, assigned: Mapping[Part, Sequence[Item]]) -> Output:
        output = super().package(assigned)
        return replace(
            output, hints=replace(output.hints, has_dynamic_inputs=self.form.inputs is Inputs.DYNAMIC)
        )

    def _readers(self, part: Part, items: Sequence[Item]) -> list[Reader]:
        """Lists the loaders that read this output, with the one that it is for first."""
        if self._refusal(self.other_reader, part, items):
            return [self.reader]
        return [self.reader, self.other_reader]

    def _refusal(self, reader: Reader, part: Part, items: Sequence[Item]) -> HubconvError | None:
        return next(reader.refusals(Draft(part, items, self.form)), None)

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
