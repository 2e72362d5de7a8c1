"""A language model and its companions as GGUF files."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gguf import Keys

from hubconv_core.errors import HubconvError, UsageError
from hubconv_core.formats import gguf
from hubconv_core.hints import Hints
from hubconv_core.loaders.llama_cpp.architectures import known_architecture
from hubconv_core.loaders.llama_cpp.companion import DRAFT, CompanionFile
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.vision.mmproj import MMPROJ_ARCHITECTURE
from hubconv_core.loaders.llama_cpp.vision.writer import MmprojRules, MmprojWriter
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item, Output, PlannedFile, describe_types
from hubconv_core.source.mmproj_files import BACKBONE, MMPROJ
from hubconv_core.source.model import Part
from hubconv_core.tables.containers import Container
from hubconv_core.writers.base import Candidate
from hubconv_core.writers.common import file_name_from
from hubconv_core.writers.gguf import GgufWriter
from hubconv_core.writers.gguf_language_model import LanguageModelRules, UniformRules
from hubconv_core.writers.gguf_types import LayerRules
from hubconv_core.writers.order import Order

_NO_ROOM_FOR_MMPROJ = (
    "One file holds only the language model. To get its mmproj too, which llama.cpp needs for pictures, give "
    "a folder to --output."
)
_NO_ROOM_FOR_DRAFT = (
    "One file holds only the language model. To get its layers for multi-token prediction too, give a "
    "folder to --output."
)
# llama.cpp takes a model with such a name for Phi-3, and fails to load it unless it has these tokens.
_NAMED_PHI3 = re.compile("(phi)-?3", re.IGNORECASE)
_TOKENS_OF_PHI3 = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
_NO_IMATRIX_FOR_MMPROJ = "An importance matrix describes only the language model, so it changed nothing."


class LlamaCppWriter(GgufWriter):
    """Writes an architecture's own companions in the model's type, and any other mmproj in its own."""

    max_name_bytes = 63
    reads_shards = True
    describes_model = True

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        if order.recipe.arch:
            raise UsageError(
                Phrase("--arch labels a denoiser, and a model for llama.cpp names its own."), "Leave it out."
            )
        self._companions: dict[Part, CompanionFile] = {}
        # The mmproj is made from the source's towers, or copied from a GGUF source, or has no room.
        self._mmproj: MmprojWriter | None = None
        self._copied_mmproj: Part | None = None
        self._leaves_out_mmproj = False
        self._leaves_out_draft = False
        for name, part in order.model.companions.items():
            if name == DRAFT.name and order.file_name:
                self._leaves_out_draft = True
            elif companion := _declared_companion(name, part):
                self._companions[part] = companion
            elif order.file_name and order.model.parts:
                self._leaves_out_mmproj = True
            elif part.weights.container is Container.GGUF:
                self._copied_mmproj = part
            else:
                self._mmproj = MmprojWriter(order)

    @property
    def parts(self) -> list[Part]:
        return [*self.order.model.parts, *self._companions, *(self._mmproj.parts if self._mmproj else ())]

    def rules_for(self, part: Part) -> LayerRules:
        companion = self._companions.get(part)
        if companion and not companion.is_language_model:
            return UniformRules(part, self.mix, quantizes_every_matrix=companion.quantizes_every_matrix)
        if part.weights.checkpoint.metadata.get(Keys.General.ARCHITECTURE) == MMPROJ_ARCHITECTURE:
            return MmprojRules(part, self.mix)
        return LanguageModelRules(part, self.mix, has_importance=self.imatrix_for(part) is not None)

    def architecture_label(self, part: Part) -> str:
        raise HubconvError(
            f"{part.weights.label} names no architecture, so llama.cpp cannot load it.", "Download it again."
        )

    def shard_limit(self, part: Part) -> int | None:
        # A companion with a loader of its own is read from one file.
        if part in self._companions and not self._companions[part].is_language_model:
            return None
        return super().shard_limit(part)

    def label_of(self, part: Part) -> str:
        component = self._component(part)
        return f"{part.weights.label} ({component})" if component else part.weights.label

    def name_words(self, part: Part) -> list[str]:
        model = self.order.model
        if not self._component(part):
            return super().name_words(part)
        first = self._companions[part].name if part in self._companions else ""
        return [first, model.short_name, model.suffix.removeprefix("-")]

    def notes_for(self, part: Part) -> list[str]:
        notes = super().notes_for(part)
        if self._leaves_out_draft:
            return [*notes, _NO_ROOM_FOR_DRAFT]
        is_one_of_several = self._companions and len(self.parts) > 1
        return [f"{self._component(part)}: {note}" for note in notes] if is_one_of_several else notes

    def hints(self) -> Hints:
        return replace(super().hints(), components=tuple(filter(None, map(self._component, self.parts))))

    def candidates(self, part: Part) -> Iterable[Candidate]:
        writer = self._other_writer(part)
        return writer.candidates(part) if writer else super().candidates(part)

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        writer = self._other_writer(part)
        return writer.assign(part, candidates) if writer else super().assign(part, candidates)

    def header_fields(self, part: Part) -> dict[str, bytes]:
        if part is self._copied_mmproj:
            return dict(part.checkpoint.fields)
        writer = self._other_writer(part)
        return writer.header_fields(part) if writer else _with_harmless_name(super().header_fields(part))

    def package(self, assigned: Mapping[Part, Sequence[Item]]) -> Output:
        own = {part: items for part, items in assigned.items() if not self._other_writer(part)}
        if self._mmproj:
            mmproj = self._mmproj.package({part: assigned[part] for part in self._mmproj.parts})
            if not own:
                notes = [*mmproj.notes, *([_NO_IMATRIX_FOR_MMPROJ] if self.order.recipe.imatrix else [])]
                return replace(mmproj, hints=replace(mmproj.hints, components=(MMPROJ,)), notes=notes)
            return _with_mmproj(super().package(own), mmproj.files[0], mmproj.notes)
        output = super().package(own)
        if self._copied_mmproj:
            return _with_mmproj(output, _copy_of(self._copied_mmproj))
        if self._leaves_out_mmproj:
            hints = replace(output.hints, takes=())
            return replace(output, hints=hints, notes=[*output.notes, _NO_ROOM_FOR_MMPROJ])
        return output

    def _other_writer(self, part: Part) -> MmprojWriter | None:
        return self._mmproj if self._mmproj and part in self._mmproj.parts else None

    def _component(self, part: Part) -> str | None:
        """Gives what `--component` calls the part's file, in a model whose architecture has companions."""
        if part in self._companions:
            return self._companions[part].name
        return BACKBONE if part.family.gguf_components or self._companions else None


