"""Quantizes a model's Linear weights, and refuses a model in which it would miss most of them."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from hubconv_core.encoder import Encoder, WithExtras
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats.calibration_file import read_calibration
from hubconv_core.formats.imatrix import Importance
from hubconv_core.globs import Globs
from hubconv_core.models.blueprint import Role
from hubconv_core.models.family import CONVOLUTION, NOT_UNDERSTOOD
from hubconv_core.models.layer_choice import FUSED_EXPERTS, NOT_LINEAR, UNSCALABLE
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item, Output
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import FP8
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.experts import split_experts
from hubconv_core.writers.base import KEPT_BY_USER, Candidate
from hubconv_core.writers.importance import Importances, unusable_importance
from hubconv_core.writers.input_scales import InputPeaks, input_scale, with_evidence
from hubconv_core.writers.order import Order
from hubconv_core.writers.safetensors import SafetensorsWriter

NOT_CALIBRATED = "not calibrated"
GUESSED_NOTE = "The model was not recognised, so generic rules chose the layers."
_INSTALL_TRANSFORMERS = (
    "If a newer transformers has this model type, hubconv can ask it: pip install -U transformers torch."
)
_DESCRIBE_LAYERS = Phrase(
    "Describe its layers in a file for --family (see docs/families.md), or use --to=fp8-plain or bf16."
)


class LinearWriter(SafetensorsWriter):
    """A subclass says how one loader stores one scheme."""

    # Whether the loader stacks experts again that are stored one by one.
    splits_experts: ClassVar[bool] = False

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._importances: dict[Part, Importances] = {}
        self._input_peaks: InputPeaks | None = None
        if order.recipe.calibration:
            self.check_takes_input_scales()
            self._input_peaks = InputPeaks(order, read_calibration(order.recipe.calibration))

    @property
    @abstractmethod
    def weights_description(self) -> str:
        """Gives the words that follow "Linear weights in" on the card."""

    @abstractmethod
    def encoder_for(self, part: Part, weight: Tensor) -> Encoder: ...

    def importance_of(self, part: Part, weight: Tensor) -> Importance | None:
        """Gives what `--imatrix` says of the weight's columns, for an encoder that searches its scales."""
        if part not in self._importances:
            self._importances[part] = Importances(self.order, part)
        return self._importances[part].of(weight)

    def check_takes_input_scales(self) -> None:
        """Refuses a calibration.

        A loader that applies input scales overrides this and `input_scale_tensor`.
        """
        raise HubconvError(
            Phrase(
                "{} for {} has no input scales, so --calibration would do nothing.",
                self.order.target.name,
                self.order.loader,
            ),
            Phrase("Leave it out, or use --for=modelopt."),
        )

    def input_scale_tensor(self, scale: float) -> Tensor:
        raise NotImplementedError

    @property
    def description(self) -> str:
        ending = ", and calibrated input scales" if self._input_peaks else ""
        return f"Linear weights in {self.weights_description}{ending}"

    def candidates(self, part: Part) -> Iterable[Candidate]:
        fused = Globs(part.family.fused_experts)
        for tensor in self.order.tensors(part):
            obstacle = part.reason_to_keep(tensor)
            is_fused = self.splits_experts and obstacle in (NOT_UNDERSTOOD, FUSED_EXPERTS)
            if is_fused and (fused.match(tensor.name) or part.role_of(tensor) is Role.EXPERTS):
                yield from _expert_candidates(part, tensor, obstacle)
            else:
                yield Candidate(tensor, obstacle)

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        items = super().assign(part, candidates)
        check_coverage(self.order, part, items)
        if self.order.recipe.imatrix and part not in self._importances:
            raise unusable_importance(self.order)
        return items

    def item_for(self, part: Part, tensor: Tensor) -> Item:
        encoder = self.encoder_for(part, tensor)
        if self._input_peaks:
            peak = self._input_peaks.of(tensor)
            if peak is None:
                return Item(tensor, kept=NOT_CALIBRATED)
            encoder = WithExtras(encoder, (self.input_scale_tensor(input_scale(peak, self.order.scheme)),))
        if reason := encoder.misfit(tensor):
            return Item(tensor, kept=reason)
        return Item(tensor, encoder)

    def notes_for(self, part: Part, items: Sequence[Item]) -> list[str]:
        notes = [GUESSED_NOTE] if part.has_guessed_layers else []
        if part in self._importances:
            notes += self._importances[part].notes()
        return notes

    def package(self, assigned: Mapping[Part, Sequence[Item]]) -> Output:
        output = super().package(assigned)
        if not self._input_peaks:
            return output
        calibration = self._input_peaks.calibration
        if any(component.attention for component in calibration.record.components.values()):
            note = f"{self.order.loader} takes no attention scales, so attention stays in full precision."
            output = replace(output, notes=[*output.notes, note])
        return with_evidence(output, self.order, calibration)


