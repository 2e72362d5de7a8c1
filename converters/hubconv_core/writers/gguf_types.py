"""Assigns each tensor of one GGUF file its type."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from enum import Enum, auto

from hubconv_core.dtypes import FULL_PRECISION, is_in_blocks
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats.imatrix import Importance, ImportanceMatrix
from hubconv_core.globs import Globs
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.schemes.gguf_blocks import GgufEncoder
from hubconv_core.source.model import Part
from hubconv_core.tables.fit import gguf_schemes_for
from hubconv_core.tables.options import split_tensor_type
from hubconv_core.tables.schemes import BF16, FP16, FP32, GGUF_SCHEMES, Q4_K, Scheme
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Tensor
from hubconv_core.units import counted
from hubconv_core.writers.adjustable import Adjustable
from hubconv_core.writers.base import KEPT_BY_USER, Candidate
from hubconv_core.writers.order import Order

_INTEGERS = ("I8", "I16", "I32", "I64")
# For a matrix that the mix's scheme would ruin, since no importance matrix can cover it.
_FOR_UNMEASURABLE = Q4_K


class Narrowest(Enum):
    """The narrowest type that a loader can read a tensor in."""

    # It unpacks only the matrices that it multiplies by.
    BLOCKS = auto()
    F16 = auto()
    F32 = auto()


class LayerRules(ABC):
    """What a loader and a mix say about the tensors of one file."""

    @abstractmethod
    def obstacle(self, matrix: Tensor) -> str | None:
        """Says why the mix leaves this matrix unquantized, if it does."""

    @abstractmethod
    def narrowest(self, tensor: Tensor, obstacle: str) -> Narrowest:
        """Says how far a tensor with that obstacle could still be narrowed."""

    @abstractmethod
    def scheme_for(self, matrix: Tensor) -> Scheme:
        """Gives the mix's scheme for a matrix with no obstacle, before any fallback."""

    def scheme_to_keep(self, matrix: Tensor) -> Scheme | None:
        """Gives the scheme that the matrix has in the source, if it stays in that whatever the mix."""
        return None

    def needs_importance(self, matrix: Tensor) -> bool:
        """Tells whether the coarsest schemes would ruin the matrix without an importance."""
        return True

    def is_measured(self, matrix: Tensor) -> bool:
        """Tells whether llama-imatrix can measure the matrix."""
        return False

    def is_adjustable(self, matrix: Tensor) -> bool:
        """Tells whether `--fit` may give the matrix another scheme than the mix does."""
        return self.scheme_to_keep(matrix) is None

    def uses_of(self, matrix: Tensor) -> list[str]:
        """Names the entries of an importance matrix whose sensitivities add up to that of this one."""
        return [matrix.name]

    def check_scheme(self, scheme: Scheme) -> None:
        """Refuses a scheme from `--tensor-type` that the loader cannot unpack."""
        return


def candidate_for(tensor: Tensor, rules: LayerRules) -> Candidate:
    if tensor.dtype not in FULL_PRECISION:
        if tensor.dtype not in _INTEGERS:
            raise HubconvError(
                f"GGUF has no type for {tensor.name} ({tensor.dtype}).",
                Phrase("Leave it out with --exclude."),
            )
        return Candidate(tensor, "not floating point")
    if math.prod(tensor.shape[:-1]) < 2 or not tensor.count or ".bias" in tensor.name:
        return Candidate(tensor, "bias, norm or other vector")
    if tensor.shape[-1] > MAX_ROW_ELEMENTS:
        return Candidate(tensor, "rows too long")
    return Candidate(tensor, rules.obstacle(tensor))


