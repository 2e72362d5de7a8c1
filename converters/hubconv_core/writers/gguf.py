"""Lays tensors out as GGUF: one file, or one set of shards, for each part."""

import hashlib
import posixpath
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import ClassVar

import numpy as np
from gguf import GGML_QUANT_VERSION, Keys, LlamaFileType

from hubconv_core.errors import HubconvError, UsageError, some_of
from hubconv_core.formats import gguf
from hubconv_core.formats.imatrix import MEASURE_THIS_MODEL, ImportanceMatrix, read_imatrix
from hubconv_core.hints import Hints
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item, Output, PlannedFile, describe_types, typical_parts
from hubconv_core.source.model import Part
from hubconv_core.source.weight_sets import STANDARD_STEMS
from hubconv_core.tables.containers import Container
from hubconv_core.tensor import Spec
from hubconv_core.writers.adjustable import Adjustable
from hubconv_core.writers.base import Candidate, Writer
from hubconv_core.writers.common import (
    check_fits_output,
    file_name_from,
    hints_for,
    no_tensor_left,
    shards_of,
    side_files,
)
from hubconv_core.writers.gguf_facts.authorship import authorship_fields
from hubconv_core.writers.gguf_facts.card_hints import with_card_hints
from hubconv_core.writers.gguf_facts.imatrix import IMATRIX_PREFIX, copy_of_imatrix, imatrix_fields, is_guided
from hubconv_core.writers.gguf_facts.sampling import Sampling, sampling_of
from hubconv_core.writers.gguf_types import LayerRules, TypeAssignment, candidate_for
from hubconv_core.writers.measured_model import check_block_count
from hubconv_core.writers.order import Order

_MAX_SHARDS = 10_000
_TYPE_IN_NAME = re.compile(r"[-_.]((ud-)?i?q\d\w*|mxfp4(_moe)?|b?f16|f32|fp16|fp32)$", re.IGNORECASE)
SPLIT_KEYS = (
    Keys.Split.LLM_KV_SPLIT_NO,
    Keys.Split.LLM_KV_SPLIT_COUNT,
    Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT,
)


@dataclass(frozen=True, eq=False)
class _Header:
    """A file's header in pieces. A vocabulary takes megabytes, and so all types of a model hold one copy."""

    fields: Mapping[str, bytes]
    specs: Sequence[Spec]

    def __bytes__(self) -> bytes:
        return gguf.header(self.fields, self.specs)

    def __len__(self) -> int:
        return self._size

    @cached_property
    def _size(self) -> int:
        return len(bytes(self))