def _declared_companion(name: str, part: Part) -> CompanionFile | None:
    if name == DRAFT.name:
        return DRAFT
    kind = known_architecture(ModelConfig(part.config))
    return next((each for each in kind.companions if each.name == name), None) if kind else None


def _with_harmless_name(fields: dict[str, bytes]) -> dict[str, bytes]:
    name = gguf.text_of(fields.get(Keys.General.NAME, b""))
    if not _NAMED_PHI3.search(name) or Keys.Tokenizer.LIST not in fields:
        return fields
    if _TOKENS_OF_PHI3.issubset(gguf.value_of(fields[Keys.Tokenizer.LIST])):
        return fields
    return fields | gguf.fields_of({Keys.General.NAME: _NAMED_PHI3.sub(r"\1 3", name)})


def _copy_of(mmproj: Part) -> PlannedFile:
    weights = mmproj.weights
    name = file_name_from([posixpath.basename(weights.label)], "")
    types = f"GGUF, {describe_types(list(mmproj.checkpoint.tensors.values()))}"
    return PlannedFile.copy_of(weights.tree.files[weights.label], name, f"{weights.label} ({MMPROJ})", types)


def _with_mmproj(output: Output, file: PlannedFile, notes: Sequence[str] = ()) -> Output:
    """Adds the file after the language model's. The output's figures stay those of that model."""
    weights = [each for each in output.files if each.part]
    others = [each for each in output.files if not each.part]
    return replace(
        output,
        files=[*weights, file, *others],
        hints=replace(output.hints, components=(BACKBONE, MMPROJ)),
        notes=list(dict.fromkeys([*output.notes, *notes])),
    )