class TypeAssignment:
    """Applies `--keep`, then `--tensor-type`, then the mix, and remembers what the user should be told."""

    def __init__(self, order: Order, part: Part, rules: LayerRules, imatrix: ImportanceMatrix | None) -> None:
        self._order = order
        self._part = part
        self._rules = rules
        self._imatrix = imatrix
        self._fitted = order.chosen_for(part)
        pairs = map(split_tensor_type, reversed(order.recipe.tensor_type))
        self._overrides = [(Globs([glob]), GGUF_SCHEMES[dtype]) for glob, dtype in pairs]
        self._fallbacks: Counter[Scheme] = Counter()
        self._without_importance: list[str] = []
        self._unmeasurable: list[str] = []
        self._kept: Counter[Scheme] = Counter()
        for _, scheme in self._overrides:
            rules.check_scheme(scheme)
        if part in order.model.parts:
            self._check_mix_is_used()

    def item_for(self, candidate: Candidate) -> Item:
        tensor = candidate.tensor
        obstacle = candidate.obstacle
        if tensor.dtype in _INTEGERS:
            return Item(tensor, GgufEncoder(tensor.dtype), obstacle)
        narrowest = self._rules.narrowest(tensor, obstacle) if obstacle else Narrowest.BLOCKS
        if self._order.keeps(self._part, tensor):
            return Item(tensor, GgufEncoder(_type_as_it_is(tensor, narrowest)), KEPT_BY_USER)
        if tensor.name in self._fitted:
            return Item(tensor, self._fitted[tensor.name])
        chosen = self._override_for(tensor)
        if chosen and narrowest is Narrowest.BLOCKS:
            return Item(tensor, self._encoder(tensor, self._fitting(tensor, chosen)))
        if not obstacle:
            return Item(tensor, self._encoder_by_mix(tensor))
        # F16 would lose range or precision that the user asked to keep.
        stays_wide = narrowest is Narrowest.F32 or (chosen or self._order.scheme) in (FP32, BF16)
        return Item(tensor, GgufEncoder(FP32.dtype if stays_wide else FP16.dtype), obstacle)

    def adjustable(self, candidate: Candidate) -> Adjustable | None:
        tensor = candidate.tensor
        is_settled = candidate.obstacle or self._order.keeps(self._part, tensor) or self._override_for(tensor)
        if is_settled or not self._rules.is_adjustable(tensor):
            return None
        importance = self._importance_of(tensor)
        # The coarsest types ruin an embedding or a head by more than any estimate shows.
        may_be_coarse = importance is not None and self._rules.needs_importance(tensor)
        schemes = [
            scheme
            for scheme in gguf_schemes_for(tensor.shape[-1])
            if (may_be_coarse or not scheme.needs_importance) and self._is_read(scheme)
        ]
        if not schemes:
            return None
        encoders = [GgufEncoder(scheme.dtype, importance) for scheme in schemes]
        if self._imatrix is None:
            return Adjustable(tensor, encoders)
        weighted = self._imatrix.weighted_inputs(tensor.name)
        sensitivity = sum(map(self._imatrix.sensitivity, self._rules.uses_of(tensor)))
        return Adjustable(tensor, encoders, sensitivity, Importance(weighted) if weighted else None)

    def notes(self) -> Iterator[str]:
        for scheme, count in self._fallbacks.items():
            subject = counted(count, "tensor has", "tensors have")
            yield f"{subject} rows that are not whole blocks, and fell back to {scheme.dtype}."
        if self._imatrix and self._without_importance:
            yield (
                f"{self._imatrix.name} has nothing for {some_of(self._without_importance)}, which got the "
                "plain fit."
            )
        if self._unmeasurable:
            yield (
                f"No importance matrix measures {some_of(self._unmeasurable)}, which got "
                f"{_FOR_UNMEASURABLE.dtype} in place of a type that needs an importance matrix."
            )
        for scheme, count in self._kept.items():
            yield f"{counted(count, 'tensor')} of experts kept the source's {scheme.dtype}, without loss."

    def _override_for(self, tensor: Tensor) -> Scheme | None:
        return next((scheme for globs, scheme in self._overrides if globs.match(tensor.name)), None)

    def _is_read(self, scheme: Scheme) -> bool:
        try:
            self._rules.check_scheme(scheme)
        except HubconvError:
            return False
        return True

    def _check_mix_is_used(self) -> None:
        """Refuses a mix for experts if the file would have none of the type that it is named for."""
        mix = self._order.target.mix
        if not mix or not mix.beside_experts or any(scheme is mix.base for _, scheme in self._overrides):
            return
        if not any(self._rules.scheme_for(each) is mix.base for each in self._order.tensors(self._part)):
            raise HubconvError(
                f"{self._order.target.name} stores only experts in {mix.base.dtype}, and "
                f"{self._order.model.name} has none, so the file would be all {mix.beside_experts.dtype}.",
                Phrase("Use --to=gguf:iq4_xs, which has as many bits and less error."),
            )

    def _encoder_by_mix(self, tensor: Tensor) -> GgufEncoder:
        if kept := self._rules.scheme_to_keep(tensor):
            self._kept[kept] += 1
            return GgufEncoder(kept.dtype)
        scheme = self._fitting(tensor, self._rules.scheme_for(tensor))
        # The importance matrix is for the model itself, and never for a companion.
        is_measured = self._imatrix and self._rules.is_measured(tensor)
        if self._order.recipe.imatrix and not is_measured and self._would_be_ruined(tensor, scheme):
            self._unmeasurable.append(tensor.name)
            return GgufEncoder(_FOR_UNMEASURABLE.dtype)
        return self._encoder(tensor, scheme)

    def _fitting(self, tensor: Tensor, wanted: Scheme) -> Scheme:
        scheme = wanted.fitting(tensor.shape[-1])
        if scheme is not wanted:
            self._fallbacks[scheme] += 1
        return scheme

    def _encoder(self, tensor: Tensor, scheme: Scheme) -> GgufEncoder:
        if self._would_be_ruined(tensor, scheme):
            raise self._importance_needed(tensor, scheme)
        importance = self._importance_of(tensor)
        # llama-imatrix measures only the layers inside blocks.
        if not importance and scheme.quantizes and tensor.name.startswith("blk."):
            self._without_importance.append(tensor.name)
        return GgufEncoder(scheme.dtype, importance)

    def _importance_of(self, tensor: Tensor) -> Importance | None:
        return self._imatrix.for_tensor(tensor) if self._imatrix else None

    def _would_be_ruined(self, tensor: Tensor, scheme: Scheme) -> bool:
        # A matrix that has the type already is only copied.
        if not scheme.needs_importance or tensor.read_dtype == scheme.dtype:
            return False
        return self._rules.needs_importance(tensor) and not self._importance_of(tensor)

    def _importance_needed(self, tensor: Tensor, scheme: Scheme) -> HubconvError:
        if self._imatrix is None:
            return HubconvError(
                "IQ3_XS, IQ3_XXS and the IQ2 types would ruin this model without an importance matrix.",
                Phrase("Add --imatrix=auto, or give it a file from llama-imatrix."),
            )
        return HubconvError(
            f"{self._imatrix.name} has nothing for {tensor.name}, which {scheme.dtype} would then ruin.",
            Phrase(
                "Measure this model with more text, or use --tensor-type={}.",
                f"{tensor.name}={_FOR_UNMEASURABLE.name}",
            ),
        )


def _type_as_it_is(tensor: Tensor, narrowest: Narrowest) -> str:
    """Gives the tensor's own type if the loader reads it there, and otherwise F32, which is exact."""
    own = tensor.read_dtype if is_in_blocks(tensor.read_dtype) else tensor.dtype
    if narrowest is Narrowest.BLOCKS and own != "F64":
        return own
    if narrowest is Narrowest.F16 and own == FP16.dtype:
        return own
    return FP32.dtype