class GgufWriter(Writer):
    """A subclass gives one loader's rules."""

    # The loader rejects a file with a longer tensor name.
    max_name_bytes: ClassVar[int]
    reads_shards: ClassVar[bool]
    reads_architecture: ClassVar[bool] = True
    # Whether the model's file gets the metadata that llama.cpp's converter writes.
    describes_model: ClassVar[bool] = False

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        if order.target.mix is None:
            raise ValueError(f"{order.target.name} is no GGUF target.")
        if order.recipe.max_shard_size and (not self.reads_shards or order.file_name):
            raise UsageError(
                "Only llama.cpp reads a split GGUF, and only from a folder.",
                Phrase("Leave --max-shard-size out."),
            )
        self.mix = order.target.mix
        self._type_name = self.mix.name.upper()
        self._rules = cache(self.rules_for)
        self._notes_by_part: dict[Part, list[str]] = {}

    @abstractmethod
    def rules_for(self, part: Part) -> LayerRules: ...

    @abstractmethod
    def architecture_label(self, part: Part) -> str:
        """Gives `general.architecture` for a part that has none, or that `--arch` relabels."""

    def label_of(self, part: Part) -> str:
        """Names the part in the receipt."""
        return part.weights.label

    def shard_limit(self, part: Part) -> int | None:
        return self.order.recipe.max_shard_size

    def name_words(self, part: Part) -> list[str]:
        """Gives the words of the part's file name that come before the type."""
        model = self.order.model
        folder = posixpath.basename(part.weights.folder)
        stem = part.weights.stem
        if stem in STANDARD_STEMS or stem == "transformer":
            words = [model.short_name, folder]
        else:
            words = [folder if len(self.parts) > 1 else "", _TYPE_IN_NAME.sub("", stem)]
        return [*words, model.suffix.removeprefix("-")]

    def notes_for(self, part: Part) -> list[str]:
        return self._notes_by_part[part]

    def hints(self) -> Hints:
        return hints_for(self.order.model)

    def imatrix_for(self, part: Part) -> ImportanceMatrix | None:
        """Gives the importance matrix to the first part, which is the model that it was measured on."""
        return self._imatrix if part is self.parts[0] else None

    def candidates(self, part: Part) -> Iterable[Candidate]:
        tensors = sorted(self.order.tensors(part), key=lambda tensor: tensor.position)
        return [candidate_for(tensor, self._rules(part)) for tensor in tensors]

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        assignment = TypeAssignment(self.order, part, self._rules(part), self.imatrix_for(part))
        items = [assignment.item_for(candidate) for candidate in candidates]
        self._notes_by_part[part] = list(assignment.notes())
        return items

    def adjustable(self, part: Part, candidates: Iterable[Candidate]) -> list[Adjustable]:
        assignment = TypeAssignment(self.order, part, self._rules(part), self.imatrix_for(part))
        return list(filter(None, map(assignment.adjustable, candidates)))

    def package(self, assigned: Mapping[Part, Sequence[Item]]) -> Output:
        order = self.order
        files = [file for part, items in assigned.items() for file in self._files(part, items)]
        check_fits_output(order, files)
        notes = [*order.model.notes, *(note for part in assigned for note in self.notes_for(part))]
        has_other_types = order.recipe.tensor_type or order.chosen
        if order.recipe.imatrix and not self.mix.base.uses_importance and not has_other_types:
            notes.append(
                f"{self._type_name} has no scale to search, so the importance matrix changed nothing."
            )
        items = [item for file in files for item in file.items]
        notes += self._sampling.notes
        hints = replace(self.hints(), bits_per_weight=f"{_bits_per_weight(files):.2f}")
        if self.describes_model:
            first = self.parts[0]
            companions = (part.checkpoint.fields for part in order.model.companions.values())
            keys = [self._all_fields(first, assigned[first]), *companions]
            hints = with_card_hints(hints, keys, first.checkpoint.tensors)
        is_from_gguf = self.parts[0].weights.container is Container.GGUF
        if order.recipe.imatrix and is_guided(items) and not order.file_name:
            files.append(copy_of_imatrix(order.recipe.imatrix))
        return Output(
            target=order.target.name,
            loader=order.loader,
            description=f"GGUF {self._type_name}: {self.mix.summary.partition(';')[0]}",
            files=files + side_files(order, files, licences_only=True),
            shares_folder=True,
            source_size=sum(item.tensor.extent.size if is_from_gguf else item.tensor.size for item in items),
            hints=hints,
            notes=list(dict.fromkeys(notes)),
            model_keys=_hash_of_keys(
                [*(part.checkpoint.fields for part in self.parts), self._sampling.fields]
            ),
        )

    def header_fields(self, part: Part) -> dict[str, bytes]:
        """Gives the keys of the part's file: the model's own, and those that describe this conversion."""
        model = self.order.model
        source = part.checkpoint.fields or part.weights.checkpoint.fields
        fields = {
            key: value for key, value in source.items() if key not in (*SPLIT_KEYS, Keys.General.ALIGNMENT)
        }
        own: dict[str, gguf.Value] = {}
        if self.order.recipe.arch or Keys.General.ARCHITECTURE not in fields:
            own[Keys.General.ARCHITECTURE] = self.architecture_label(part)
        if model.suffix or part.weights.container is not Container.GGUF:
            own[Keys.General.NAME] = model.short_name + model.suffix
        if "config" in part.checkpoint.metadata:
            own["config"] = part.checkpoint.metadata["config"]
        own[Keys.General.FILE_TYPE] = int(LlamaFileType[self.mix.file_type or f"MOSTLY_{self._type_name}"])
        own[Keys.General.QUANTIZATION_VERSION] = GGML_QUANT_VERSION
        return fields | gguf.fields_of(own)

    def sampling_fields(self, part: Part) -> dict[str, bytes]:
        return self._sampling.fields if self._is_described(part) else {}

    def _is_described(self, part: Part) -> bool:
        """Tells whether the part gets its source's metadata. A GGUF has its own."""
        is_model = Keys.Tokenizer.LIST in part.checkpoint.fields
        return self.describes_model and is_model and part.weights.container is not Container.GGUF

    @cached_property
    def _sampling(self) -> Sampling:
        return sampling_of(self.order.model.side_files) if self._is_described(self.parts[0]) else Sampling()

    def _all_fields(self, part: Part, items: Sequence[Item]) -> dict[str, bytes]:
        """Adds the keys that say where the model and its importance matrix come from."""
        # A GGUF source's own matrix had no part in this file's rounding.
        fields = {
            key: value
            for key, value in self.header_fields(part).items()
            if not key.startswith(IMATRIX_PREFIX)
        }
        if self._is_described(part):
            fields |= self.sampling_fields(part) | authorship_fields(
                self.order.model, part.checkpoint.tensors.values()
            )
            # Viewers show the keys in order, and readers of a remote file stop before the vocabulary.
            fields = dict(sorted(fields.items(), key=lambda entry: not entry[0].startswith("general.")))
        if self.order.recipe.imatrix and self._imatrix and is_guided(items):
            fields |= imatrix_fields(self.order.recipe.imatrix, self._imatrix)
        return fields

    @cached_property
    def _imatrix(self) -> ImportanceMatrix | None:
        if not self.order.recipe.imatrix:
            return None
        imatrix = read_imatrix(self.order.recipe.imatrix)
        if not any(name in imatrix.entries for name in self.parts[0].checkpoint.tensors):
            raise HubconvError(
                f"{imatrix.name} names no tensor of {self.order.model.name}.", MEASURE_THIS_MODEL
            )
        check_block_count(imatrix, self.parts[0])
        return imatrix

    def _files(self, part: Part, items: Sequence[Item]) -> Iterator[PlannedFile]:
        self._check_names(part, items)
        # The type comes last, where Ollama and the Hub look for it.
        sizes = [f"fit{size}" for size in self.order.recipe.fit]
        name = file_name_from([*self.name_words(part), *sizes, self._type_name], "-")
        limit = self.shard_limit(part)
        fields = self._all_fields(part, items)
        bare = self.header_fields(part)
        # By the bare header, so that a change to the source's card moves no tensor to another shard.
        first_head = len(gguf.header(bare, [item.specs[0] for item in items])) if limit else 0
        shards = shards_of(items, limit, first_head)
        if len(shards) > _MAX_SHARDS:
            raise UsageError(f"That makes over {_MAX_SHARDS:,} files.", Phrase("Raise --max-shard-size."))
        if len(shards) == 1:
            yield self._file(self.order.file_name or f"{name}.gguf", part, items, fields, bare)
            return
        for number, shard in enumerate(shards):
            counts = (np.uint16(number), np.uint16(len(shards)), np.int32(len(items)))
            split = gguf.fields_of(dict(zip(SPLIT_KEYS, counts, strict=True)))
            path = f"{name}-{number + 1:05}-of-{len(shards):05}.gguf"
            if number == 0:
                yield self._file(path, part, shard, fields | split, bare | split)
            else:
                yield self._file(path, part, shard, split, split)

    def _file(
        self,
        path: str,
        part: Part,
        items: Sequence[Item],
        fields: Mapping[str, bytes],
        bare: Mapping[str, bytes],
    ) -> PlannedFile:
        stored = [item.specs[0] for item in items]
        layout = [spec for item in items for spec in item.specs]
        types = f"GGUF, {describe_types(stored)}"
        bare_head = _Header(bare, stored) if bare != fields else None
        return PlannedFile(
            path, _Header(fields, stored), items, layout, self.label_of(part), types, bare_head=bare_head
        )

    def _check_names(self, part: Part, items: Sequence[Item]) -> None:
        if not items:
            raise no_tensor_left(part)
        names = (item.tensor.name for item in items)
        if too_long := [name for name in names if len(name.encode()) > self.max_name_bytes]:
            raise HubconvError(
                f"{self.order.loader} rejects a GGUF with names over {self.max_name_bytes} bytes, such as "
                f"{some_of(too_long)}.",
                Phrase("Leave them out with --exclude, or rename them."),
            )


def _bits_per_weight(files: Sequence[PlannedFile]) -> float:
    parts = typical_parts(files)
    items = [item for file in files if file.part in parts for item in file.items]
    return 8 * sum(item.specs[0].size for item in items) / max(sum(item.tensor.count for item in items), 1)


def _hash_of_keys(groups: Iterable[Mapping[str, bytes]]) -> str:
    total = hashlib.sha256()
    for fields in groups:
        for key, value in fields.items():
            total.update(key.encode() + value)
    return total.hexdigest()