def _expert_candidates(part: Part, fused: Tensor, obstacle: str | None) -> list[Candidate]:
    pieces = split_experts(fused, part.expert_names, is_transposed=part.has_transposed_experts)
    if not pieces:
        return [Candidate(fused, obstacle)]
    # In a quantized model the loader reads these only one by one, even if they are kept.
    if part.has_transposed_experts:
        return [Candidate(piece) for piece in pieces]
    return [Candidate(fused, pieces=pieces)]


def kept_as(items: Sequence[Item], *reasons: str) -> list[Tensor]:
    """Lists the tensors that are kept for one of these reasons, the largest first."""
    return sorted((item.tensor for item in items if item.kept in reasons), key=lambda tensor: -tensor.size)


def remedies_for_unknown_layers(part: Part) -> list[str | Phrase]:
    if part.is_transformers and part.match.guessed:
        return [_INSTALL_TRANSFORMERS, _DESCRIBE_LAYERS]
    return [_DESCRIBE_LAYERS]


def with_shapes(tensors: Iterable[Tensor]) -> str:
    return some_of(f"{tensor.name} {list(tensor.shape)}" for tensor in tensors)


def with_model_type(part: Part) -> str:
    model_type = part.config.get("model_type")
    return (
        f"{part.weights.label} (model type {model_type})"
        if isinstance(model_type, str)
        else part.weights.label
    )


def check_coverage(order: Order, part: Part, items: Sequence[Item]) -> None:
    """Refuses a part that would hardly get smaller."""
    sizes: Counter[str | None] = Counter()
    for item in items:
        sizes[item.kept] += item.tensor.size
    converted = sizes.pop(None, 0)
    subject = with_model_type(part)
    if sizes[CONVOLUTION] > 9 * (converted + sizes[NOT_UNDERSTOOD]):
        raise HubconvError(
            f"{subject} is nearly all convolutions, and {order.target.name} converts only Linear layers.",
            Phrase("Use --to=fp16 or bf16."),
        )
    if sizes[NOT_UNDERSTOOD] > converted:
        raise HubconvError(
            f"Most matrices of {subject} would stay unconverted, because they are not known to be Linear "
            f"layers that {order.loader} can load quantized: {with_shapes(kept_as(items, NOT_UNDERSTOOD))}.",
            *remedies_for_unknown_layers(part),
        )
    if sum(sizes[reason] for reason in UNSCALABLE) > converted:
        reason = max(UNSCALABLE, key=sizes.__getitem__)
        # Only fp8 can do without scales, and it leaves alone what may not be a weight at all.
        others = "bf16" if reason == NOT_LINEAR or order.scheme is FP8 else "fp8 or bf16"
        raise HubconvError(
            f"Most matrices of {subject} would stay unconverted ({reason}): "
            f"{with_shapes(kept_as(items, reason))}.",
            Phrase(f"Use --to={others}."),
        )
    if not converted:
        reasons = "; ".join(str(reason) for reason, _ in sizes.most_common(3))
        raise HubconvError(
            f"{subject} has no Linear layer to quantize. Its tensors are: {reasons}.",
            Phrase("Narrow --keep.") if KEPT_BY_USER in sizes else Phrase("Use --to=fp8-plain or bf16."),
        )
