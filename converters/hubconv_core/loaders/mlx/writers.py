"""Writes a model that has MLX's names: as it is, cast, or quantized."""

import glob
import posixpath
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.encoder import Cast
from hubconv_core.errors import HubconvError, UsageError
from hubconv_core.formats import json_file
from hubconv_core.globs import Globs
from hubconv_core.loaders.mlx.usage import TEXT_TASK, VISION_TASK
from hubconv_core.loaders.stored import QUANTIZATION_CONFIG
from hubconv_core.phrases import Phrase, Setting
from hubconv_core.plan import Item, Output, PlannedFile
from hubconv_core.schemes.mlx_affine import MlxAffine
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import BF16, FP16, FP32, MLX_SCHEMES, Scheme, Scope
from hubconv_core.tables.targets import PLAIN_COPY, targets_for
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import stored_as
from hubconv_core.transforms.to_mlx import rules_for
from hubconv_core.transforms.to_mlx.tensors import mlx_names
from hubconv_core.writers.adjustable import Adjustable
from hubconv_core.writers.base import KEPT_BY_USER, Candidate, NewWriter
from hubconv_core.writers.importance import Importances
from hubconv_core.writers.linear import with_model_type, with_shapes
from hubconv_core.writers.order import Order
from hubconv_core.writers.safetensors import SafetensorsWriter
from hubconv_core.writers.whole_model import CastWriter, CopyWriter, with_dtype

QUANTIZATION = "quantization"
MODE = "affine"
_NEEDS_PRECISION = "needs its precision"
_BITS = {scheme.name: bits for bits, scheme in MLX_SCHEMES.items()}


class _FolderWriter(SafetensorsWriter):
    """Does what every output for MLX needs."""

    def __init__(self, order: Order) -> None:
        if order.file_name:
            raise HubconvError(
                "MLX builds a model from its config.json, and cannot use the weights file alone.",
                Phrase("Give a folder to --output."),
            )
        self.part = order.model.primary_parts[0]
        self.rules = rules_for(self.part)
        keep = tuple(each for pattern in order.recipe.keep for each in self._under_mlx_names(pattern))
        super().__init__(replace(order, recipe=replace(order.recipe, keep=keep)))

    def package(self, assigned: Mapping[Part, Sequence[Item]]) -> Output:
        output = super().package(assigned)
        has_towers = any(map(Globs(self.rules.towers).match, self.part.checkpoint.tensors))
        hints = replace(output.hints, task=VISION_TASK if has_towers else TEXT_TASK, expert_names=())
        return replace(output, files=_with_index(output.files), hints=hints)

    def _under_mlx_names(self, pattern: str) -> list[str]:
        """Lets `--keep` name tensors as the source does, too. One expert keeps its whole stack."""
        in_source = filter(Globs([pattern]).match, self.part.weights.checkpoint.tensors)
        tensors = self.part.checkpoint.tensors
        matches = Globs([pattern]).match
        renamed = [name for name in dict.fromkeys(mlx_names(in_source, self.rules)) if name in tensors]
        further = [glob.escape(name) for name in renamed if not matches(name)]
        return [pattern, *further] if not further or any(map(matches, tensors)) else further


def _with_index(files: Sequence[PlannedFile]) -> Sequence[PlannedFile]:
    """Gives a lone weights file an index too, as mlx-lm does. It needs one to spread a model out."""
    lone = next((file for file in files if posixpath.basename(file.path) == "model.safetensors"), None)
    if lone is None:
        return files
    index = {
        "metadata": {"total_size": sum(spec.size for spec in lone.specs)},
        "weight_map": dict.fromkeys(sorted(spec.name for spec in lone.specs), posixpath.basename(lone.path)),
    }
    path = f"{lone.path}.index.json"
    return [*(file for file in files if file.path != path), PlannedFile(path, json_file.dump(index))]


class _CopyWriter(_FolderWriter, CopyWriter):
    pass


class _CastWriter(_FolderWriter, CastWriter):
    def candidates(self, part: Part) -> Iterable[Candidate]:
        precise = Globs(self.rules.never_cast if self.order.scheme is not FP32 else ())
        for candidate in super().candidates(part):
            is_precise = not candidate.obstacle and precise.match(candidate.tensor.name)
            yield Candidate(candidate.tensor, _NEEDS_PRECISION) if is_precise else candidate


class _AffineWriter(_FolderWriter):
    """Quantizes every layer that MLX can, embeddings and the head among them."""

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._bits = _BITS[order.scheme.name]
        self._eight_bits = Globs(self.rules.eight_bits)
        self._importances = Importances(order, self.part)
        self._fitted = order.chosen_for(self.part)
        self._misfits: list[Tensor] = []
        self._group_size = order.scheme.group_sizes[0]
        if order.recipe.calibration:
            raise HubconvError(
                Phrase("MLX has no input scales, so --calibration would do nothing."), "Leave it out."
            )
        if order.recipe.group_size not in (None, *order.scheme.group_sizes):
            sizes = ", ".join(map(str, sorted(order.scheme.group_sizes)))
            raise UsageError(
                Phrase("MLX has no {}.", Setting("group-size", str(order.recipe.group_size))),
                f"Use one of {sizes}.",
            )

    @property
    def description(self) -> str:
        return (
            f"Linear and embedding weights in {self._bits}-bit integers, with a scale and a bias for each "
            f"group of {self._group_size}"
        )

    def candidates(self, part: Part) -> Iterable[Candidate]:
        towers = Globs(self.rules.towers)
        unquantized = Globs(self.rules.unquantized)
        for tensor in self.order.tensors(part):
            is_matrix = tensor.name.endswith(".weight") and len(tensor.shape) in (2, 3) and tensor.count
            if tensor.dtype not in FULL_PRECISION:
                yield Candidate(tensor, "not floating point")
            elif towers.match(tensor.name):
                yield Candidate(tensor, "not in the language model")
            elif not is_matrix or unquantized.match(tensor.name):
                yield Candidate(tensor, "not a layer that MLX quantizes")
            else:
                yield Candidate(tensor)

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        items = self._with_equal_twins(super().assign(part, candidates))
        sizes: Counter[int] = Counter()
        for item in items:
            if isinstance(item.encoder, MlxAffine):
                sizes[item.encoder.group_size] += item.tensor.count
        self._check_coverage(sizes.total())
        self._group_size = max(sizes, key=sizes.__getitem__)
        precise = Globs(self.rules.never_cast)
        return [item if precise.match(item.tensor.name) else self._in_computing_type(item) for item in items]

    def item_for(self, part: Part, tensor: Tensor) -> Item:
        asked_for = self.order.recipe.group_size
        sizes = [asked_for] if asked_for else self.order.scheme.group_sizes
        encoder = MlxAffine(
            bits=8 if self._eight_bits.match(tensor.name) else self._bits,
            group_size=next((size for size in sizes if tensor.shape[-1] % size == 0), min(sizes)),
            searches=self.order.recipe.scale_search is not False,
        )
        if reason := encoder.misfit(tensor):
            self._misfits.append(tensor)
            return Item(tensor, kept=reason)
        dtype = self._computing_type.dtype
        # The scales take the tensor's type.
        weight = tensor if tensor.dtype == dtype else stored_as(tensor, dtype)
        usual = replace(encoder, importance=self._importances.of(tensor))
        return Item(weight, self._fitted.get(tensor.name, usual))

    def adjustable(self, part: Part, candidates: Iterable[Candidate]) -> list[Adjustable]:
        items = self.assign(part, candidates)
        twins = self._twins_among(items)
        adjustable = []
        for item in items:
            tensor = item.tensor
            if not isinstance(item.encoder, MlxAffine) or self._eight_bits.match(tensor.name):
                continue
            if item in twins[1:]:
                continue
            copies = [each.tensor for each in twins] if item in twins else [tensor]
            sensitivity = sum(map(self._importances.sensitivity_of, copies))
            weights = self._importances.column_weights_of(tensor)
            encoders = self._encoders_up_to(item.encoder, tensor)
            adjustable.append(Adjustable(tensor, encoders, sensitivity, weights, len(copies)))
        return adjustable

    def config_for(self, part: Part, items: Sequence[Item]) -> Mapping[str, Any]:
        usual = {"group_size": self._group_size, "bits": self._bits}
        settings: dict[str, Any] = {**usual, "mode": MODE}
        for item in items:
            if isinstance(item.encoder, MlxAffine):
                own = {"group_size": item.encoder.group_size, "bits": item.encoder.bits}
                if own != usual:
                    settings[item.tensor.name.removesuffix(".weight")] = own
        config = with_dtype(part.config, self._computing_type)
        return {**config, QUANTIZATION: settings, QUANTIZATION_CONFIG: settings}

    def notes_for(self, part: Part, items: Sequence[Item]) -> list[str]:
        notes = []
        if self._misfits:
            notes.append(
                f"These do not divide into groups, and were not quantized: {with_shapes(self._misfits)}."
            )
        return [*notes, *self._importances.notes()]

    @cached_property
    def _computing_type(self) -> Scheme:
        """Chooses the type of the scales and norms. MLX computes in the widest of them.

        fp32 would cost another half bit for each weight, and most of the speed. bf16 cannot overflow.
        """
        counts: Counter[str] = Counter()
        for tensor in self.part.checkpoint.tensors.values():
            counts[tensor.dtype] += tensor.count
        is_fp16 = max(counts, key=counts.__getitem__) == FP16.dtype
        return FP16 if is_fp16 and not self.part.family.overflows_in_fp16 else BF16

    def _encoders_up_to(self, widest: MlxAffine, tensor: Tensor) -> list[MlxAffine]:
        asked_for = self.order.recipe.group_size
        sizes = [asked_for] if asked_for else self.order.scheme.group_sizes
        encoders = [replace(widest, bits=bits, group_size=size) for bits in MLX_SCHEMES for size in sizes]
        return [
            each
            for each in encoders
            if not each.misfit(tensor) and (each.bits < widest.bits or each.group_size >= widest.group_size)
        ]

    def _twins_among(self, items: Sequence[Item]) -> list[Item]:
        """Gives the embedding and the head, if MLX gives one's codes the other's scales."""
        if self.rules.ties != "twice":
            return []
        return [item for item in items if item.tensor.name in (self.rules.embedding, self.rules.head)]

    def _with_equal_twins(self, items: list[Item]) -> list[Item]:
        twins = self._twins_among(items)
        if not twins:
            return items
        chosen = next((item for item in twins if item.kept), twins[0])
        return [
            replace(chosen, tensor=replace(chosen.tensor, name=item.tensor.name)) if item in twins else item
            for item in items
        ]

    def _in_computing_type(self, item: Item) -> Item:
        dtype = self._computing_type.dtype
        if item.kept in (None, KEPT_BY_USER) or item.tensor.dtype not in set(FULL_PRECISION) - {dtype}:
            return item
        return Item(item.tensor, Cast(dtype))

    def _check_coverage(self, quantized: int) -> None:
        subject = with_model_type(self.part)
        if sum(tensor.count for tensor in self._misfits) > quantized:
            smallest = min(self.order.scheme.group_sizes)
            divides = any(tensor.shape[-1] % smallest == 0 for tensor in self._misfits)
            raise HubconvError(
                f"Most matrices of {subject} would stay unconverted, since their rows do not divide into "
                f"groups of {self.order.recipe.group_size or smallest}: {with_shapes(self._misfits)}.",
                Phrase("Leave --group-size out." if divides else "Use --to=bf16 with --for=mlx."),
            )
        if not quantized:
            raise HubconvError(
                f"{subject} has no layer left to quantize.", Phrase("Narrow --keep and --exclude.")
            )


WRITERS: dict[str, NewWriter] = {
    **dict.fromkeys(_BITS, _AffineWriter),
    **{target.name: _CastWriter for target in targets_for(Scope.ALL_FLOATS)},
    PLAIN_COPY.name: _CopyWriter,
}
